//! A store that can be paused, which keeps the news of a fault from a group's monitor.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise::{Result, Store};

use crate::timeouts::PAUSED_STORE_POLL_INTERVAL;

#[derive(Debug)]
pub struct PausableStore {
    store: Arc<dyn Store>,
    paused_until: Mutex<Instant>,
}

impl PausableStore {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, paused_until: Mutex::new(Instant::now()) }
    }

    /// Makes all requests wait until `duration` has passed. It replaces an earlier pause.
    pub fn pause(&self, duration: Duration) {
        *self.paused_until.lock() = Instant::now() + duration;
    }

    fn after_pause(&self) -> &dyn Store {
        while Instant::now() < *self.paused_until.lock() {
            std::thread::sleep(PAUSED_STORE_POLL_INTERVAL);
        }
        &*self.store
    }
}

impl Store for PausableStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.after_pause().set(key, value)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.after_pause().wait(key, timeout)
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.after_pause().get(key)
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.after_pause().add(key, amount)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.after_pause().compare_set(key, expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.after_pause().delete(key)
    }

    fn is_served_by_this_process(&self) -> bool {
        self.store.is_served_by_this_process()
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.store.local_address()
    }
}
