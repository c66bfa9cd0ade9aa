//! Freeing GPU memory on a thread of its own.

use std::mem::ManuallyDrop;

use rankwise_util::thread::Task;

use crate::timeouts::FREE_TIMEOUT;

/// Drops `owner` on another thread, and waits up to [`FREE_TIMEOUT`] for that.
///
/// Freeing waits for all streams, and one of them may depend on what the caller does next.
pub fn drop_in_background(owner: impl Send + 'static) {
    // If no thread can be started, the closure is dropped on this one. `ManuallyDrop` then leaks
    // the memory, where a drop could block forever.
    let owner = ManuallyDrop::new(owner);
    let task = Task::spawn("cuda-ipc", move || drop(ManuallyDrop::into_inner(owner)));
    if let Ok(task) = task {
        let _ = task.wait(FREE_TIMEOUT);
    }
}
