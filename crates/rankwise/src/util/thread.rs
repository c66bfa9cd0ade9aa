//! Starts the library's own threads. None is ever joined, so a stuck one can be left behind.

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

fn cannot_start(cause: std::io::Error) -> Error {
    Error::system("start a thread", cause)
}
