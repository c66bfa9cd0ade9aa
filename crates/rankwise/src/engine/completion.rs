//! Waits for operations on a device.
//!
//! A stream whose operation was aborted drains as if all were well. So an event that the device has
//! passed proves success only if the group is still healthy afterwards.

use std::time::Instant;

use rankwise_backend::{Error, Result};

use super::{Communicator, CompletionEvent};
use crate::config::timeouts::{DEVICE_POLL_PERIOD, DEVICE_SPIN_TIME};
use crate::memory::Device;
use crate::state::CallResult;

impl Communicator {
    /// Whether the operation is known to have succeeded. Fails if the group has ended before that.
    pub fn has_succeeded(&self, sequence: u64) -> CallResult<bool> {
        // This is read first, since a destroy completes all operations before it ends the group.
        let status = self.state.check_not_ended();
        if self.state.recorder.last_completed() >= sequence {
            return Ok(true);
        }
        status.map(|()| false)
    }

    /// Blocks until `end` is complete, and returns true. Returns false if `deadline` comes first.
    pub fn wait_for(&self, end: &CompletionEvent, deadline: Option<Instant>) -> CallResult<bool> {
        let start = Instant::now();
        while !self.poll(end)? {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
            if start.elapsed() < DEVICE_SPIN_TIME {
                std::thread::yield_now();
                continue;
            }
            self.state.fail_if_interrupted();
            std::thread::sleep(DEVICE_POLL_PERIOD);
        }
        Ok(true)
    }

    /// Whether `end` is complete. It does not block.
    pub fn poll(&self, end: &CompletionEvent) -> CallResult<bool> {
        self.state.check_not_inherited()?;
        let Some(sequence) = end.sequence else { return self.poll_continuation(end) };
        if self.has_succeeded(sequence)? {
            return Ok(true);
        }
        if !end.event.query().map_err(|error| self.fail_operation(sequence, error))? {
            return Ok(false);
        }
        // Another thread may have seen the operation succeed just before the group ended.
        if let Err(error) = self.check_health()
            && !self.has_succeeded(sequence)?
        {
            return Err(error);
        }
        self.state.recorder.mark_completed(sequence);
        Ok(true)
    }

    fn poll_continuation(&self, end: &CompletionEvent) -> CallResult<bool> {
        if end.event.query().map_err(|error| self.fail_during("an operation", error))? {
            return Ok(true);
        }
        // It may be queued behind a later operation, which has failed and is stuck.
        if self.state.has_ended() && self.state.failure().is_some() {
            self.state.check_not_ended()?;
        }
        Ok(false)
    }

    /// The end of the latest operation, if a device may still be working on it.
    pub(super) fn latest_end(&self) -> Option<CompletionEvent> {
        self.device_queue.as_ref()?.latest_end()
    }

    /// Waits for the result of [`latest_end`](Self::latest_end).
    pub(super) fn wait_for_latest(&self, latest_end: Option<CompletionEvent>) -> CallResult<()> {
        match latest_end {
            Some(end) => self.wait_for(&end, None).map(drop),
            None => self.state.check_not_ended(),
        }
    }

    /// An event after the work that a continuation has queued in the stream of `device`.
    pub fn record_continuation_end(&self, device: &Device) -> Result<CompletionEvent> {
        let queue = self.device_queue.as_ref().ok_or_else(|| Error::unsupported("a stream"))?;
        queue.record_continuation_end(device.stream())
    }

    /// Waits until no launch of this job is deferred, or this group's latest operation is complete.
    ///
    /// That operation may wait for a peer, and the peer for one of the deferred launches. If the caller
    /// went on and loaded a kernel, CUDA would wait for the operation while it blocks other threads'
    /// launches, and the three would deadlock.
    pub fn wait_for_deferred_launches(&self) -> CallResult<()> {
        let deferred = &self.context.deferred_launches;
        if deferred.is_empty() {
            return Ok(());
        }
        let Some(end) = self.latest_end() else { return Ok(()) };
        while !deferred.is_empty() && !self.poll(&end)? {
            self.state.fail_if_interrupted();
            std::thread::sleep(DEVICE_POLL_PERIOD);
        }
        Ok(())
    }
}
