//! Runs a group's [`Lifecycle`] under a lock, and carries out the effects of its transitions.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Instant;

use rankwise_backend::{Error, ErrorKind};
use rankwise_util::Stopwatch;

use super::lifecycle::{Effects, ErrorOrigin, FirstError, Lifecycle};
use super::{CommControl, GroupInfo};
use crate::config::timeouts::{
    ABORT_HOLD_TIMEOUT, ABORT_TIMEOUT, DUMP_WRITE_TIMEOUT, MAX_WATCHDOG_GAP, ROOT_CAUSE_TIMEOUT,
    WATCHDOG_PERIOD,
};
use crate::diagnosis::unweighed;
use crate::job::JobState;
use crate::record::{CallLog, FlightRecorder, LatestCalls, SetupWait};
use crate::store;
use crate::util::error::left_after;
use crate::util::fork::OwningProcess;
use crate::util::sync::{AtomicBool, Condvar, Mutex};
use crate::util::wait_flag::WaitFlag;
use crate::util::{clock, log};

/// Starts to write the dumps for a group's failure, and has `finish_dumps` called afterwards. The `dump`
/// module builds on this one, so it is passed in.
pub(crate) type StartDumps = fn(&Arc<GroupState>);

/// How far a group had got when its dump file was written.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct DumpedState {
    pub last_call: u64,
    pub has_root_cause: bool,
}

pub(crate) struct GroupState {
    pub info: GroupInfo,
    pub job: Arc<JobState>,
    pub recorder: FlightRecorder,
    pub call_log: CallLog,
    pub latest_calls: LatestCalls,
    pub control: Weak<dyn CommControl>,
    pub owning_process: OwningProcess,
    start_dumps: StartDumps,

    lifecycle: Mutex<Lifecycle>,
    lifecycle_changed: Condvar,
    /// A copy of [`Lifecycle::has_ended`], so that a healthy call need not take the lock.
    has_ended: AtomicBool,
    /// For how long callers have waited for the root cause, since the first of them began to.
    root_cause_wait: parking_lot::Mutex<Stopwatch>,
    setup_waits: parking_lot::Mutex<Vec<Arc<SetupWait>>>,

    /// The watchdog sets this when an operation has waited for long, and the monitor then warns.
    pub is_slow: AtomicBool,
    /// Whether a call has returned the group's failure to the application.
    pub has_returned_failure: AtomicBool,
    /// For a direction of a link, whether both ranks have made their ends. It may not have connected.
    pub has_both_ends: AtomicBool,
    /// The monitor sets this whenever the desync check has made progress.
    pub desync_progress: WaitFlag,
    /// Set once the group has a dump file.
    pub dumped: parking_lot::Mutex<Option<DumpedState>>,
    /// Store keys that are deleted with the group's, beyond those that every group has.
    pub extra_keys: parking_lot::Mutex<BTreeSet<String>>,
    /// How many lists of such keys this rank has written to the store.
    key_list_count: std::sync::atomic::AtomicU64,
    /// The ranks of the group for which this rank has called `link`.
    pub linked_peers: parking_lot::Mutex<BTreeSet<usize>>,
}

impl GroupState {
    pub fn new(
        info: GroupInfo,
        job: Arc<JobState>,
        lifecycle: Lifecycle,
        call_log: CallLog,
        control: Weak<dyn CommControl>,
        start_dumps: StartDumps,
    ) -> Self {
        Self {
            latest_calls: LatestCalls::new(info.rank, info.size()),
            info,
            job,
            recorder: FlightRecorder::new(),
            call_log,
            control,
            owning_process: OwningProcess::current(),
            start_dumps,
            lifecycle: Mutex::new(lifecycle),
            lifecycle_changed: Condvar::default(),
            has_ended: AtomicBool::new(false),
            root_cause_wait: parking_lot::Mutex::new(Stopwatch::new(MAX_WATCHDOG_GAP)),
            setup_waits: parking_lot::Mutex::default(),
            is_slow: AtomicBool::new(false),
            has_returned_failure: AtomicBool::new(false),
            has_both_ends: AtomicBool::new(false),
            desync_progress: WaitFlag::default(),
            dumped: parking_lot::Mutex::default(),
            extra_keys: parking_lot::Mutex::default(),
            key_list_count: std::sync::atomic::AtomicU64::new(0),
            linked_peers: parking_lot::Mutex::default(),
        }
    }

    /// Whether the group was destroyed or has failed.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    /// A snapshot, whose answers are consistent with one another.
    pub fn lifecycle(&self) -> Lifecycle {
        self.lifecycle.lock().clone()
    }

    /// See [`Lifecycle::failure`].
    pub fn failure(&self) -> Option<Error> {
        self.lifecycle.lock().failure().cloned()
    }

