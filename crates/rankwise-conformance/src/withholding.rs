//! A backend around the one under test, which withholds either `abort` or the deadline from it.
//!
//! A group that fails uses both to end a stuck call, so a backend could ignore one of them unnoticed.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rankwise::{AnyBackend, BackendInfo, CommBackend, Result};
use rankwise_backend::{AnyComm, Deadline, Init, Launch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Withheld {
    /// `abort` returns without reaching the backend.
    Abort,
    /// The deadline of a launch does not fail.
    Deadline,
}

/// It serves one communicator, and withholds nothing at first. Clones share their state.
#[derive(Clone, Debug)]
pub struct Withholding {
    backend: AnyBackend,
    state: Arc<Mutex<State>>,
    launches_in_progress: Arc<AtomicUsize>,
}

#[derive(Debug, Default)]
struct State {
    withheld: Option<Withheld>,
    /// The communicator whose `abort` has been withheld.
    pending_abort: Option<Arc<AnyComm>>,
}

/// Dropping this stops the withholding, and makes the pending abort.
#[derive(Debug)]
#[must_use]
pub struct WithholdGuard<'a>(&'a Withholding);

impl Withholding {
    pub fn new(backend: AnyBackend) -> Self {
        Self { backend, state: Arc::default(), launches_in_progress: Arc::default() }
    }

    pub fn withhold(&self, withheld: Withheld) -> WithholdGuard<'_> {
        self.state.lock().withheld = Some(withheld);
        WithholdGuard(self)
    }

    pub fn has_pending_abort(&self) -> bool {
        self.state.lock().pending_abort.is_some()
    }

    /// Whether a thread is inside the backend's `launch`.
    pub fn is_launching(&self) -> bool {
        self.launches_in_progress.load(Ordering::SeqCst) > 0
    }

    fn withholds_deadline(&self) -> bool {
        self.state.lock().withheld == Some(Withheld::Deadline)
    }
}

impl Drop for WithholdGuard<'_> {
    fn drop(&mut self) {
        let state = std::mem::take(&mut *self.0.state.lock());
        if let Some(comm) = state.pending_abort {
            self.0.backend.abort(&comm);
        }
    }
}

impl CommBackend for Withholding {
    type Comm = Arc<AnyComm>;

    fn open(selection: Option<&OsStr>) -> Result<Self> {
        AnyBackend::open(selection).map(Self::new)
    }

    fn info(&self) -> BackendInfo {
        self.backend.info()
    }

    fn create(&self, init: &Init<'_>) -> Result<Self::Comm> {
        self.backend.create(init).map(Arc::new)
    }

    fn destroy(&self, comm: &Self::Comm) -> Result<()> {
        self.backend.destroy(comm)
    }

    fn abort(&self, comm: &Self::Comm) {
        let mut state = self.state.lock();
        if state.withheld == Some(Withheld::Abort) {
            state.pending_abort = Some(Arc::clone(comm));
            return;
        }
        drop(state);
        self.backend.abort(comm);
    }

    fn health(&self, comm: &Self::Comm) -> Result<()> {
        self.backend.health(comm)
    }

    unsafe fn launch(&self, comm: &Self::Comm, launch: &Launch<'_>) -> Result<()> {
        // The real deadline applies again afterwards, which releases a backend that ignores `abort`.
        let check = || if self.withholds_deadline() { Ok(()) } else { launch.deadline.check() };
        let withheld_deadline = Deadline::new(None).or_when(&check);
        let mut launch = *launch;
        if self.withholds_deadline() {
            launch.deadline = &withheld_deadline;
        }
        self.launches_in_progress.fetch_add(1, Ordering::SeqCst);
        // SAFETY: the backend's `launch` has the same conditions as this one, which the caller meets.
        // Only the deadline has changed, and `info` is the backend's own.
        let result = unsafe { self.backend.launch(comm, &launch) };
        self.launches_in_progress.fetch_sub(1, Ordering::SeqCst);
        result
    }
}
