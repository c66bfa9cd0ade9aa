//! The error of a call on its way up to the application.
//!
//! When a group fails, the application must get the root cause, which the monitor supplies: at
//! once for a lost rank, and otherwise after a diagnosis round.
//!
//! A `Communicator` never waits for that, and returns a [`CallError`]. A blocking call of the
//! application then waits with [`explain`](CallError::explain), and a future polls with
//! [`explain_by`](CallError::explain_by). Background threads do neither.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rankwise_backend::{Error, ErrorKind, Result};

use super::{ErrorOrigin, GroupState};
use crate::config::timeouts::INTERRUPT_PERIOD;
use crate::util::error::invalid_argument;

pub(crate) type CallResult<T> = Result<T, CallError>;

#[derive(Clone)]
pub(crate) enum CallError {
    /// The error needs no diagnosis, as with bad arguments or a group that was destroyed.
    Final(Error),
    /// The group has failed. The box keeps a `CallResult<()>` in two registers.
    Group(Box<GroupFailure>),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl CallError {
    /// The error for the application. It blocks for a few seconds at most.
    #[cold]
    pub fn explain(self) -> Error {
        self.explain_by(None).unwrap_or_else(|| self.best_known())
    }

    /// Like [`explain`](Self::explain), but returns `None` if it would have to wait past `deadline`.
    pub fn explain_by(&self, deadline: Option<Instant>) -> Option<Error> {
        match self {
            Self::Final(error) => Some(error.clone()),
            Self::Group(failure) => {
                let root_cause = failure.wait_for_root_cause(deadline)?;
                failure.group.note_failure_reported();
                let had_returned = failure.group.has_returned_failure.swap(true, Ordering::Relaxed);
                if !had_returned {
                    // If the rank leaves its other groups now, this is why.
                    failure.group.job.note_failure(root_cause.clone());
                }
                Some(root_cause)
            }
        }
    }

    /// The root cause if it is known by now, and otherwise this rank's first error.
    fn best_known(&self) -> Error {
        match self {
            Self::Final(error) => error.clone(),
            Self::Group(failure) => {
                failure.inherited_from.as_ref().unwrap_or(&failure.group).end_error()
            }
        }
    }
}

/// A group that has failed, or is about to inherit another group's failure.
#[derive(Clone)]
pub(crate) struct GroupFailure {
    group: Arc<GroupState>,
    /// A failed group that shares a launch order with `group`, and has not been diagnosed yet.
    inherited_from: Option<Arc<GroupState>>,
}

impl GroupFailure {
    /// Returns `None` if `deadline` comes first.
    pub fn wait_for_root_cause(&self, deadline: Option<Instant>) -> Option<Error> {
        if let Some(source) = &self.inherited_from {
            let root_cause = source.wait_for_root_cause(deadline)?;
            self.group.set_error(&root_cause, ErrorOrigin::Cause);
            if self.group.lifecycle().is_destroyed() {
                return Some(root_cause);
            }
        }
        self.group.wait_for_root_cause(deadline)
    }
}

impl GroupState {
    /// Fails in a forked child. It shares the parent's memory segments and sockets, so its calls would
    /// be mixed up with the parent's. Check this before any lock, which another thread may have held.
    #[inline]
    pub fn check_not_inherited(&self) -> Result<()> {
        if self.owning_process.is_current() { Ok(()) } else { Err(self.inherited_error()) }
    }

    #[cold]
    fn inherited_error(&self) -> Error {
        invalid_argument(format!(
            "group {:?} belongs to the process that this one was forked from; use it only there, \
             or build a new group here",
            self.info.name
        ))
    }

    /// Fails if the group was destroyed or has failed, or in a forked child. It does not block.
    #[inline]
    pub fn check_not_ended(self: &Arc<Self>) -> CallResult<()> {
        self.check_not_inherited()?;
        if self.has_ended() { Err(self.end_as_call_error()) } else { Ok(()) }
    }

    /// Like [`check_not_ended`](Self::check_not_ended), but with the error as it is known now, which may
    /// be a symptom. This is for a launch's `Deadline`, since the backend should return at once.
    #[inline]
    pub fn check_not_ended_unexplained(&self) -> Result<()> {
        if self.has_ended() { Err(self.end_error()) } else { Ok(()) }
    }

    /// Fails the group if the application wants this thread to stop waiting, which ends the wait.
    #[inline]
    pub fn fail_if_interrupted(self: &Arc<Self>) {
        if let Err(error) = self.job.check_interrupt() {
            self.set_error(&error, ErrorOrigin::Cause);
        }
    }

    /// How long a thread may sleep between two calls of [`fail_if_interrupted`](Self::fail_if_interrupted).
    pub fn interrupt_period(&self) -> Option<Duration> {
        self.job.settings.interrupt.is_set().then_some(INTERRUPT_PERIOD)
    }

    /// Fails the group, and returns its failure. That is an earlier one if there was any.
    #[cold]
    pub fn fail(self: &Arc<Self>, error: &Error, origin: ErrorOrigin) -> CallError {
        self.set_error(error, origin);
        self.end_as_call_error()
    }

    /// Fails this group because `source` has failed, and their operations are queued in one order.
    #[cold]
    pub fn inherit_failure(self: &Arc<Self>, source: &Arc<Self>) -> CallError {
        // This group fails only when the source's root cause is known. If it failed with a symptom,
        // its peers would start a second diagnosis. The watchdog's periodic check gets here again.
        match source.lifecycle().root_cause() {
            Some(root_cause) => self.fail(root_cause, ErrorOrigin::Cause),
            None => CallError::Group(Box::new(GroupFailure {
                group: Arc::clone(self),
                inherited_from: Some(Arc::clone(source)),
            })),
        }
    }

    #[cold]
    fn end_as_call_error(self: &Arc<Self>) -> CallError {
        if self.lifecycle().is_destroyed() {
            return CallError::Final(self.end_error());
        }
        CallError::Group(Box::new(GroupFailure { group: Arc::clone(self), inherited_from: None }))
    }

    /// Why a group that has ended can no longer be used.
    #[cold]
    fn end_error(&self) -> Error {
        self.failure().unwrap_or_else(|| {
            let message = format!("group {:?} was destroyed; make a new one", self.info.name);
            Error::new(ErrorKind::Destroyed, message)
        })
    }
}
