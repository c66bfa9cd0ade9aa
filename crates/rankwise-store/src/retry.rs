//! Retries with exponential backoff, for ranks that start before the store's host does.

use std::io;
use std::time::Duration;

use rankwise_util::Stopwatch;
use rankwise_util::socket::is_shortage;

use crate::secret::is_refusal;
use crate::timeouts::{
    CONNECT_TIMEOUT, MAX_RETRY_INTERVAL, MIN_RETRY_INTERVAL, RETRY_WARNING_DELAY,
};

/// Calls `attempt` until it succeeds. Once `timeout` has passed, the last error is returned. A
/// disagreement about the secret, or a lack of descriptors or memory, is returned at once.
pub(crate) fn retry<T>(
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    // One attempt may itself take as long as a connection may.
    let mut stopwatch = Stopwatch::new(CONNECT_TIMEOUT);
    stopwatch.read();
    let mut interval = MIN_RETRY_INTERVAL;
    let mut warn_after = RETRY_WARNING_DELAY;
    loop {
        let cause = match attempt() {
            Ok(value) => return Ok(value),
            Err(cause) => cause,
        };
        let elapsed = stopwatch.read();
        if elapsed >= timeout || is_refusal(&cause) || is_shortage(&cause) {
            return Err(cause);
        }
        if elapsed >= warn_after {
            tracing::warn!("still waiting for the store after {warn_after:?}: {cause}");
            warn_after *= 4;
        }
        std::thread::sleep(interval);
        interval = (interval * 2).min(MAX_RETRY_INTERVAL);
    }
}
