//! Wakes futures that wait for a device, or for the diagnosis of a failure.
//!
//! A thread polls for those, since a host callback in the stream would stall the stream.

use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwise_backend::Result;

use super::launched::Launched;
use crate::config::timeouts::{MAX_WAKER_PAUSE, MIN_WAKER_PAUSE};
use crate::engine::{Communicator, CompletionEvent};
use crate::state::GroupFailure;
use crate::util::poller::{Polled, WAKER};

/// A future that has waited for some time is woken at most this fraction of that time late.
const PAUSES_PER_WAIT: u32 = 16;

/// What a future is waiting for.
pub(super) enum Condition {
    /// The device has passed all of these, or one of their groups has failed.
    Completed(Vec<WatchedEnd>),
    /// The root cause of this failure is known.
    Diagnosed(Box<GroupFailure>),
}

pub(super) struct WatchedEnd {
    /// It is weak because the waker thread must never free a communicator; see `OwnedComm`.
    comm: Weak<Communicator>,
    end: CompletionEvent,
}

impl Condition {
    pub fn completion_of(launched: &Launched) -> Self {
        let parts = launched.in_flight.iter();
        let ends =
            parts.map(|part| WatchedEnd { comm: part.comm.downgrade(), end: part.end.clone() });
        Self::Completed(ends.collect())
    }

    fn is_met(&self) -> bool {
        let ends = match self {
            Self::Completed(ends) => ends,
            Self::Diagnosed(failure) => {
                return failure.wait_for_root_cause(Some(Instant::now())).is_some();
            }
        };
        for WatchedEnd { comm, end } in ends {
            match comm.upgrade().map(|comm| comm.poll(end)) {
                Some(Ok(true)) => {}
                Some(Ok(false)) => return false,
                Some(Err(_)) | None => return true,
            }
        }
        true
    }
}

/// A request to be woken once. The future owns it, and dropping it withdraws the request.
pub(super) struct Registration {
    condition: Condition,
    waker: Waker,
}

impl Registration {
    pub fn new(condition: Condition, waker: &Waker) -> Result<Arc<Self>> {
        let registration = Arc::new(Self { condition, waker: waker.clone() });
        let entry = Entry { registration: Arc::downgrade(&registration), since: Instant::now() };
        WAKER.add(Box::new(entry))?;
        Ok(registration)
    }
}

struct Entry {
    registration: Weak<Registration>,
    since: Instant,
}

impl Polled for Entry {
    fn poll(&mut self) -> ControlFlow<()> {
        let Some(registration) = self.registration.upgrade() else { return ControlFlow::Break(()) };
        if !registration.condition.is_met() {
            return ControlFlow::Continue(());
        }
        // This is cleared first, so that a waker that panics is not called again and again.
        self.registration = Weak::new();
        registration.waker.wake_by_ref();
        ControlFlow::Break(())
    }

    fn pause(&self) -> Duration {
        (self.since.elapsed() / PAUSES_PER_WAIT).clamp(MIN_WAKER_PAUSE, MAX_WAKER_PAUSE)
    }
}
