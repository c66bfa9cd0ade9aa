//! Slices and lone values in host memory as buffers.

use std::slice;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rankwise_backend::{DType, DeviceId, RawBuffer, Result, Scalar};

use super::{Buffer, BufferMut, Memory};

// SAFETY: a slice is initialised host memory, and the shared borrow keeps writers out during `access`.
unsafe impl<T: Scalar> Buffer for [T] {
    #[inline]
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        let raw = RawBuffer::new(self.as_ptr().cast_mut().cast(), self.len(), T::SCALAR_TYPE);
        access(Memory::new(raw, DeviceId::HOST))
    }
}

// SAFETY: the exclusive borrow keeps readers and writers out during `access`.
unsafe impl<T: Scalar> BufferMut for [T] {
    #[inline]
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        with_writable(self, |raw| access(Memory::new(raw, DeviceId::HOST)))
    }
}

/// Lets `write` put any bytes in `values`.
#[inline]
pub(super) fn with_writable<T: Scalar, R>(
    values: &mut [T],
    write: impl FnOnce(RawBuffer) -> R,
) -> R {
    let raw = RawBuffer::new(values.as_mut_ptr().cast(), values.len(), T::SCALAR_TYPE);
    let _guard = (T::SCALAR_TYPE == DType::Bool).then(|| ValidBoolsOnDrop(raw));
    write(raw)
}

/// A peer that has made another call can send any bytes, and a `bool` other than 0 or 1 is undefined
/// behaviour. So they are made valid before their owner gets them back, even after an error or a panic.
struct ValidBoolsOnDrop(RawBuffer);

impl Drop for ValidBoolsOnDrop {
    fn drop(&mut self) {
        // SAFETY: this exists only within `with_writable`, which has these bytes borrowed exclusively.
        for byte in unsafe { self.0.as_bytes_mut() } {
            *byte = u8::from(*byte != 0);
        }
    }
}

/// One implementation for all of `Scalar` would overlap with those for references.
macro_rules! lone_values {
    ($($ty:ty)*) => {$(
        // SAFETY: this forwards to a slice of the one value.
        unsafe impl Buffer for $ty {
            #[inline]
            fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
                slice::from_ref(self).with_raw(access)
            }
        }

        // SAFETY: this forwards to a slice of the one value.
        unsafe impl BufferMut for $ty {
            #[inline]
            fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
                slice::from_mut(self).with_raw_mut(access)
            }
        }
    )*};
}

lone_values!(bool i8 u8 i16 u16 i32 u32 i64 u64 usize F8E4M3 F8E5M2 f16 bf16 f32 f64);
