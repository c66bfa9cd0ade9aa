//! Ends a job's monitoring, because the rank has left or the store has failed.

use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind};

use super::liveness::debugger_warning;
use super::silence::Silence;
use crate::config::timeouts::{
    LEAVE_TIMEOUT, TEARDOWN_POLL_PERIOD, USUAL_STORE_SILENCE, WATCHDOG_PERIOD,
};
use crate::dump::keep_for_exit;
use crate::job::JobState;
use crate::state::GroupRegistry;
use crate::util::poller::Polled;
use crate::util::process::Process;
use crate::util::{log, thread};

/// A `store_failure` fails every group. After this, each rank reports the errors that it meets itself,
/// without a diagnosis. Only the first call's `store_failure` counts.
pub(super) fn stop(registry: &GroupRegistry, store_failure: Option<Error>) {
    let job = &registry.job;
    job.mark_monitor_stopped(store_failure.map(|error| assign_blame(job, error)));
    let groups = registry.groups();
    for group in &groups {
        match job.store_failure() {
            Some(error) => group.set_root_cause(error),
            None => group.skip_diagnosis(),
        }
    }
    for group in &groups {
        group.allow_abort();
    }
    // Each group's dump files cover all groups in the registry, so it is cleared only after them.
    let start = Instant::now();
    while groups.iter().any(|group| group.lifecycle().is_handling_failure())
        && start.elapsed() < LEAVE_TIMEOUT
    {
        std::thread::sleep(TEARDOWN_POLL_PERIOD);
    }
    for group in &groups {
        keep_for_exit(group);
    }
    registry.clear();
    job.mark_left();
}

fn assign_blame(job: &JobState, error: Error) -> Error {
    if error.kind() == ErrorKind::System {
        // This rank has run out of something, which says nothing about the store.
        error.with_ranks([job.info.rank])
    } else if job.info.store_host.is_some() {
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
    own_rank: usize,
    own_process: Process,
    /// The store's process, if that is rank 0's.
    host: Option<Process>,
    /// How long the store may be silent before its host's process is looked at.
    usual_silence: Duration,
    has_warned: bool,
}

impl StoreWatchdog {
    pub fn new(registry: &Arc<GroupRegistry>, store_silence: &Arc<Mutex<Silence>>) -> Self {
        let job = &registry.job;
        Self {
            registry: Arc::downgrade(registry),
            store_silence: Arc::downgrade(store_silence),
            heartbeat_timeout: job.settings.heartbeat_timeout,
            own_rank: job.info.rank,
            own_process: Process::current(),
            host: job.info.store_host.clone(),
            usual_silence: job.poll_rate().scale(USUAL_STORE_SILENCE),
            has_warned: false,
        }
    }

    /// Why the store counts as failed, if it does.
    fn find_failure(&mut self, silence: &Mutex<Silence>) -> Option<String> {
        let is_too_long = silence.lock().check(Instant::now());
        if !is_too_long && silence.lock().duration() < self.usual_silence {
            return None;
        }
        if let Some(host) = &self.host {
            // A child that the host has forked keeps its sockets open, so no request fails.
            if host.has_ended(&self.own_process) {
                return Some(format!("{host} has ended"));
            }
            if is_too_long && host.is_held_by_debugger(&self.own_process) {
                if !self.has_warned {
                    self.has_warned = true;
                    log::warn(self.own_rank, debugger_warning(0, host));
                }
                silence.lock().reset();
                return None;
            }
        }
        let timeout = self.heartbeat_timeout;
        is_too_long.then(|| format!("no answer within the heartbeat timeout of {timeout:?}"))
    }
}

impl Polled for StoreWatchdog {
    fn poll(&mut self) -> ControlFlow<()> {
        let Some(silence) = self.store_silence.upgrade() else { return ControlFlow::Break(()) };
        let Some(message) = self.find_failure(&silence) else { return ControlFlow::Continue(()) };
        let registry = self.registry.clone();
        let spawned = thread::spawn("close", move || {
            let Some(registry) = registry.upgrade() else { return };
            // A host that has finished in good order may take its store with it.
            let has_finished = registry.job.has_store_host_left();
            stop(&registry, (!has_finished).then(|| Error::new(ErrorKind::Store, message)));
        });
        if spawned.is_ok() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn pause(&self) -> Duration {
        WATCHDOG_PERIOD
    }
}
