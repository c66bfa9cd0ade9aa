//! A flag that threads can wait for.

use std::time::Duration;

use super::sync::{Condvar, Mutex};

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
        self.changed.wait_while_for(&mut self.is_set.lock(), |is_set| !*is_set, timeout);
    }

    /// Waits up to `timeout` for the flag, and clears it. Returns whether it was set.
    pub fn wait_and_clear(&self, timeout: Duration) -> bool {
        let mut is_set = self.is_set.lock();
        self.changed.wait_while_for(&mut is_set, |is_set| !*is_set, timeout);
        std::mem::take(&mut *is_set)
    }
}
