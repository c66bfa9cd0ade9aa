//! A flag that threads can wait for.

use std::time::{Duration, Instant};

use super::sync::{Condvar, Mutex, MutexGuard};

#[derive(Debug, Default)]
pub(crate) struct WaitFlag {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl WaitFlag {
    pub fn set(&self) {
        *self.is_set.lock() = true;
        self.changed.notify_all();
    }

    /// Waits up to `timeout` for the flag, and leaves it set.
    pub fn wait(&self, timeout: Duration) {
        drop(self.lock_when_set(timeout));
    }

    /// Waits up to `timeout` for the flag, and clears it. Returns whether it was set.
    pub fn wait_and_clear(&self, timeout: Duration) -> bool {
        std::mem::take(&mut *self.lock_when_set(timeout))
    }

    fn lock_when_set(&self, timeout: Duration) -> MutexGuard<'_, bool> {
        self.changed.wait_until(self.is_set.lock(), Instant::now() + timeout, |is_set| *is_set)
    }
}
