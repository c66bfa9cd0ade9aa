//! Temporary memory for the steps of a composed operation.

use crate::{DType, DeviceRuntime, Error, RawBuffer, Result, Stream};

/// It is zeroed on the host. On a device it has any contents, and is freed in the order of its stream.
pub(super) struct Scratch<'a> {
    pub buffer: RawBuffer,
    owner: Owner<'a>,
}

enum Owner<'a> {
    /// The words give the alignment of any element.
    Host {
        _words: Vec<u64>,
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
        let mut words: Vec<u64> =
            bytemuck::allocation::try_zeroed_vec(word_count).map_err(|()| out_of_memory())?;
        let buffer = RawBuffer::new(words.as_mut_ptr().cast(), len, dtype);
        Ok(Self { buffer, owner: Owner::Host { _words: words } })
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Owner::Device { runtime, stream } = self.owner {
            // If this fails, the memory is leaked.
            // SAFETY: `new` allocated it from this runtime, and all steps that use it are in this stream.
            let _ = unsafe { runtime.free(self.buffer.ptr(), stream) };
        }
    }
}
