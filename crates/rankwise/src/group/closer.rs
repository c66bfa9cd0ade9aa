//! Closes the communicators of a group or a link, on `destroy` or when the last handle is dropped.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};

use crate::config::timeouts::DROP_TIMEOUT;
use crate::engine::OwnedComm;
use crate::monitor::MonitorGuard;
use crate::op::{Call, CallOptions};
use crate::state::{ErrorOrigin, GroupState};
use crate::util::fork::OwningProcess;
use crate::util::thread;

/// Dropping this destroys the communicators on another thread, and waits [`DROP_TIMEOUT`] for that at
/// most. Slow work can then still finish after the drop has returned.
pub(super) struct Closer {
    /// One for a group, and two for a link. They are destroyed in this order.
    comms: Vec<Arc<OwnedComm>>,
    /// The options for a destroy that comes from a drop.
    options: CallOptions,
    /// It is `None` after [`destroy`](Self::destroy).
    monitor_guard: Mutex<Option<Arc<MonitorGuard>>>,
    /// The closing thread drops this first. A group puts its links here.
    drop_first: Mutex<Option<Box<dyn Send>>>,
    /// The process that made the communicators.
    process: OwningProcess,
}

impl Closer {
    pub fn new(
        comms: Vec<Arc<OwnedComm>>,
        options: CallOptions,
        monitor_guard: Option<Arc<MonitorGuard>>,
    ) -> Self {
        Self {
            comms,
            options,
            monitor_guard: Mutex::new(monitor_guard),
            drop_first: Mutex::default(),
            process: OwningProcess::current(),
        }
    }

    /// A share in the job's monitor, for a group or link that derives from this one.
    pub fn monitor_guard(&self) -> Option<Arc<MonitorGuard>> {
        self.monitor_guard.lock().clone()
    }

    pub fn was_destroyed(&self) -> bool {
        self.monitor_guard.lock().is_none()
    }

    /// Has `value` dropped on the closing thread, within the same timeout as the communicators.
    pub fn drop_first(&mut self, value: Box<dyn Send>) {
        *self.drop_first.get_mut() = Some(value);
    }

    /// Destroys every communicator, even if one fails, and returns the first error.
    pub fn destroy(&self, call: &Call<'_>) -> Result<()> {
        let results: Vec<_> = self.comms.iter().map(|comm| comm.destroy(call)).collect();
        // Dropping the last guard waits for the monitor, so that happens outside the lock.
        let monitor_guard = self.monitor_guard.lock().take();
        drop(monitor_guard);
        results.into_iter().collect()
    }

    /// Whether a panic is unwinding this thread, in the process that the communicators belong to.
    pub fn is_dropped_by_panic(&self) -> bool {
        std::thread::panicking() && self.process.is_current()
    }
}

/// What the other ranks are told when a panic drops this rank's handle to `group`.
pub(super) fn panic_error(group: &GroupState) -> Error {
    let rank = group.info.job_rank();
    let message = format!("rank {rank} of group {:?} panicked", group.info.name);
    match group.reason_to_leave() {
        Some(reason) => reason.context(message + " after this"),
        None => Error::new(ErrorKind::PeerLost, message).with_ranks([rank]),
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let states: Vec<_> = self.comms.iter().map(|comm| Arc::clone(&comm.state)).collect();
        let closing = Closing {
            drop_first: self.drop_first.get_mut().take(),
            comms: std::mem::take(&mut self.comms),
            options: self.options.clone(),
            monitor_guard: self.monitor_guard.get_mut().take(),
        };
        if !self.process.is_current() {
            // A forked child shares its parent's memory segments and sockets, and must not close them.
            return std::mem::forget(closing);
        }
        if self.is_dropped_by_panic() {
            for state in &states {
                state.set_error(&panic_error(state), ErrorOrigin::Cause);
            }
        }
        let timeout = states[0].job.poll_rate().scale(DROP_TIMEOUT);
        if let Err(not_started) = thread::finish_on_thread("close", timeout, closing, Closing::run)
        {
            // A destroy on this thread could block for long, so the communicators are aborted instead.
            for state in &states {
                state.set_error(&not_started.error, ErrorOrigin::Cause);
            }
            not_started.value.run();
        }
    }
}

/// What a [`Closer`] hands to the closing thread.
struct Closing {
    drop_first: Option<Box<dyn Send>>,
    comms: Vec<Arc<OwnedComm>>,
    options: CallOptions,
    monitor_guard: Option<Arc<MonitorGuard>>,
}

impl Closing {
    fn run(self) {
        drop(self.drop_first);
        for comm in &self.comms {
            comm.destroy_and_ignore_failure(&self.options.call());
        }
        // The rank leaves its job first, so that its peers do not wait while a slow backend is freed.
        drop(self.monitor_guard);
        drop(self.comms);
    }
}
