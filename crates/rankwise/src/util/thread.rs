//! Starts the library's own threads. None is ever joined, so a stuck one can be left behind.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{Error, Result};

use super::sync::{self, Task};

/// Starts a thread called `rankwise-NAME`. If that fails, `work` is dropped unrun.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    sync::spawn(name, work).map_err(cannot_start)
}

/// Runs `work` on a new thread and waits for its result. Returns `None` if `work` panics or is
/// still running after `timeout`.
pub(crate) fn run_with_timeout<T: Send + 'static>(
    name: &str,
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Option<T>> {
    let task = Task::spawn(name, work).map_err(cannot_start)?;
    Ok(task.wait(timeout).ok())
}

/// A value that no thread could be started for.
pub(crate) struct NotStarted<T> {
    pub error: Error,
    pub value: T,
}

/// Has a new thread call `finish` on `value`, and waits up to `timeout` for that. If no thread can be
/// started, the value comes back, so that the caller decides how it is dropped.
pub(crate) fn finish_on_thread<T: Send + 'static>(
    name: &str,
    timeout: Duration,
    value: T,
    finish: fn(T),
) -> Result<(), NotStarted<T>> {
    let slot = Arc::new(parking_lot::Mutex::new(Some(value)));
    let threads_slot = Arc::clone(&slot);
    let result = run_with_timeout(name, timeout, move || {
        let value = threads_slot.lock().take();
        value.map(finish)
    });
    if let Err(error) = result
        && let Some(value) = slot.lock().take()
    {
        return Err(NotStarted { error, value });
    }
    Ok(())
}

fn cannot_start(cause: std::io::Error) -> Error {
    Error::system("start a thread", cause)
}
