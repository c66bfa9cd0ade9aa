//! A library's own dump of a communicator.
//!
//! It has to get past a stuck launch, so it does not use the communicator's gate. It has a lock of
//! its own, which whoever frees the handle takes first.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nccl_sys::ncclComm_t;
use parking_lot::Mutex;
use rankwise_backend::{Deadline, DeviceRuntime, Dump, Error, ErrorKind, Result};

use crate::helper::run_bounded;
use crate::{Library, Variant};

/// How long a dump that is stuck in the library may hold up another, or an abort.
const PATIENCE: Duration = Duration::from_millis(500);

/// Its argument must be a live communicator.
type Look = dyn Fn(ncclComm_t) -> Result<Dump> + Send + Sync;

pub struct Inspector {
    look: Option<Arc<Look>>,
    /// The library's latest answer. Held while it is asked.
    latest: Mutex<Option<Dump>>,
    /// Once this is set, the library is not asked again.
    is_final: AtomicBool,
}

impl Inspector {
    pub fn new<V: Variant>(library: &Arc<Library>, variant: &Arc<V>) -> Self {
        let (library, variant) = (Arc::clone(library), Arc::clone(variant));
        // SAFETY: this module passes only live communicators.
        let look = move |comm| unsafe { variant.dump(&library, comm) };
        Self::with(V::HAS_DUMP.then(|| Arc::new(look) as _))
    }

    /// One for another communicator of the same library.
    pub fn fresh(&self) -> Self {
        Self::with(self.look.clone())
    }

    fn with(look: Option<Arc<Look>>) -> Self {
        Self { look, latest: Mutex::default(), is_final: AtomicBool::new(false) }
    }

    /// Asks the library, or once the communicator is `closed`, repeats its last answer.
    ///
    /// # Safety
    /// `comm` is live until `closed` has been set and this inspector has been closed.
    pub unsafe fn dump(
        &self,
        device: &dyn DeviceRuntime,
        comm: ncclComm_t,
        closed: &AtomicBool,
    ) -> Result<Dump> {
        let look = self.look.as_ref().ok_or_else(|| Error::unsupported("dump"))?;
        let stuck = || Error::new(ErrorKind::Timeout, "an earlier dump is stuck in the library");
        let start = Instant::now();
        loop {
            let mut latest = self.latest.try_lock_for(PATIENCE).ok_or_else(stuck)?;
            if !closed.load(SeqCst) {
                device.bind()?;
                return look(comm).inspect(|dump| *latest = Some(dump.clone()));
            }
            if self.is_final.load(SeqCst) || start.elapsed() >= PATIENCE {
                return Ok(latest.clone().unwrap_or_default());
            }
            // An abort's last look is on its way.
            drop(latest);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Records the state that an abort is about to erase.
    ///
    /// # Safety
    /// `comm` is live until this inspector has been closed.
    pub unsafe fn last_look(&self, comm: ncclComm_t) {
        let mut latest = self.latest.lock();
        let look = self.look.as_ref().filter(|_| !self.is_final.load(SeqCst));
        if let Some(Ok(dump)) = look.map(|look| look(comm)) {
            *latest = Some(dump);
        }
        self.is_final.store(true, SeqCst);
    }

    /// Closes after `last_look`. No look begins after this. One that is stuck in the library is
    /// aborted where it is, like a stuck launch, since only the abort can release the device.
    pub fn close_after(
        &self,
        device: &Arc<dyn DeviceRuntime>,
        last_look: impl FnOnce() + Send + 'static,
    ) {
        if self.look.is_some() {
            let deadline = Deadline::new(Some(PATIENCE));
            let look = |_: &AtomicBool| {
                last_look();
                Ok(())
            };
            let _ = run_bounded(device, || deadline.check(), look);
            self.is_final.store(true, SeqCst);
            drop(self.latest.try_lock_for(PATIENCE));
        }
    }

    /// Waits for a dump that is under way.
    pub fn close(&self) {
        self.is_final.store(true, SeqCst);
        drop(self.latest.lock());
    }
}

impl fmt::Debug for Inspector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspector").finish_non_exhaustive()
    }
}
