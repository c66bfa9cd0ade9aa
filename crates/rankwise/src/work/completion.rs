//! The end of work whose buffers have been handed back. PyTorch waits for work many times.

use std::fmt;
use std::time::{Duration, Instant};

use rankwise_backend::Result;

use super::launched::Launched;
use crate::memory::Device;
use crate::state::CallError;

/// What [`Work::__into_completion`](super::Work::__into_completion) leaves.
pub struct Completion(pub(super) Launched);

impl Completion {
    /// Like [`Work::stream_wait`](super::Work::stream_wait).
    pub fn stream_wait(&self, device: &Device) -> Result<()> {
        self.0.order_before(device).map_err(CallError::explain)
    }

    /// Like [`Work::wait_for`](super::Work::wait_for).
    pub fn wait_for(&self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        self.0.wait(deadline).or_else(|error| error.explain_by(deadline).map_or(Ok(false), Err))
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}
