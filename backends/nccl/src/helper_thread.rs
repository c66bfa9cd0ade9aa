//! Puts a deadline on calls that have none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rankwise_backend::{DeviceRuntime, Error, ErrorKind, Result};

/// Runs `work` on a new thread, and waits for it until `check` fails.
///
/// `work` is then told so through its flag and left behind; if it ever finishes, its result is
/// dropped. A new thread also keeps a failed init, which can leave a NCCL group open on its thread,
/// away from the caller's.
pub fn run_bounded<T: Send + 'static>(
    device: &Arc<dyn DeviceRuntime>,
    check: impl Fn() -> Result<()>,
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let abandoned = Arc::new(AtomicBool::new(false));
    let (device, flag) = (Arc::clone(device), Arc::clone(&abandoned));
    std::thread::Builder::new()
        .name("rankwise-nccl".into())
        .spawn(move || drop(sender.send(device.bind().and_then(|()| work(&flag)))))
        .map_err(|cause| Error::system("start a thread", cause))?;
    loop {
        check().inspect_err(|_| abandoned.store(true, Ordering::Relaxed))?;
        match receiver.recv_timeout(Duration::from_millis(10)) {
            Ok(result) => return result,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new(ErrorKind::Backend, "a call into NCCL panicked"));
            }
        }
    }
}
