//! Carries [`RegisteredMemory`] from the plugin to the host.

use std::ffi::c_void;
use std::ptr;

use super::abi::RankwiseRegisteredMemory;
use super::data::Handle;
use super::report::catch_and_log;
use crate::RegisteredMemory;

/// What `alloc` leaves in place if the backend has no memory of its own.
pub(super) const NO_MEMORY: RankwiseRegisteredMemory = RankwiseRegisteredMemory {
    size: size_of::<RankwiseRegisteredMemory>(),
    ptr: ptr::null_mut(),
    bytes: 0,
    context: ptr::null_mut(),
    free: None,
};

/// Fills in all of `raw` but its size, which is the host's.
pub(super) fn export_memory(memory: RegisteredMemory, raw: &mut RankwiseRegisteredMemory) {
    let buffer = memory.buffer();
    raw.ptr = buffer.ptr().cast();
    raw.bytes = buffer.len();
    raw.context = Box::into_raw(Box::new(memory)).cast();
    raw.free = Some(free);
}

/// # Safety
/// `context` is from [`export_memory`], and is not used again.
unsafe extern "C" fn free(context: *mut c_void) {
    // SAFETY: the context is a boxed `RegisteredMemory`, and this is its last use.
    catch_and_log(|| drop(unsafe { Box::from_raw(context.cast::<RegisteredMemory>()) }));
}

struct ImportedOwner {
    context: Handle,
    free: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// This keeps the plugin's backend open.
    _backend: Box<dyn Send + Sync>,
}

// SAFETY: any thread may free the memory (thread rule).
unsafe impl Send for ImportedOwner {}
// SAFETY: a shared reference allows nothing.
unsafe impl Sync for ImportedOwner {}

impl Drop for ImportedOwner {
    fn drop(&mut self) {
        if let Some(free) = self.free {
            // SAFETY: this is the one call of `free` for this context, and the backend is still open.
            unsafe { free(self.context) }
        }
    }
}

/// # Safety
/// `raw` is what a plugin's `alloc` has just written, and `backend` keeps that plugin's backend open.
pub(super) unsafe fn import_memory(
    raw: RankwiseRegisteredMemory,
    backend: Box<dyn Send + Sync>,
) -> Option<RegisteredMemory> {
    if raw.ptr.is_null() {
        return None;
    }
    let owner = ImportedOwner { context: raw.context, free: raw.free, _backend: backend };
    // SAFETY: the plugin's `alloc` promises of its memory what the trait's does (trait rule).
    Some(unsafe { RegisteredMemory::new(raw.ptr.cast(), raw.bytes, owner) })
}
