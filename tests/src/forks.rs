//! Forked children of a test's process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Pid, WaitOptions, waitpid};

/// A child from [`fork`].
#[derive(Debug)]
pub struct ForkedChild(Pid);

/// Runs `body` in a forked child, which then exits in the normal way, with 1 if `body` has panicked.
pub fn fork(body: impl FnOnce()) -> ForkedChild {
    // SAFETY: the child has only this thread, so it must not rely on what other threads held. Tests only
    // use rankwise there and exit, and rankwise promises that this works after a fork.
    match unsafe { libc::fork() } {
        0 => std::process::exit(catch_unwind(AssertUnwindSafe(body)).is_err().into()),
        child => ForkedChild(Pid::from_raw(child).unwrap()),
    }
}

impl ForkedChild {
    /// Waits for the child, and fails unless its body has returned.
    pub fn assert_succeeds(self) {
        let (_, status) = waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    }
}
