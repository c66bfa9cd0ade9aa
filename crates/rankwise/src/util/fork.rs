//! Tells cheaply whether a value was inherited through `fork`.

use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

/// How many forks lie between this process and the first one that made an [`OwningProcess`].
static FORK_DEPTH: AtomicU64 = AtomicU64::new(0);

extern "C" fn count_fork() {
    FORK_DEPTH.fetch_add(1, Ordering::Relaxed);
}

/// The process that made a value. Every call checks this, so it may not cost a system call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwningProcess {
    fork_depth: u64,
}

impl OwningProcess {
    pub fn current() -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| {
            // SAFETY: a handler in the child must be async-signal-safe, and an atomic addition is.
            unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
        });
        Self { fork_depth: FORK_DEPTH.load(Ordering::Relaxed) }
    }

    /// False in a forked child of that process.
    #[inline]
    pub fn is_current(self) -> bool {
        self.fork_depth == FORK_DEPTH.load(Ordering::Relaxed)
    }
}
