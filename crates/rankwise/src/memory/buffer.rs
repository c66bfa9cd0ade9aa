//! What collectives read and write.

use std::sync::Arc;

use rankwise_backend::{DeviceId, Element, Error, RawBuffer, Result, Scalar, Stream};

use super::Device;
use crate::util::error::invalid_argument;

/// Where a buffer's elements are.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    raw: RawBuffer,
    device: DeviceId,
    owner_stream: Option<Stream>,
}

impl Memory {
    /// The elements `raw`, in the memory of `device`.
    #[inline]
    pub fn new(raw: RawBuffer, device: DeviceId) -> Self {
        Self { raw, device, owner_stream: None }
    }

    /// Names the stream on which the buffer is written, read and freed.
    ///
    /// An operation on another stream then runs after the work that is in `stream`, and before what
    /// is put there once the buffer is back with its owner.
    #[inline]
    #[must_use]
    pub fn with_stream(self, stream: Stream) -> Self {
        Self { owner_stream: Some(stream), ..self }
    }

    #[inline]
    pub(crate) fn owner_stream(&self) -> Option<Stream> {
        self.owner_stream
    }

    /// Returns the elements, if they are on `device` and their address and length are plausible.
    // Returning the buffer by value would have its padding copied piecemeal, which stalls the processor.
    #[inline]
    pub(crate) fn check(&self, device: DeviceId) -> Result<&RawBuffer> {
        if self.device == device && (self.raw.is_empty() || is_well_formed(self.raw)) {
            return Ok(&self.raw);
        }
        Err(self.unusable_on(device))
    }

    #[cold]
    fn unusable_on(&self, wanted: DeviceId) -> Error {
        let Self { raw, device, .. } = *self;
        if device != wanted {
            return invalid_argument(format!(
                "a buffer is in {device} memory but the group is on {wanted}; copy it there, or \
                 use a group on {device}"
            ));
        }
        invalid_argument(format!(
            "{}[{}] at {:p} is null, misaligned or too long to be a buffer",
            raw.dtype(),
            raw.len(),
            raw.ptr()
        ))
    }
}

/// Whether `raw` meets Rust's rules for a slice, as far as they can be checked.
#[inline]
fn is_well_formed(raw: RawBuffer) -> bool {
    let element_size = raw.dtype().size();
    // Element sizes are powers of two, and a mask is cheaper than a division.
    let is_aligned = raw.ptr().addr() & (element_size - 1) == 0;
    let fits =
        raw.len().checked_mul(element_size).is_some_and(|bytes| bytes <= isize::MAX as usize);
    !raw.ptr().is_null() && is_aligned && fits
}

/// Memory that an operation can read.
///
/// Lone numbers, slices, arrays, `Vec`s, [`DeviceBuffer`](crate::DeviceBuffer), [`RawSlice`] and cudarc's slices
/// and views are buffers; other crates can add their own.
///
/// # Safety
/// The [`Memory`] must be initialised elements of the type and on the device that it says, and
/// nothing may write them while `access` runs.
///
/// Work on a device goes on after `access` returns. So device memory must stay where it is for as
/// long as the buffer lives, and be freed only in the order of [its stream](Memory::with_stream),
/// which must be a live stream of that device. [`follow`](Self::follow) may return true only if it
/// has done what it describes: the group then orders nothing itself.
pub unsafe trait Buffer {
    /// Calls `access` with the memory.
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R>;

    /// Notes that the work now in the stream of `device` reads the buffer, so that its own later use
    /// and its drop wait for that work, as with PyTorch's `record_stream`. Returns false if it cannot.
    ///
    /// A [continuation](crate::Work::then) runs on the handle's stream if a buffer cannot.
    #[doc(alias = "record_stream")]
    fn follow(&self, _device: &Device) -> Result<bool> {
        Ok(false)
    }
}

/// Memory that an operation can write.
///
/// # Safety
/// As for [`Buffer`], and nothing else may read the memory while `access` runs. The rule for `follow`
/// also binds [`follow_mut`](Self::follow_mut).
pub unsafe trait BufferMut: Buffer {
    /// Calls `access` with the memory, for writing.
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R>;

    /// Like [`follow`](Buffer::follow), for work that writes the buffer.
    fn follow_mut(&mut self, _device: &Device) -> Result<bool> {
        Ok(false)
    }
}

/// Implements a buffer trait for a type that dereferences to a buffer.
macro_rules! forward {
    (read [$($generics:tt)*] $ty:ty => $target:ty) => {
        // SAFETY: every method forwards to the target, which meets the contract and which this type
        // owns or borrows for as long as it lives.
        unsafe impl<$($generics)*> Buffer for $ty {
            #[inline]
            fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
                <$target>::with_raw(self, access)
            }

            fn follow(&self, device: &Device) -> Result<bool> {
                <$target>::follow(self, device)
            }
        }
    };
    (write [$($generics:tt)*] $ty:ty => $target:ty) => {
        // SAFETY: every method forwards to the target, which meets the contract and which this type
        // owns or borrows for as long as it lives.
        unsafe impl<$($generics)*> BufferMut for $ty {
            #[inline]
            fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
                <$target>::with_raw_mut(self, access)
            }

            fn follow_mut(&mut self, device: &Device) -> Result<bool> {
                <$target>::follow_mut(self, device)
            }
        }
    };
}

forward!(read [T: Scalar] Vec<T> => [T]);
forward!(write [T: Scalar] Vec<T> => [T]);
forward!(read [T: Scalar, const N: usize] [T; N] => [T]);
forward!(write [T: Scalar, const N: usize] [T; N] => [T]);
forward!(read [B: Buffer + ?Sized] Box<B> => B);
forward!(write [B: BufferMut + ?Sized] Box<B> => B);
forward!(read [B: Buffer + ?Sized] &mut B => B);
forward!(write [B: BufferMut + ?Sized] &mut B => B);
forward!(read [B: Buffer + ?Sized] &B => B);
forward!(read [B: Buffer + ?Sized] Arc<B> => B);

/// A buffer over memory that something else owns.
#[derive(Debug)]
pub struct RawSlice(Memory);

// SAFETY: the caller of `new` promised that the memory stays valid, which holds on any thread.
unsafe impl Send for RawSlice {}
// SAFETY: a shared reference allows only reads of the memory.
unsafe impl Sync for RawSlice {}

impl RawSlice {
    /// Wraps `len` elements at `ptr`, in the memory of `device`.
    ///
    /// # Safety
    /// The elements must be initialised and stay valid until every operation on them has completed,
    /// which on a device is after the call returns. Meanwhile nothing else may write them, nor read
    /// them if the operation writes. A pointer that is only readable must only be used as an input.
    pub unsafe fn new<T: Element>(ptr: *mut T, len: usize, device: DeviceId) -> Self {
        Self(Memory::new(RawBuffer::new(ptr.cast(), len, T::DTYPE), device))
    }
}

// SAFETY: the caller of `new` promised initialised memory that outlives every operation on it.
unsafe impl Buffer for RawSlice {
    #[inline]
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        access(self.0)
    }
}

// SAFETY: the caller of `new` promised that nothing else reads the memory while it is written.
unsafe impl BufferMut for RawSlice {
    #[inline]
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        access(self.0)
    }
}
