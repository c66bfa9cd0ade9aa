//! Freeing GPU memory on a thread of its own.

use std::mem::ManuallyDrop;

use rankwise_util::thread::Task;

/// Drops `owner` on another thread, which the caller may wait for. If none can be started, it leaks `owner`.
///
/// Freeing waits for all streams, and one of them may depend on what the caller does next.
pub fn drop_in_background(owner: impl Send + 'static) -> Option<Task<()>> {
    // If no thread can be started, the closure is dropped on this one, where a drop could block forever.
    let owner = ManuallyDrop::new(owner);
    Task::spawn("cuda-ipc", move || drop(ManuallyDrop::into_inner(owner))).ok()
}
