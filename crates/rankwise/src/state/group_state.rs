//! Runs a group's [`Lifecycle`] under a lock, and carries out the effects of its transitions.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use rankwise_backend::{Error, ErrorKind, Result};

use super::lifecycle::{Effects, ErrorOrigin, FirstError, Lifecycle};
use super::{CommControl, GroupInfo};
use crate::config::timeouts::{ABORT_TIMEOUT, DUMP_WRITE_TIMEOUT, ROOT_CAUSE_TIMEOUT};
use crate::job::JobState;
use crate::record::{CallLog, FlightRecorder};
use crate::util::error::left_after;
use crate::util::fork::OwningProcess;
use crate::util::sync::{AtomicBool, Condvar, Mutex};
use crate::util::wait_flag::WaitFlag;
use crate::util::{clock, log, thread};

/// Writes the dumps of a rank's groups. The `dump` module builds on this one, so it is passed in.
pub(crate) type SaveDumps = fn(&Arc<GroupState>) -> Result<PathBuf>;

pub(crate) struct GroupState {
    pub info: GroupInfo,
    pub job: Arc<JobState>,
    pub recorder: FlightRecorder,
    pub call_log: CallLog,
    pub control: Weak<dyn CommControl>,
    pub owning_process: OwningProcess,
    save_dumps: SaveDumps,

    lifecycle: Mutex<Lifecycle>,
    lifecycle_changed: Condvar,
    /// A copy of [`Lifecycle::has_ended`], so that a healthy call need not take the lock.
    has_ended: AtomicBool,
    /// When callers stop waiting for the monitor. The first caller that waits sets it.
    diagnosis_deadline: OnceLock<Instant>,
    /// When callers stop waiting for the dumps.
    dumps_deadline: OnceLock<Instant>,

    /// The watchdog sets this when an operation has waited for long, and the monitor then warns.
    pub is_slow: AtomicBool,
    /// Whether a call has returned the group's failure to the application.
    pub has_returned_failure: AtomicBool,
    /// The monitor sets this whenever the desync check has made progress.
    pub desync_progress: WaitFlag,
    /// Store keys that are deleted with the group's, beyond those that every group has.
    pub extra_keys: parking_lot::Mutex<BTreeSet<String>>,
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
        save_dumps: SaveDumps,
    ) -> Self {
        Self {
            info,
            job,
            recorder: FlightRecorder::new(),
            call_log,
            control,
            owning_process: OwningProcess::current(),
            save_dumps,
            lifecycle: Mutex::new(lifecycle),
            lifecycle_changed: Condvar::default(),
            has_ended: AtomicBool::new(false),
            diagnosis_deadline: OnceLock::new(),
            dumps_deadline: OnceLock::new(),
            is_slow: AtomicBool::new(false),
            has_returned_failure: AtomicBool::new(false),
            desync_progress: WaitFlag::default(),
            extra_keys: parking_lot::Mutex::default(),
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
        self.job.failure_since(self.recorder.last_used_unix_ns())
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
        self.carry_out(self.transition(|lifecycle| lifecycle.set_root_cause(root_cause)));
    }

    /// Takes this rank's own first error for the root cause, for when no diagnosis will come.
    pub fn skip_diagnosis(self: &Arc<Self>) {
        if let Some(error) = self.failure() {
            self.set_root_cause(&error);
        }
    }

    fn carry_out(self: &Arc<Self>, effects: Effects) {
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
        }
        if let Some(root_cause) = effects.log_and_dump {
            self.log_and_dump(root_cause);
        }
    }

    fn log_and_dump(self: &Arc<Self>, root_cause: Error) {
        self.job.note_failure(root_cause.clone());
        log::warn_subscriber(self.info.job_rank(), &root_cause);
        if self.job.settings.dump_dir.is_none() {
            return self.finish_dumps();
        }
        // The caller may be the monitor or the watchdog, which must not wait for a disk.
        let state = Arc::clone(self);
        let spawned = thread::spawn("dump", move || {
            if let Err(error) = (state.save_dumps)(&state) {
                log::warn(state.info.job_rank(), error);
            }
            state.finish_dumps();
            state.job.monitor_wakeup.set();
        });
        if spawned.is_err() {
            self.finish_dumps();
        }
    }

    fn finish_dumps(&self) {
        self.transition(Lifecycle::finish_dumps);
    }

    /// Waits for the diagnosis and the dumps, and returns the root cause. Returns `None` if `deadline`
    /// comes first, or the group has not failed.
    ///
    /// The wait is bounded even without a deadline: when the monitor or the disk is overdue, this goes
    /// on without them.
    pub fn wait_for_root_cause(self: &Arc<Self>, deadline: Option<Instant>) -> Option<Error> {
        let timeout = self.job.poll_rate().scale_with_reads(ROOT_CAUSE_TIMEOUT);
        let diagnosis_deadline = *self.diagnosis_deadline.get_or_init(|| Instant::now() + timeout);
        match self.wait_until_explained(deadline, diagnosis_deadline) {
            ExplanationWait::Explained(root_cause) => return root_cause,
            ExplanationWait::CallerGaveUp => return None,
            ExplanationWait::Overdue => self.skip_diagnosis(),
        }
        let dumps_deadline =
            *self.dumps_deadline.get_or_init(|| Instant::now() + DUMP_WRITE_TIMEOUT);
        match self.wait_until_explained(deadline, dumps_deadline) {
            ExplanationWait::Explained(root_cause) => return root_cause,
            ExplanationWait::CallerGaveUp => return None,
            ExplanationWait::Overdue => self.finish_dumps(),
        }
        self.failure()
    }

    fn wait_until_explained(
        &self,
        callers_deadline: Option<Instant>,
        due: Instant,
    ) -> ExplanationWait {
        let until = callers_deadline.map_or(due, |deadline| deadline.min(due));
        let is_explained = |lifecycle: &Lifecycle| !lifecycle.is_diagnosing_or_dumping();
        let lifecycle =
            self.lifecycle_changed.wait_until(self.lifecycle.lock(), until, is_explained);
        if !lifecycle.is_diagnosing_or_dumping() {
            ExplanationWait::Explained(lifecycle.root_cause().cloned())
        } else if Instant::now() < due {
            ExplanationWait::CallerGaveUp
        } else {
            ExplanationWait::Overdue
        }
    }

    /// If the backend is aborting, waits a bounded time for that. Returns false if it gave up.
    pub fn wait_for_abort(&self) -> bool {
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

enum ExplanationWait {
    Explained(Option<Error>),
    CallerGaveUp,
    Overdue,
}
