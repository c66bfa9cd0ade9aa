//! Puts a deadline on NCCL calls that have none, by running them on a helper thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rankwise_backend::{DeviceRuntime, Error, ErrorKind, Result};
use rankwise_util::thread::{Task, Unfinished};

use crate::timeouts::HELPER_POLL_INTERVAL;

/// Runs `work` on a new thread that is bound to `device`, and waits until it returns or `check` fails.
///
/// If `check` fails, the flag that `work` is given is set, and the thread is left running. Should it
/// ever finish, its result is dropped.
///
/// The thread is always a new one, because a failed init can leave an `ncclGroupStart` open on its
/// thread. Later calls from that thread would then never be launched.
pub fn run_on_helper_thread<T: Send + 'static>(
    device: &Arc<dyn DeviceRuntime>,
    check: &dyn Fn() -> Result<()>,
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send + 'static,
) -> Result<T> {
    let is_abandoned = Arc::new(AtomicBool::new(false));
    let thread_body = {
        let device = Arc::clone(device);
        let is_abandoned = Arc::clone(&is_abandoned);
        move || {
            device.bind()?;
            work(&is_abandoned)
        }
    };
    let task =
        Task::spawn("nccl", thread_body).map_err(|cause| Error::system("start a thread", cause))?;
    loop {
        if let Err(error) = check() {
            is_abandoned.store(true, Ordering::Relaxed);
            return Err(error);
        }
        match task.wait(HELPER_POLL_INTERVAL) {
            Ok(result) => return result,
            Err(Unfinished::StillRunning) => {}
            Err(Unfinished::Panicked) => {
                return Err(Error::new(ErrorKind::Backend, "a call into NCCL panicked"));
            }
        }
    }
}
