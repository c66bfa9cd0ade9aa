//! A store in one file, which holds a log of changes.
//!
//! Each process keeps its own copy of the table. For every call it takes a lock on the file, replays
//! the records that others have appended since its last call, and appends its own change.

mod lock;
mod log;
mod record;

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{Error, Result};
use rankwise_util::secret::Secret;

use self::log::Log;
use crate::error::store_error;
use crate::secret::warn_of_open_store;
use crate::store::Store;
use crate::table::Table;
use crate::timeouts::FILE_POLL_INTERVAL;

/// A store in a file that all ranks can reach. It outlives any rank, also one that freezes in a call.
///
/// The file system must support locks. Give each job a new path, and remove the file afterwards.
#[derive(Debug)]
pub struct FileStore {
    path: PathBuf,
    /// The id of the process that opened `log`.
    process: u32,
    log: Mutex<Log>,
}

impl FileStore {
    /// Opens the store at `path`, or creates it with access for this user alone.
    ///
    /// A file that is not a store is refused and left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let to_error = |cause| file_error(path, &cause);
        let store = Self {
            path: std::path::absolute(path).map_err(to_error)?,
            process: std::process::id(),
            log: Mutex::new(Log::open(path).map_err(to_error)?),
        };
        // This finds out now whether the file can be locked and read.
        store.get("")?;
        if Secret::from_env().is_some() {
            warn_of_open_store("a store in a file");
        }
        Ok(store)
    }

    /// Runs `edit` on a table that holds the current value of `key`, and stores its change to that key.
    fn transact<R>(&self, key: &str, edit: impl Fn(&mut Table, &[u8]) -> R) -> Result<R> {
        let key = key.as_bytes();
        let result = if self.process == std::process::id() {
            self.log.lock().transact(key, edit)
        } else {
            // A forked child shares its parent's open file, and so its locks would not exclude it.
            Log::open(&self.path).and_then(|mut log| log.transact(key, edit))
        };
        result.map_err(|cause| file_error(&self.path, &cause))
    }
}

fn file_error(path: &Path, cause: &io::Error) -> Error {
    store_error(format!("cannot use the store file {}: {cause}", path.display()))
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.transact(key, |table, key| table.set(key, value))
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let start = Instant::now();
        loop {
            let value = self.transact(key, |table, key| table.get(key).map(<[u8]>::to_vec))?;
            if value.is_some() || start.elapsed() >= timeout {
                return Ok(value);
            }
            std::thread::sleep(FILE_POLL_INTERVAL);
        }
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.transact(key, |table, key| table.add(key, amount))?
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.transact(key, |table, key| table.compare_set(key, expected, desired))
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.transact(key, Table::delete)
    }
}
