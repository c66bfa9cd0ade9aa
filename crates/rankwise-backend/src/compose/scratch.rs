//! Temporary memory for the steps of a composed operation.

use std::cell::Cell;

use crate::{DType, DeviceRuntime, Error, RawBuffer, Result, Stream};

thread_local! {
    /// The host memory of this thread's earlier operations. Fresh pages would cost about as much as the
    /// transfer that fills them. `plan` bounds its size.
    static SPARE: Cell<Vec<u64>> = const { Cell::new(Vec::new()) };
}

/// It has any contents. On a device it is freed in the order of its stream.
pub(super) struct Scratch<'a> {
    pub buffer: RawBuffer,
    owner: Owner<'a>,
}

enum Owner<'a> {
    /// The words give the alignment of any element.
    Host {
        words: Vec<u64>,
    },
    Device {
        runtime: &'a dyn DeviceRuntime,
        stream: Stream,
    },
}

impl<'a> Scratch<'a> {
    /// # Safety
    /// `stream` is a stream of `device` that lives for as long as the result.
    pub unsafe fn new(
        device: Option<&'a dyn DeviceRuntime>,
        stream: Stream,
        dtype: DType,
        len: usize,
    ) -> Result<Self> {
        let bytes = len.saturating_mul(dtype.size());
        let out_of_memory =
            || Error::system(format_args!("allocate {bytes} bytes"), "out of memory");
        if let Some(runtime) = device
            && bytes > 0
        {
            // SAFETY: the size is not zero, and the caller promises a live stream.
            let ptr = unsafe { runtime.allocate(bytes, stream) }?;
            if ptr.is_null() {
                return Err(out_of_memory());
            }
            let owner = Owner::Device { runtime, stream };
            return Ok(Self { buffer: RawBuffer::new(ptr, len, dtype), owner });
        }
        let word_count = bytes.div_ceil(size_of::<u64>());
        let mut words = SPARE.try_with(Cell::take).unwrap_or_default();
        if words.len() < word_count {
            drop(words);
            words =
                bytemuck::allocation::try_zeroed_vec(word_count).map_err(|()| out_of_memory())?;
        }
        let buffer = RawBuffer::new(words.as_mut_ptr().cast(), len, dtype);
        Ok(Self { buffer, owner: Owner::Host { words } })
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        match &mut self.owner {
            Owner::Host { words } => {
                // This fails only while the thread ends, and then the memory is freed.
                let _ = SPARE.try_with(|spare| {
                    let other = spare.take();
                    spare.set(if other.len() > words.len() {
                        other
                    } else {
                        std::mem::take(words)
                    });
                });
            }
            Owner::Device { runtime, stream } => {
                // If this fails, the memory is leaked.
                // SAFETY: `new` allocated it from this runtime, and all steps that use it are in this stream.
                let _ = unsafe { runtime.free(self.buffer.ptr(), *stream) };
            }
        }
    }
}
