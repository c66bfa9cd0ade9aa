//! Delays the process's exit while a communicator is being destroyed or aborted.
//!
//! NCCL crashes if the process exits in the middle of either. That can happen on a thread that its
//! caller has stopped waiting for. For example, a destroy blocks while a CUDA graph holds the
//! communicator, and resumes when `main` drops that graph on its way out.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rankwise_util::ProcessLocal;

use crate::timeouts::{EXIT_TIMEOUT, FLUSH_TIMEOUT, TEARDOWN_POLL_INTERVAL};

/// What the exit waits for. A forked child has none of the threads that these count.
static PENDING: ProcessLocal<Pending> = ProcessLocal::new();

#[derive(Default)]
struct Pending {
    flushes: AtomicUsize,
    teardowns: AtomicUsize,
    is_exiting: AtomicBool,
}

/// While one of these exists, the process's exit waits for up to [`EXIT_TIMEOUT`].
pub struct TeardownGuard(());

impl TeardownGuard {
    pub fn begin() -> Self {
        install_handler();
        PENDING.get().teardowns.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for TeardownGuard {
    fn drop(&mut self) {
        PENDING.get().teardowns.fetch_sub(1, SeqCst);
    }
}

/// While one of these exists, the process's exit first waits for up to [`FLUSH_TIMEOUT`].
pub struct FlushGuard(());

impl FlushGuard {
    pub fn begin() -> Self {
        install_handler();
        PENDING.get().flushes.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        PENDING.get().flushes.fetch_sub(1, SeqCst);
    }
}

/// Whether the process is exiting, and has stopped waiting for each [`FlushGuard`].
pub fn is_exiting() -> bool {
    PENDING.get().is_exiting.load(SeqCst)
}

/// Exit handlers run in reverse order of installation, and ours must run before NCCL's. So it is
/// installed as late as possible.
fn install_handler() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handler does not unwind, and its code is never unloaded.
        unsafe { libc::atexit(at_exit) };
    });
}

extern "C" fn at_exit() {
    let pending = PENDING.get();
    wait_for_zero(&pending.flushes, FLUSH_TIMEOUT);
    pending.is_exiting.store(true, SeqCst);
    wait_for_zero(&pending.teardowns, EXIT_TIMEOUT);
}

fn wait_for_zero(count: &AtomicUsize, timeout: Duration) {
    let start = Instant::now();
    while count.load(SeqCst) > 0 && start.elapsed() < timeout {
        std::thread::sleep(TEARDOWN_POLL_INTERVAL);
    }
}
