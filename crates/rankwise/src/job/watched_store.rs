//! The job's store as the threads other than the monitor use it.
//!
//! A frozen store blocks a request for as long as that store sees fit, and a `Store` has no way to cancel
//! one. So each request runs on a thread of its own, and its caller stops waiting once the monitor has
//! found that the store has failed.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::Store;
use rankwise_util::thread::{Task, Unfinished};

use crate::config::timeouts::WATCHDOG_PERIOD;

/// How a job's monitor has ended.
#[derive(Debug)]
pub(super) struct MonitorStop {
    /// Set if it stopped because the store failed.
    pub store_failure: Option<Error>,
}

#[derive(Debug)]
pub(super) struct WatchedStore {
    pub store: Arc<dyn Store>,
    pub monitor_stop: OnceLock<MonitorStop>,
    /// How long a request that finds the store gone waits for the monitor to find that too.
    pub monitor_timeout: Duration,
}

impl WatchedStore {
    pub fn failure(&self) -> Option<&Error> {
        self.monitor_stop.get()?.store_failure.as_ref()
    }

    fn check(&self) -> Result<()> {
        match self.failure() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    fn request<T: Send + 'static>(
        &self,
        key: &str,
        request: impl FnOnce(&dyn Store, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.run_on_thread(key, request);
        // If the store is gone, all ranks should get the monitor's error, which names the store's host.
        if result.is_err() && self.run_on_thread(key, |store, _| store.get("")).is_err() {
            let start = Instant::now();
            while self.monitor_stop.get().is_none() && start.elapsed() < self.monitor_timeout {
                std::thread::sleep(WATCHDOG_PERIOD);
            }
            self.check()?;
        }
        result
    }

    fn run_on_thread<T: Send + 'static>(
        &self,
        key: &str,
        request: impl FnOnce(&dyn Store, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.check()?;
        let store = Arc::clone(&self.store);
        let key = key.to_owned();
        let task = Task::spawn("store", move || request(&*store, &key))
            .map_err(|cause| Error::system("start a thread", cause))?;
        loop {
            match task.wait(WATCHDOG_PERIOD) {
                Ok(result) => return result,
                Err(Unfinished::StillRunning) => self.check()?,
                Err(Unfinished::Panicked) => {
                    return Err(Error::new(ErrorKind::Store, "a method of the store panicked"));
                }
            }
        }
    }
}

impl Store for WatchedStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let value = value.to_vec();
        self.request(key, move |store, key| store.set(key, &value))
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.request(key, move |store, key| store.wait(key, timeout))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.request(key, |store, key| store.get(key))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.request(key, move |store, key| store.add(key, amount))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        let expected = expected.to_vec();
        let desired = desired.to_vec();
        self.request(key, move |store, key| store.compare_set(key, &expected, &desired))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.request(key, |store, key| store.delete(key))
    }

    fn is_served_by_this_process(&self) -> bool {
        self.store.is_served_by_this_process()
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.store.local_address()
    }
}
