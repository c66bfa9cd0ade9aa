//! Waiting on the host for something that sends no notification, such as an event or a shared flag.

use std::time::Instant;

use crate::timeouts::{MAX_POLL_INTERVAL, MIN_POLL_INTERVAL};

/// Calls `attempt` until it returns a value, with no time limit.
///
/// Each sleep is an eighth of the time so far, so a short wait ends promptly and a long one is cheap.
pub fn poll_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        std::thread::sleep((start.elapsed() / 8).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

/// Like [`poll_for`], until `is_done` returns true.
pub fn poll_until(is_done: impl Fn() -> bool) {
    poll_for(|| is_done().then_some(()))
}
