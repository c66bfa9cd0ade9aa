//! Asks the library for its own dump of a communicator, such as NCCLX's `ncclCommDump`.
//!
//! A dump must work while a launch is stuck, so it does not take the communicator's call lock. It has
//! a lock of its own, and the thread that frees the handle first calls one of the `close` methods
//! here. An abort erases the state that would explain a hang, so it records a final dump beforehand,
//! and later dumps return that one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use nccl_sys::ncclComm_t;
use parking_lot::Mutex;
use rankwise_backend::{Deadline, DeviceRuntime, Dump, Error, ErrorKind, Result};

use crate::helper_thread::run_on_helper_thread;
use crate::timeouts::{DUMP_TIMEOUT, FINAL_DUMP_POLL_INTERVAL};

/// A library's dump function.
pub trait DumpSource: Send + Sync {
    /// # Safety
    /// `comm` is a live communicator of this source's library.
    unsafe fn dump(&self, comm: ncclComm_t) -> Result<Dump>;
}

/// Takes the dumps of one communicator.
pub struct Dumper {
    /// `None` if the library has no dump, as NVIDIA's has not.
    source: Option<Arc<dyn DumpSource>>,
    /// The most recent dump. This stays locked during every call to `source`.
    latest: Mutex<Option<Dump>>,
    /// Once this is set, `latest` is final and no new call to `source` begins.
    is_final: AtomicBool,
}

impl Dumper {
    pub fn new(source: Option<Arc<dyn DumpSource>>) -> Self {
        Self { source, latest: Mutex::default(), is_final: AtomicBool::new(false) }
    }

    /// A new dumper, for a communicator that is split or shrunk from this one's.
    pub fn for_child(&self) -> Self {
        Self::new(self.source.clone())
    }

    /// Asks the library for a dump. Once `is_closed` is set, returns the final dump instead.
    ///
    /// # Safety
    /// `comm` stays live until `is_closed` has been set and this dumper has been closed.
    pub unsafe fn dump(
        &self,
        device: &dyn DeviceRuntime,
        comm: ncclComm_t,
        is_closed: &AtomicBool,
    ) -> Result<Dump> {
        let source = self.source.as_ref().ok_or_else(|| Error::unsupported("dump"))?;
        let start = Instant::now();
        loop {
            let Some(mut latest) = self.latest.try_lock_for(DUMP_TIMEOUT) else {
                let message = "an earlier dump is stuck in the library";
                return Err(Error::new(ErrorKind::Timeout, message));
            };
            if !is_closed.load(SeqCst) {
                device.bind()?;
                // SAFETY: `is_closed` was unset while we held `latest`. Closing this dumper waits for
                // that lock, so the caller keeps `comm` live.
                let dump = unsafe { source.dump(comm) }?;
                *latest = Some(dump.clone());
                return Ok(dump);
            }
            if self.is_final.load(SeqCst) || start.elapsed() >= DUMP_TIMEOUT {
                return Ok(latest.clone().unwrap_or_default());
            }
            // An abort has begun, and is about to record the final dump. It needs the lock for that.
            drop(latest);
            std::thread::sleep(FINAL_DUMP_POLL_INTERVAL);
        }
    }

    /// Records the state that an abort is about to erase, unless this dumper is already closed.
    ///
    /// # Safety
    /// `comm` stays live until this dumper has been closed.
    pub unsafe fn record_final_dump(&self, comm: ncclComm_t) {
        let mut latest = self.latest.lock();
        if let Some(source) = &self.source
            && !self.is_final.load(SeqCst)
        {
            // SAFETY: `is_final` was unset while we held `latest`. Closing this dumper sets the one and
            // then waits for the other, so the caller keeps `comm` live.
            let result = unsafe { source.dump(comm) };
            if let Ok(dump) = result {
                *latest = Some(dump);
            }
        }
        self.is_final.store(true, SeqCst);
    }

    /// Closes this dumper before an abort. First it runs `record_final_dump` on a helper thread; that
    /// closure calls the method of the same name, and owns what the method needs.
    ///
    /// Both waits here are bounded, since the abort must release the device even if a dump is stuck in
    /// the library. So the handle may be freed only once this dumper [is idle](Self::is_idle).
    pub fn close_for_abort(
        &self,
        device: &Arc<dyn DeviceRuntime>,
        record_final_dump: impl FnOnce() + Send + 'static,
    ) {
        if self.source.is_none() {
            return;
        }
        let deadline = Deadline::new(Some(DUMP_TIMEOUT));
        // If the final dump fails or is late, the one before it stays in `latest`.
        let _ = run_on_helper_thread(device, &|| deadline.check(), |_is_abandoned| {
            record_final_dump();
            Ok(())
        });
        self.is_final.store(true, SeqCst);
        drop(self.latest.try_lock_for(DUMP_TIMEOUT));
    }

    /// Closes this dumper before a destroy, and waits for any dump that is under way.
    pub fn close_for_destroy(&self) {
        self.is_final.store(true, SeqCst);
        self.wait_until_idle();
    }

    /// Whether no dump is under way.
    pub fn is_idle(&self) -> bool {
        self.latest.try_lock().is_some()
    }

    pub fn wait_until_idle(&self) {
        drop(self.latest.lock());
    }
}

impl fmt::Debug for Dumper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dumper").finish_non_exhaustive()
    }
}