    /// A failure of another group since this one was last used. If the rank leaves this group now,
    /// that is probably why, and the rank is not to blame.
    pub fn reason_to_leave(&self) -> Option<Error> {
        let lifecycle = self.lifecycle();
        // The application has never heard of the failure of a link on standby.
        if lifecycle.failure().is_some() && !lifecycle.is_on_standby() {
            return None;
        }
        self.job.failure_since(self.last_used_ticks())
    }

    /// When the application last used this group, or else made it.
    pub fn last_used_ticks(&self) -> u64 {
        // The transfer that connects a link on standby is the peer's doing, and may come at any time.
        if self.lifecycle().is_on_standby() {
            return self.recorder.created_ticks();
        }
        self.recorder.last_used_ticks()
    }

    /// What a peer that is waiting for this end of a link is told, when this rank closes it unconnected.
    pub fn closed_link_error(&self) -> Error {
        let rank = self.info.job_rank();
        match self.reason_to_leave() {
            Some(reason) => left_after(rank, &reason),
            None => Error::new(ErrorKind::PeerLost, "a rank left before the link had connected")
                .with_ranks([rank]),
        }
    }

    /// Has `key` deleted from the store when the last member has left this group.
    pub fn delete_with_group(&self, key: String) {
        self.extra_keys.lock().insert(key);
    }

    /// The same, for `keys` that no other member knows of. It lists them in the store, in case this rank dies.
    pub fn delete_with_group_even_if_lost(&self, mut keys: Vec<String>) -> Result<(), Error> {
        let mut extra_keys = self.extra_keys.lock();
        keys.retain(|key| extra_keys.insert(key.clone()));
        if keys.is_empty() {
            return Ok(());
        }
        let number = self.key_list_count.fetch_add(1, Ordering::Relaxed);
        let list_key = self.info.keys().key_list(self.info.rank, number);
        extra_keys.insert(list_key.clone());
        drop(extra_keys);
        store::write(self.job.store(), &list_key, &keys)
    }

    /// Has this group's dumps show `wait`.
    pub fn add_setup_wait(&self, wait: &Arc<SetupWait>) {
        let mut waits = self.setup_waits.lock();
        waits.retain(|wait| !wait.has_ended());
        waits.push(Arc::clone(wait));
    }

    pub fn setup_waits(&self) -> Vec<Arc<SetupWait>> {
        self.setup_waits.lock().clone()
    }

    /// Notes that the application knows of a failure, and so distrusts what it has launched until now.
    pub fn note_failure_reported(&self) {
        self.job.last_reported_failure.fetch_max(clock::ticks(), Ordering::Relaxed);
    }

    fn transition<R>(&self, change: impl FnOnce(&mut Lifecycle) -> R) -> R {
        let mut lifecycle = self.lifecycle.lock();
        let result = change(&mut lifecycle);
        self.has_ended.store(lifecycle.has_ended(), Ordering::Release);
        self.lifecycle_changed.notify_all();
        result
    }

    pub fn connected(self: &Arc<Self>) {
        self.carry_out(self.transition(Lifecycle::connected));
    }

    pub fn leave_standby(self: &Arc<Self>) {
        self.carry_out(self.transition(Lifecycle::leave_standby));
    }

    pub fn cancel_if_on_standby(self: &Arc<Self>) {
        let reason = self.reason_to_leave();
        self.carry_out(self.transition(|lifecycle| lifecycle.cancel_if_on_standby(reason)));
    }

    pub fn begin_destroy(&self) {
        let reason = self.reason_to_leave();
        self.transition(|lifecycle| lifecycle.begin_destroy(reason));
    }

    pub fn finish_destroy(&self) {
        self.transition(Lifecycle::finish_destroy);
    }

    pub fn allow_abort(self: &Arc<Self>) {
        self.carry_out(self.transition(Lifecycle::allow_abort));
    }

    pub fn abort_returned(&self) {
        self.transition(Lifecycle::abort_returned);
    }

    pub fn release(&self) {
        self.transition(Lifecycle::release);
        self.job.monitor_wakeup.set();
    }

    /// Fails the group, unless it has ended already, and leaves the root cause to the monitor. It does not
    /// block.
    #[cold]
    pub fn set_error(self: &Arc<Self>, error: &Error, origin: ErrorOrigin) {
        // Callers take `Destroyed` for a clean end, so a failure must not have that kind.
        let error = match error.kind() {
            ErrorKind::Destroyed => Error::new(ErrorKind::Backend, error.message()),
            _ => error.clone(),
        };
        let first = FirstError { error, origin, unix_ns: clock::unix_ns() };
        self.carry_out(self.transition(|lifecycle| lifecycle.set_error(first)));
    }

