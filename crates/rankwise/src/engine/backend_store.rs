//! The part of the job's store that a backend sees.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{Deadline, KeyValue, Result, RetainedStore};
use rankwise_store::Store;

use crate::job::PyTorchStore;
use crate::state::GroupState;

/// The keys of one group's backend.
#[derive(Clone)]
pub(super) struct BackendKeys(pub Arc<GroupState>);

impl BackendKeys {
    pub fn store(&self) -> &dyn Store {
        match &self.0.job.info.pytorch {
            Some(PyTorchStore(store)) => &**store,
            None => self.0.job.store(),
        }
    }

    /// The backend's key is written under all of these names, and may be found under any.
    fn full_keys(&self, key: &str) -> Result<Vec<String>> {
        match &self.0.job.info.pytorch {
            Some(_) => PyTorchStore::backend_keys(key),
            None => Ok(vec![self.0.info.keys().backend(key)]),
        }
    }
}

impl RetainedStore for BackendKeys {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let keys = self.full_keys(key)?;
        self.0.delete_with_group_even_if_lost(keys.clone())?;
        for key in keys {
            self.store().set(&key, value)?;
        }
        Ok(())
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let keys = self.full_keys(key)?;
        for key in &keys {
            if let Some(value) = self.store().wait(key, timeout / keys.len() as u32)? {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }
}

impl fmt::Debug for BackendKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BackendKeys").field(&self.0.info.name).finish()
    }
}

/// Those keys while the backend connects, when a wait ends with the deadline of `create`.
pub(super) struct ConnectingStore<'a> {
    pub keys: BackendKeys,
    pub deadline: &'a Deadline<'a>,
}

impl KeyValue for ConnectingStore<'_> {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.keys.set(key, value)
    }

    fn wait(&self, key: &str) -> Result<Vec<u8>> {
        loop {
            self.deadline.check()?;
            if let Some(value) = self.keys.wait(key, self.keys.0.job.poll_rate().period())? {
                return Ok(value);
            }
        }
    }

    fn retain(&self) -> Result<Arc<dyn RetainedStore>> {
        Ok(Arc::new(self.keys.clone()))
    }
}
