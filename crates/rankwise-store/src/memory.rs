//! A store for ranks that are threads.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rankwise_backend::Result;

use crate::store::Store;
use crate::table::Table;

/// A store within one process. Share it with an `Arc`.
#[doc(alias = "HashStore")]
#[derive(Debug, Default)]
pub struct MemoryStore {
    table: Mutex<Table>,
    changed: Condvar,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    /// Applies `edit`, and wakes the threads that are waiting for a key.
    fn update<R>(&self, edit: impl FnOnce(&mut Table) -> R) -> R {
        let result = edit(&mut self.table.lock());
        self.changed.notify_all();
        result
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.update(|table| table.set(key.as_bytes(), value));
        Ok(())
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let key = key.as_bytes();
        let mut table = self.table.lock();
        self.changed.wait_while_for(&mut table, |table| table.get(key).is_none(), timeout);
        Ok(table.get(key).map(<[u8]>::to_vec))
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.update(|table| table.add(key.as_bytes(), amount))
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        Ok(self.update(|table| table.compare_set(key.as_bytes(), expected, desired)))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        Ok(self.update(|table| table.delete(key.as_bytes())))
    }
}
