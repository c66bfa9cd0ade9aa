//! A store that puts a prefix before every key, like c10d's `PrefixStore`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::Result;

use crate::store::Store;

/// A view of the keys of `store` that begin with `prefix` and a slash.
#[derive(Debug)]
pub(crate) struct PrefixStore {
    pub store: Arc<dyn Store>,
    pub prefix: String,
}

impl PrefixStore {
    fn full_key(&self, key: &str) -> String {
        format!("{}/{key}", self.prefix)
    }
}

impl Store for PrefixStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(&self.full_key(key), value)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.store.wait(&self.full_key(key), timeout)
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.store.add(&self.full_key(key), amount)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.store.compare_set(&self.full_key(key), expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.store.delete(&self.full_key(key))
    }

    fn is_served_by_this_process(&self) -> bool {
        self.store.is_served_by_this_process()
    }

    fn local_address(&self) -> Option<IpAddr> {
        self.store.local_address()
    }
}
