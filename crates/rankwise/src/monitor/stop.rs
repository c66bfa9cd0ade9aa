//! Ends a job's monitoring, because the rank has left or the store has failed.

use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind};

use super::silence::Silence;
use crate::config::timeouts::{LEAVE_TIMEOUT, TEARDOWN_POLL_PERIOD, WATCHDOG_PERIOD};
use crate::job::JobState;
use crate::state::GroupRegistry;
use crate::util::poller::Polled;
use crate::util::thread;

/// A `store_failure` fails every group. After this, each rank reports the errors that it meets itself,
/// without a diagnosis. Only the first call's `store_failure` counts.
pub(super) fn stop(registry: &GroupRegistry, store_failure: Option<Error>) {
    let job = &registry.job;
    job.mark_monitor_stopped(store_failure.map(|error| blame_store_host(job, error)));
    let groups = registry.groups();
    for group in &groups {
        match job.store_failure() {
            Some(error) => group.set_root_cause(error),
            None => group.skip_diagnosis(),
        }
    }
    // Each group's dump files cover all groups in the registry, so it is cleared only after them.
    let start = Instant::now();
    while groups.iter().any(|group| group.lifecycle().is_diagnosing_or_dumping())
        && start.elapsed() < LEAVE_TIMEOUT
    {
        std::thread::sleep(TEARDOWN_POLL_PERIOD);
    }
    registry.clear();
    job.mark_left();
}

fn blame_store_host(job: &JobState, error: Error) -> Error {
    if job.info.rank_zero_hosts_store {
        error.context("the store's host, rank 0, has died, frozen or been cut off").with_ranks([0])
    } else {
        error.context("the store's host has died, frozen or been cut off")
    }
}

/// The job's entry in the watchdog thread. A frozen store blocks the monitor inside a request, so
/// another thread has to notice.
pub(super) struct StoreWatchdog {
    /// It is upgraded only on another thread, since dropping it may drop the store, which can block.
    registry: Weak<GroupRegistry>,
    /// The monitor thread owns it, so it is gone once that thread has stopped.
    store_silence: Weak<Mutex<Silence>>,
    heartbeat_timeout: Duration,
}

impl StoreWatchdog {
    pub fn new(registry: &Arc<GroupRegistry>, store_silence: &Arc<Mutex<Silence>>) -> Self {
        Self {
            registry: Arc::downgrade(registry),
            store_silence: Arc::downgrade(store_silence),
            heartbeat_timeout: registry.job.settings.heartbeat_timeout,
        }
    }
}

impl Polled for StoreWatchdog {
    fn poll(&mut self) -> ControlFlow<()> {
        let Some(silence) = self.store_silence.upgrade() else { return ControlFlow::Break(()) };
        if !silence.lock().check(Instant::now()) {
            return ControlFlow::Continue(());
        }
        let message =
            format!("no answer within the heartbeat timeout of {:?}", self.heartbeat_timeout);
        let registry = self.registry.clone();
        let spawned = thread::spawn("close", move || {
            if let Some(registry) = registry.upgrade() {
                stop(&registry, Some(Error::new(ErrorKind::Store, message)));
            }
        });
        if spawned.is_ok() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn pause(&self) -> Duration {
        WATCHDOG_PERIOD
    }
}
