//! Passes the result of a launch from a group's worker thread to the `Work` that waits for it.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::launched::Launched;
use super::output::Output;
use crate::state::{CallError, CallResult, GroupState};

/// How to wait for an operation that the worker thread has not got through yet.
#[derive(Clone, Copy)]
pub(super) enum Wait<'a> {
    /// Block, until the deadline if there is one.
    Until(Option<Instant>),
    /// Return at once, and have this woken later.
    Wake(&'a Waker),
}

/// The buffers come with a failure too, so that the waiting thread is the one to drop them.
pub(super) struct Outcome {
    pub launched: Launched,
    pub result: CallResult<()>,
}

impl Outcome {
    /// A failure with no buffers. Nobody asks for the output of failed work.
    pub fn failure(error: CallError) -> Self {
        Self { launched: Launched::new(Output::value(Box::new(()))), result: Err(error) }
    }
}

pub(super) struct Slot {
    /// A forked child has no worker thread, so it would wait for ever.
    pub group: Arc<GroupState>,
    contents: Mutex<Contents>,
    filled: Condvar,
}

#[derive(Default)]
struct Contents {
    outcome: Option<Outcome>,
    waker: Option<Waker>,
}

impl Slot {
    pub fn new(group: Arc<GroupState>) -> Self {
        Self { group, contents: Mutex::default(), filled: Condvar::new() }
    }

    pub fn fill(&self, outcome: Outcome) {
        let mut contents = self.contents.lock();
        contents.outcome = Some(outcome);
        let waker = contents.waker.take();
        // Waking runs an executor's code, which may poll the work and so take this lock.
        drop(contents);
        self.filled.notify_one();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub fn take(&self, wait: Wait<'_>) -> Option<Outcome> {
        let is_empty = |contents: &mut Contents| contents.outcome.is_none();
        let mut contents = self.contents.lock();
        match wait {
            Wait::Until(None) => match self.group.interrupt_period() {
                None => self.filled.wait_while(&mut contents, is_empty),
                Some(period) => {
                    while self.filled.wait_while_for(&mut contents, is_empty, period).timed_out() {
                        // The check is the application's code, so it does not run under the lock.
                        MutexGuard::unlocked(&mut contents, || self.group.fail_if_interrupted());
                    }
                }
            },
            Wait::Until(Some(deadline)) => {
                self.filled.wait_while_until(&mut contents, is_empty, deadline);
            }
            Wait::Wake(waker) => contents.waker = Some(waker.clone()),
        }
        contents.outcome.take()
    }
}
