//! Holds one group's operations to their timeouts, and notices the backend's asynchronous errors.

use std::ops::ControlFlow;
use std::sync::Weak;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rankwise_backend::Error;
use rankwise_util::Stopwatch;

use super::Communicator;
use super::device_queue::DeviceQueue;
use crate::config::timeouts::{
    ABORT_HOLD_TIMEOUT, BACKEND_DEADLINE_GRACE, MAX_WATCHDOG_GAP, WARN_AFTER, WATCHDOG_PERIOD,
};
use crate::util::log;
use crate::util::poller::Polled;

/// One group's entry in the process's watchdog thread.
pub(crate) struct CommWatchdog {
    /// [`OwnedComm`](super::OwnedComm) ensures that an upgrade of this is never the last reference.
    comm: Weak<Communicator>,
    /// Times the call that is inside the backend.
    running_call: OperationTimer,
    /// Times the oldest operation on the device. Its time starts when those before it are over.
    oldest_queued: OperationTimer,
    abort_hold: Stopwatch,
    /// The sequence number of the latest operation that got a warning.
    last_warned: u64,
}

/// Measures for how long the watchdog has seen the same operation.
struct OperationTimer {
    sequence: u64,
    stopwatch: Stopwatch,
}

impl OperationTimer {
    fn new() -> Self {
        Self { sequence: 0, stopwatch: Stopwatch::new(MAX_WATCHDOG_GAP) }
    }

    fn elapsed(&mut self, sequence: u64, now: Instant) -> Duration {
        if sequence != self.sequence {
            self.sequence = sequence;
            self.stopwatch.reset();
        }
        self.stopwatch.read_at(now)
    }
}

/// An operation that has not finished.
struct Waiting {
    sequence: u64,
    elapsed: Duration,
    timeout: Option<Duration>,
    /// How long it may go on after its timeout.
    grace: Duration,
}

impl Polled for CommWatchdog {
    fn poll(&mut self) -> ControlFlow<()> {
        self.poll_at(Instant::now())
    }

    fn pause(&self) -> Duration {
        WATCHDOG_PERIOD
    }
}

impl CommWatchdog {
    pub fn new(comm: Weak<Communicator>) -> Self {
        Self {
            comm,
            running_call: OperationTimer::new(),
            oldest_queued: OperationTimer::new(),
            abort_hold: Stopwatch::new(MAX_WATCHDOG_GAP),
            last_warned: 0,
        }
    }

    pub fn poll_at(&mut self, now: Instant) -> ControlFlow<()> {
        let Some(comm) = self.comm.upgrade() else { return ControlFlow::Break(()) };
        if comm.check_health().is_ok() {
            self.check_running_call(&comm, now);
            if let Some(queue) = &comm.device_queue {
                self.check_device(&comm, queue, now);
            }
        } else if comm.device_queue.is_some() {
            self.limit_abort_hold(&comm, now);
        }
        ControlFlow::Continue(())
    }

    /// The abort goes ahead without the monitor if that is stuck, or the other ranks do not settle.
    fn limit_abort_hold(&mut self, comm: &Communicator, now: Instant) {
        let state = &comm.state;
        let timeout = state.job.poll_rate().scale_with_reads(ABORT_HOLD_TIMEOUT);
        if state.lifecycle().is_abort_held() && self.abort_hold.read_at(now) >= timeout {
            state.allow_abort();
        }
    }

    fn check_running_call(&mut self, comm: &Communicator, now: Instant) {
        let Some(running) = comm.state.recorder.running() else { return };
        let waiting = Waiting {
            sequence: running.sequence,
            elapsed: self.running_call.elapsed(running.sequence, now),
            timeout: running.timeout,
            grace: BACKEND_DEADLINE_GRACE,
        };
        self.enforce_timeout(comm, &waiting);
    }

    fn check_device(&mut self, comm: &Communicator, queue: &DeviceQueue, now: Instant) {
        let recorder = &comm.state.recorder;
        // The health check comes second, since the device also passes an operation that was aborted.
        if let Some(sequence) = queue.latest_passed()
            && comm.check_health().is_ok()
        {
            recorder.mark_completed(sequence);
        }
        let Some(oldest) = queue.oldest_pending(recorder.last_completed()) else { return };
        match oldest.end.query() {
            Ok(true) => {}
            Ok(false) => {
                let waiting = Waiting {
                    sequence: oldest.sequence,
                    elapsed: self.oldest_queued.elapsed(oldest.sequence, now),
                    timeout: oldest.timeout,
                    grace: Duration::ZERO,
                };
                self.enforce_timeout(comm, &waiting);
            }
            Err(error) => {
                comm.fail_during("queued work", error);
            }
        }
    }

    fn enforce_timeout(&mut self, comm: &Communicator, waiting: &Waiting) {
        // An operation without a timeout is meant to wait, so it gets no warning either.
        let Some(timeout) = waiting.timeout else { return };
        if waiting.elapsed >= timeout.saturating_add(waiting.grace) {
            comm.fail_operation(waiting.sequence, Error::timed_out(timeout));
        } else if waiting.elapsed >= WARN_AFTER && self.last_warned < waiting.sequence {
            self.warn(comm, waiting.sequence);
        }
    }

    fn warn(&mut self, comm: &Communicator, sequence: u64) {
        let state = &comm.state;
        if state.lifecycle().is_on_standby() {
            return;
        }
        self.last_warned = sequence;
        // The monitor sees this, asks the other ranks, and warns with the ranks that are missing.
        state.is_slow.store(true, Ordering::Relaxed);
        if state.job.has_monitor_stopped()
            && let Some(call) = state.recorder.get(sequence)
        {
            let name = &state.info.name;
            let message = format!("{call} in group {name:?} has been waiting for {WARN_AFTER:?}");
            log::warn(state.info.job_rank(), message);
        }
    }
}