    /// Fails the group and skips the diagnosis round, unless the group has a root cause already.
    pub fn set_root_cause(self: &Arc<Self>, root_cause: &Error) {
        self.set_error(root_cause, ErrorOrigin::Relayed);
        // Another thread may have failed the group. The application must not get the error before that
        // thread has marked the results as void.
        if self.failure().is_some() {
            self.spread_failure();
        }
        let effects = self.transition(|lifecycle| {
            let effects = lifecycle.set_root_cause(root_cause);
            // This is under the lock, or the application could get the error and make its next call first.
            // The failure would then seem to be the reason for a later call that is missing.
            if effects.log_and_dump.is_some() {
                self.job.note_failure(root_cause.clone());
            }
            effects
        });
        self.carry_out(effects);
    }

    /// Gives a failed group a root cause, for when no diagnosis will come.
    pub fn skip_diagnosis(self: &Arc<Self>) {
        if let Some(own_error) = self.unweighed_failure() {
            // Each rank aborts its backend when it finds that the store has failed. This rank's own error
            // may be no more than that abort by a peer.
            self.set_root_cause(self.job.store_failure().unwrap_or(&own_error));
        }
    }

    /// Like [`failure`](Self::failure), but a connection that this rank has found broken is not blamed on
    /// the other end alone.
    pub fn unweighed_failure(&self) -> Option<Error> {
        let lifecycle = self.lifecycle();
        match lifecycle.first_error() {
            Some(first)
                if first.origin == ErrorOrigin::Symptom && lifecycle.root_cause().is_none() =>
            {
                Some(unweighed(&first.error, self.info.job_rank()))
            }
            _ => lifecycle.failure().cloned(),
        }
    }

    pub fn spread_failure(&self) {
        if let Some(control) = self.control.upgrade() {
            control.spread_failure();
        }
    }

    fn carry_out(self: &Arc<Self>, effects: Effects) {
        if effects.void_results {
            self.spread_failure();
        }
        if effects.wake_monitor {
            self.job.monitor_wakeup.set();
        }
        if effects.start_abort {
            match self.control.upgrade() {
                Some(control) => control.start_abort(),
                None => self.abort_returned(),
            }
        }
        if effects.wake_monitor && self.job.has_monitor_stopped() {
            self.skip_diagnosis();
            self.allow_abort();
        }
        if let Some(root_cause) = effects.log_and_dump {
            log::warn_subscriber(self.info.job_rank(), &root_cause);
            (self.start_dumps)(self);
        }
    }

    pub fn finish_dumps(&self) {
        self.transition(Lifecycle::finish_dumps);
    }

    /// Waits until `condition` holds or `deadline` has come, and returns whether it holds.
    fn wait_until(&self, deadline: Instant, condition: fn(&Lifecycle) -> bool) -> bool {
        condition(&self.lifecycle_changed.wait_until(self.lifecycle.lock(), deadline, condition))
    }

    /// Waits for the diagnosis, and returns the root cause. Returns `None` if `deadline` comes first, or
    /// the group has not failed.
    ///
    /// The wait is bounded even without a deadline: when the monitor is overdue, this goes on without it.
    pub fn wait_for_root_cause(self: &Arc<Self>, deadline: Option<Instant>) -> Option<Error> {
        let timeout = self.job.poll_rate().scale_with_reads(ROOT_CAUSE_TIMEOUT);
        loop {
            let next_look = Instant::now() + WATCHDOG_PERIOD;
            let until = deadline.map_or(next_look, |deadline| deadline.min(next_look));
            if self.wait_until(until, |lifecycle| !lifecycle.needs_diagnosis()) {
                return self.lifecycle().root_cause().cloned();
            }
            if self.root_cause_wait.lock().read() >= timeout {
                self.skip_diagnosis();
            } else if until < next_look {
                return None;
            }
        }
    }

    /// If dumps are being written, waits a bounded time for that.
    pub fn wait_for_dumps(&self) {
        if self.job.is_disk_stuck.load(Ordering::Relaxed) {
            return self.finish_dumps();
        }
        let deadline = Instant::now() + DUMP_WRITE_TIMEOUT;
        if !self.wait_until(deadline, |lifecycle| !lifecycle.needs_dumps()) {
            self.job.is_disk_stuck.store(true, Ordering::Relaxed);
            self.finish_dumps();
        }
    }

    /// If the backend has to be aborted, waits a bounded time for that. Returns false if it gave up.
    pub fn wait_for_abort(self: &Arc<Self>) -> bool {
        let hold_timeout = self.job.poll_rate().scale_with_reads(ABORT_HOLD_TIMEOUT);
        if !self.wait_until(Instant::now() + hold_timeout, |lifecycle| !lifecycle.is_abort_held()) {
            self.allow_abort();
        }
        let deadline = Instant::now() + ABORT_TIMEOUT;
        let is_over = |lifecycle: &Lifecycle| !lifecycle.is_aborting();
        let mut lifecycle =
            self.lifecycle_changed.wait_until(self.lifecycle.lock(), deadline, is_over);
        let has_returned = !lifecycle.is_aborting();
        // A stuck abort is written off, so that later callers do not wait for it again.
        lifecycle.abort_returned();
        has_returned
    }
}
