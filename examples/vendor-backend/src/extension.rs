//! The backend's half of the extension `acme`. Applications use the wrapper in `wrapper/`.
//!
//! Version 1 has one call, `compressed_all_reduce`. It sums a buffer of `f32` in place, and sends only the
//! leading bytes of each element. Its argument is one byte, which says how many of them: 2 or 3.

use rankwise_backend::{DType, Direction, Error, ExtensionCall, RawBuffer, Result, Transfer};

const ELEMENT_BYTES: usize = size_of::<f32>();

/// Where a rank stands in its communicator.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

/// Runs `call`. `transfer` runs a batch of sends and receives.
///
/// # Safety
/// `buffer` is valid host memory that nothing else is using.
pub unsafe fn launch(
    call: ExtensionCall<'_>,
    buffer: RawBuffer,
    place: Place,
    fingerprint: u64,
    transfer: impl FnOnce(&[Transfer]) -> Result<()>,
) -> Result<()> {
    // The wrapper has checked these, since an error from here fails the whole group.
    let ("compressed_all_reduce", &[kept @ 2..=3], DType::F32) =
        (call.name, call.arguments, buffer.dtype())
    else {
        return Err(Error::unsupported(call));
    };
    let kept = usize::from(kept);
    // SAFETY: the caller promises that the buffer is ours alone.
    let (elements, _) = unsafe { buffer.as_bytes_mut() }.as_chunks_mut::<ELEMENT_BYTES>();

    let mut own = Vec::new();
    for &element in &*elements {
        own.extend(&f32::from_ne_bytes(element).to_be_bytes()[..kept]);
    }
    let mut by_rank = vec![own; place.size];
    let buffers: Vec<_> = by_rank
        .iter_mut()
        .map(|bytes| RawBuffer::new(bytes.as_mut_ptr(), bytes.len(), DType::U8))
        .collect();
    let mut transfers = Vec::new();
    for peer in (0..place.size).filter(|&peer| peer != place.rank) {
        // With the call's fingerprint, a peer that has made another call is noticed at once.
        transfers.push(Transfer::new(Direction::Send, peer, buffers[place.rank], fingerprint));
        transfers.push(Transfer::new(Direction::Recv, peer, buffers[peer], fingerprint));
    }
    transfer(&transfers)?;

    // Every rank adds the same shortened values in the same order, so all get the same bits.
    for (index, element) in elements.iter_mut().enumerate() {
        let sum: f32 = by_rank.iter().map(|bytes| expand(&bytes[index * kept..][..kept])).sum();
        *element = sum.to_ne_bytes();
    }
    Ok(())
}

fn expand(leading_bytes: &[u8]) -> f32 {
    let mut bytes = [0; ELEMENT_BYTES];
    bytes[..leading_bytes.len()].copy_from_slice(leading_bytes);
    f32::from_be_bytes(bytes)
}
