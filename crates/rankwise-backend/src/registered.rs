//! [`RegisteredMemory`], which a backend allocates so that it can use it without staging.

use std::fmt;

use crate::{DType, RawBuffer};

/// The result of [`CommBackend::alloc`](crate::CommBackend::alloc). Dropping it frees the memory.
///
/// It may outlive its communicator, and any thread may drop it, but not while an operation uses it.
///
/// - On the host, each rank drops it whenever it likes.
/// - On a device, the members drop theirs in one order and between launches, or else once the
///   communicator has been destroyed or aborted. The device is bound to the dropping thread.
pub struct RegisteredMemory {
    bytes: RawBuffer,
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the caller of `new` promised memory that is valid on any thread, and the owner is `Send`.
unsafe impl Send for RegisteredMemory {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for RegisteredMemory {}

impl RegisteredMemory {
    /// Describes `bytes` at `ptr`, which dropping `owner` frees.
    ///
    /// # Safety
    /// The memory is of the communicator's kind, is aligned to 64 bytes, and is valid for reads and writes
    /// until `owner` is dropped. It may hold anything. The backend and other ranks touch it only as a buffer
    /// of an operation of this rank; on the host, they never write it once that launch has returned, even with
    /// an error.
    pub unsafe fn new(ptr: *mut u8, bytes: usize, owner: impl Send + Sync + 'static) -> Self {
        Self { bytes: RawBuffer::new(ptr, bytes, DType::U8), _owner: Box::new(owner) }
    }

    /// The memory, as elements of `u8`.
    pub fn buffer(&self) -> RawBuffer {
        self.bytes
    }
}

impl fmt::Debug for RegisteredMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegisteredMemory").field(&self.bytes).finish()
    }
}
