//! A stand-in backend that moves no data, and checks the promises that `CommBackend` makes to it.

use std::ffi::OsStr;
use std::sync::Arc;

use rankwise_backend::{BackendInfo, CommBackend, Error, ErrorKind, Init, Launch, OpKind, Result};
use shuttle::sync::{Condvar, Mutex};

pub(super) const WATCHDOG_THREAD: &str = "watchdog";

/// What has been done to the communicator.
#[derive(Clone, Debug, Default)]
pub(super) struct Calls {
    /// Whether a launch or a destroy is under way.
    is_busy: bool,
    pub launches: usize,
    pub destroys: usize,
    pub aborts: usize,
    pub frees: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Peers {
    Respond,
    /// Every launch blocks until the abort.
    NeverRespond,
}

pub(super) struct Shared {
    peers: Peers,
    calls: Mutex<Calls>,
    changed: Condvar,
}

#[derive(Clone)]
pub(super) struct ModelBackend(Arc<Shared>);

pub(super) struct ModelComm(ModelBackend);

impl ModelBackend {
    pub fn new(peers: Peers) -> Self {
        Self(Arc::new(Shared { peers, calls: Mutex::default(), changed: Condvar::new() }))
    }

    pub fn calls(&self) -> Calls {
        self.0.calls.lock().unwrap().clone()
    }

    pub fn wait_until(&self, condition: impl Fn(&Calls) -> bool) {
        let calls = self.0.calls.lock().unwrap();
        drop(self.0.changed.wait_while(calls, |calls| !condition(calls)).unwrap());
    }

    fn update(&self, change: impl FnOnce(&mut Calls)) {
        change(&mut self.0.calls.lock().unwrap());
        self.0.changed.notify_all();
    }

    fn begin_exclusive_call(&self, count: impl FnOnce(&mut Calls)) {
        self.update(|calls| {
            assert!(!calls.is_busy, "two launches, or a launch and a destroy, overlap");
            assert_eq!(calls.destroys, 0, "the communicator is used after its destroy");
            calls.is_busy = true;
            count(calls);
        });
    }
}

impl CommBackend for ModelBackend {
    type Comm = ModelComm;

    fn open(_: Option<&OsStr>) -> Result<Self> {
        Ok(Self::new(Peers::Respond))
    }

    fn info(&self) -> BackendInfo {
        BackendInfo::new("model", "1").with_ops([OpKind::Barrier]).with_compares_calls(true)
    }

    fn create(&self, _: &Init<'_>) -> Result<ModelComm> {
        Ok(ModelComm(self.clone()))
    }

    fn destroy(&self, _: &ModelComm) -> Result<()> {
        self.begin_exclusive_call(|calls| calls.destroys += 1);
        self.update(|calls| calls.is_busy = false);
        Ok(())
    }

    fn abort(&self, _: &ModelComm) {
        self.update(|calls| calls.aborts += 1);
    }

    fn health(&self, _: &ModelComm) -> Result<()> {
        // Taking the lock also lets other threads run while the watchdog holds the communicator.
        assert_eq!(self.calls().frees, 0, "the communicator is used after it was freed");
        Ok(())
    }

    unsafe fn launch(&self, _: &ModelComm, _: &Launch<'_>) -> Result<()> {
        self.begin_exclusive_call(|calls| calls.launches += 1);
        let mut result = Ok(());
        if self.0.peers == Peers::NeverRespond {
            self.wait_until(|calls| calls.aborts > 0);
            result = Err(Error::new(ErrorKind::Backend, "the communicator was aborted"));
        }
        self.update(|calls| calls.is_busy = false);
        result
    }
}

impl Drop for ModelComm {
    fn drop(&mut self) {
        // After a failed assertion shuttle runs no more threads, so its locks cannot be used.
        if std::thread::panicking() {
            return;
        }
        let thread = shuttle::thread::current();
        assert_ne!(thread.name(), Some(WATCHDOG_THREAD), "a free can block the watchdog");
        self.0.update(|calls| calls.frees += 1);
    }
}
