//! Delays the process's exit while a communicator is being destroyed or aborted.
//!
//! NCCL crashes if the process exits in the middle of either. That can happen on a thread that its
//! caller has stopped waiting for. For example, a destroy blocks while a CUDA graph holds the
//! communicator, and resumes when `main` drops that graph on its way out.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use crate::timeouts::{EXIT_TIMEOUT, TEARDOWN_POLL_INTERVAL};

static TEARDOWNS_IN_PROGRESS: AtomicUsize = AtomicUsize::new(0);

/// While one of these exists, the process's exit waits for up to [`EXIT_TIMEOUT`].
pub struct TeardownGuard(());

impl TeardownGuard {
    pub fn begin() -> Self {
        // Exit handlers run in reverse order of installation, and ours must run before NCCL's. So it
        // is installed as late as possible.
        static INSTALL_HANDLER: Once = Once::new();
        INSTALL_HANDLER.call_once(|| {
            // SAFETY: the handler does not unwind, and its code is never unloaded.
            unsafe { libc::atexit(wait_for_teardowns) };
        });
        TEARDOWNS_IN_PROGRESS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for TeardownGuard {
    fn drop(&mut self) {
        TEARDOWNS_IN_PROGRESS.fetch_sub(1, SeqCst);
    }
}

extern "C" fn wait_for_teardowns() {
    let start = Instant::now();
    while TEARDOWNS_IN_PROGRESS.load(SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
        std::thread::sleep(TEARDOWN_POLL_INTERVAL);
    }
}
