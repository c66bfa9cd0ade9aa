//! What a rank is given: a store that counts, and a stand-in for a backend.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rankwise::{Store, TcpStore};
use rankwise_backend::{BackendInfo, CommBackend, Init, Launch, OpKind, Result};

#[derive(Debug, Default)]
pub struct Meter {
    pub requests: AtomicU64,
    /// Requests hang while this is set.
    pub is_cut_off: AtomicBool,
}

#[derive(Debug)]
pub struct CountingStore {
    pub store: TcpStore,
    pub meter: Arc<Meter>,
}

impl CountingStore {
    fn request(&self) -> &TcpStore {
        while self.meter.is_cut_off.load(Relaxed) {
            std::thread::sleep(Duration::from_millis(50));
        }
        self.meter.requests.fetch_add(1, Relaxed);
        &self.store
    }
}

impl Store for CountingStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.request().set(key, value)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.request().wait(key, timeout)
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.request().add(key, amount)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.request().compare_set(key, expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.request().delete(key)
    }
}

/// It moves nothing. Like `nccl`, it shares an id through the store and leaves the comparing of calls
/// to the monitor.
pub struct NoData;

impl CommBackend for NoData {
    type Comm = ();

    fn open(_: Option<&OsStr>) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> BackendInfo {
        BackendInfo::new("no-data", "1").with_ops([OpKind::Barrier, OpKind::Broadcast])
    }

    fn create(&self, init: &Init<'_>) -> Result<()> {
        if init.rank == 0 {
            init.store.set("id", &[0; 128])
        } else {
            init.store.wait("id").map(drop)
        }
    }

    fn destroy(&self, (): &()) -> Result<()> {
        Ok(())
    }

    fn abort(&self, (): &()) {}

    unsafe fn launch(&self, (): &(), _: &Launch<'_>) -> Result<()> {
        Ok(())
    }
}
