//! Threads that can be left behind.
//!
//! A call into NCCL, MPI or a driver may never return, and cannot be cancelled. Running it on a
//! thread of its own lets the caller stop waiting. Nothing here ever joins a thread.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

const NAME_PREFIX: &str = "rankwise-";

/// Whether this thread is from [`spawn`], and so not the application's.
pub fn is_background_thread() -> bool {
    std::thread::current().name().is_some_and(|name| name.starts_with(NAME_PREFIX))
}

/// Starts a detached thread called `rankwise-NAME`. If that fails, `work` is dropped unrun.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    spawn_boxed(name, Box::new(work))
}

// The standard library's `spawn` is large, so it is compiled once here and not for every closure.
fn spawn_boxed(name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    std::thread::Builder::new().name(format!("{NAME_PREFIX}{name}")).spawn(work)?;
    Ok(())
}

/// Work that runs on a thread of its own.
///
/// Dropping the task leaves the thread running, and that thread then drops the result.
#[derive(Debug)]
pub struct Task<T> {
    result: Receiver<T>,
}

/// Why a [`Task`] has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfinished {
    /// The work has not returned yet.
    StillRunning,
    /// The work panicked.
    Panicked,
}

impl<T: Send + 'static> Task<T> {
    /// Runs `work` on a thread from [`spawn`].
    pub fn spawn(name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let (sender, result) = mpsc::channel();
        spawn(name, move || {
            // Sending fails only if the caller has stopped waiting.
            let _ = sender.send(work());
        })?;
        Ok(Self { result })
    }

    /// Waits up to `timeout` for the result. It may be called again after
    /// [`StillRunning`](Unfinished::StillRunning).
    pub fn wait(&self, timeout: Duration) -> Result<T, Unfinished> {
        self.result.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => Unfinished::StillRunning,
            RecvTimeoutError::Disconnected => Unfinished::Panicked,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_can_be_waited_for_again_after_a_timeout() {
        let (release, released) = mpsc::channel();
        let task = Task::spawn("test", move || released.recv().unwrap()).unwrap();
        assert_eq!(task.wait(Duration::ZERO), Err(Unfinished::StillRunning));
        release.send(7).unwrap();
        assert_eq!(task.wait(Duration::MAX), Ok(7));
    }

    #[test]
    fn a_panic_is_told_from_a_timeout() {
        let task = Task::<()>::spawn("test", || panic!("as asked")).unwrap();
        assert_eq!(task.wait(Duration::MAX), Err(Unfinished::Panicked));
    }
}
