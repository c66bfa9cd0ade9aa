//! The opt-in check for NaNs in the data that a rank contributes.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rankwise_backend::{DType, Direction, Element, Error, ErrorKind, Op, RawBuffer, Result};

use crate::memory::Device;

/// How many elements are copied from a device at a time.
const CHUNK_LEN: usize = 1 << 20;

/// Fails if an input of `op` holds a NaN. `rank` is this rank in the group.
///
/// # Safety
/// The inputs are valid and aligned memory of `device`, and its stream is ordered after their writes.
pub(super) unsafe fn check(op: &Op<'_>, rank: usize, device: &Device) -> Result<()> {
    for input in inputs(op, rank) {
        // SAFETY: the caller vouches for the memory, and each arm reads it as its own element type.
        let found = unsafe {
            match input.dtype() {
                // `float8`'s own `is_nan` knows only some of the NaNs of `F8E5M2`.
                DType::F8E4M3 => find(input, device, |x: F8E4M3| x.to_f32().is_nan())?,
                DType::F8E5M2 => find(input, device, |x: F8E5M2| x.to_f32().is_nan())?,
                DType::F16 => find(input, device, f16::is_nan)?,
                DType::BF16 => find(input, device, bf16::is_nan)?,
                DType::F32 => find(input, device, f32::is_nan)?,
                DType::F64 => find(input, device, f64::is_nan)?,
                _ => None,
            }
        };
        if let Some(index) = found {
            let message = format!("the input holds a NaN at index {index}");
            return Err(Error::new(ErrorKind::NotANumber, message).with_ranks([rank]));
        }
    }
    Ok(())
}

fn inputs(op: &Op<'_>, rank: usize) -> Vec<RawBuffer> {
    match *op {
        Op::Broadcast { root, .. } if root != rank => Vec::new(),
        // A call in place may only write its buffer.
        Op::Extension { input, output, .. } if input == output => Vec::new(),
        Op::Coalesced(calls) => calls.iter().flat_map(|call| inputs(call, rank)).collect(),
        Op::Transfers(transfers) => {
            let sends = transfers.iter().filter(|transfer| transfer.direction == Direction::Send);
            sends.map(|send| send.buffer).collect()
        }
        _ => vec![op.input()],
    }
}

/// The index of the first NaN.
///
/// # Safety
/// As for [`check`], and `input` holds elements of `T`.
unsafe fn find<T: Element>(
    input: RawBuffer,
    device: &Device,
    is_nan: fn(T) -> bool,
) -> Result<Option<usize>> {
    let mut copy = Vec::new();
    for start in (0..input.len()).step_by(CHUNK_LEN) {
        let chunk = input.slice(start..start + CHUNK_LEN);
        let values: &[T] = match device.runtime() {
            // SAFETY: the bytes must be valid host memory that nothing writes. The caller promises
            // that of the whole input, and the device is the host.
            None => bytemuck::cast_slice(unsafe { chunk.as_bytes() }),
            Some(runtime) => {
                copy.resize(chunk.len(), T::zeroed());
                let bytes = bytemuck::cast_slice_mut(&mut copy);
                // SAFETY: the source must be device memory as long as `bytes`, which was sized to it.
                unsafe { runtime.download(bytes, chunk.ptr(), device.stream()) }?;
                &copy
            }
        };
        if let Some(index) = values.iter().position(|&value| is_nan(value)) {
            return Ok(Some(start + index));
        }
    }
    Ok(None)
}
