//! A store in one file, which holds a log of changes.
//!
//! Each process keeps its own copy of the table. For every call it takes the file lock, replays the
//! records that others have appended since its last call, and appends its own change.
//!
//! After the magic line, each record is a key's length, a value's length (all ones for a deletion),
//! the key and the value. Lengths are little-endian `u64`s.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_backend::{Error, Result};
use rankwise_util::Stopwatch;

use crate::error::store_error;
use crate::store::Store;
use crate::table::Table;
use crate::timeouts::{FILE_LOCK_POLL_INTERVAL, FILE_LOCK_TIMEOUT, FILE_POLL_INTERVAL};

const MAGIC: &[u8] = b"rankwise store 1\n";
/// The value length that marks a record as a deletion.
const DELETED: u64 = u64::MAX;

/// A store in a file that all ranks can reach. It outlives any rank.
///
/// The file system must support `flock`. Give each job a new path, and remove the file afterwards.
#[derive(Debug)]
pub struct FileStore {
    path: PathBuf,
    log: Mutex<Log>,
}

/// The file, and this process's copy of the table.
#[derive(Debug)]
struct Log {
    file: File,
    /// How many bytes of the file have been replayed into `table`.
    replayed: u64,
    table: Table,
}

impl FileStore {
    /// Opens the store at `path`, or creates it with access for this user alone.
    ///
    /// A file that is not a store is refused and left as it is.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.open(&path).map_err(|cause| file_error(&path, &cause))?;
        let log = Log { file, replayed: 0, table: Table::default() };
        let store = Self { path, log: Mutex::new(log) };
        // The first access writes the magic line, or finds that the file is no store.
        store.get("")?;
        Ok(store)
    }

    /// Runs `edit` on the current table under the file lock. `edit` may change only `key`.
    fn transact<R>(&self, key: &str, edit: impl FnOnce(&mut Table, &[u8]) -> R) -> Result<R> {
        let mut log = self.log.lock();
        let result = log.lock_file().and_then(|()| log.apply(key.as_bytes(), edit));
        if result.is_err() {
            // The table may hold a change that the file lacks, so the next call replays everything.
            log.replayed = 0;
            log.table = Table::default();
        }
        log.file.unlock().map_err(|cause| file_error(&self.path, &cause))?;
        result.map_err(|cause| file_error(&self.path, &cause))
    }
}

fn file_error(path: &Path, cause: &io::Error) -> Error {
    store_error(format!("cannot use the store file {}: {cause}", path.display()))
}

impl Log {
    fn lock_file(&self) -> io::Result<()> {
        let mut stopwatch = Stopwatch::for_timeout(FILE_LOCK_TIMEOUT);
        loop {
            match self.file.try_lock() {
                Ok(()) => return Ok(()),
                Err(TryLockError::Error(cause)) => return Err(cause),
                Err(TryLockError::WouldBlock) => {}
            }
            if stopwatch.read() >= FILE_LOCK_TIMEOUT {
                return Err(io::Error::other("another process keeps it locked"));
            }
            std::thread::sleep(FILE_LOCK_POLL_INTERVAL);
        }
    }

    /// Brings the table up to date, runs `edit`, and appends a record if `key` has changed. The
    /// caller holds the file lock.
    fn apply<R>(&mut self, key: &[u8], edit: impl FnOnce(&mut Table, &[u8]) -> R) -> io::Result<R> {
        self.replay_new_records()?;
        let before = self.table.get(key).map(<[u8]>::to_vec);
        let result = edit(&mut self.table, key);
        let after = self.table.get(key);
        if after != before.as_deref() {
            let record = Record { key, value: after }.encode();
            self.file.write_all_at(&record, self.replayed)?;
            self.replayed += record.len() as u64;
        }
        Ok(result)
    }

    fn replay_new_records(&mut self) -> io::Result<()> {
        let file_len = self.file.metadata()?.len();
        if self.replayed == 0 {
            if file_len == 0 {
                self.file.write_all_at(MAGIC, 0)?;
            } else {
                self.check_magic()?;
            }
            self.replayed = MAGIC.len() as u64;
        }
        let mut new_bytes = vec![0; file_len.saturating_sub(self.replayed) as usize];
        self.file.read_exact_at(&mut new_bytes, self.replayed)?;
        let mut rest = &new_bytes[..];
        while let Some((record, after)) = Record::parse(rest) {
            if let Some(value) = record.value {
                self.table.set(record.key, value);
            } else {
                self.table.delete(record.key);
            }
            rest = after;
        }
        self.replayed += (new_bytes.len() - rest.len()) as u64;
        if !rest.is_empty() {
            // A writer was killed in the middle of this record, so the record never took effect.
            self.file.set_len(self.replayed)?;
        }
        Ok(())
    }

    fn check_magic(&self) -> io::Result<()> {
        let mut magic = [0; MAGIC.len()];
        let read = self.file.read_exact_at(&mut magic, 0);
        if read.is_err() || magic != MAGIC {
            return Err(io::Error::other("it holds something else; choose a new path"));
        }
        Ok(())
    }
}

/// One change in the log.
struct Record<'a> {
    key: &'a [u8],
    /// The new value, or `None` if the key was deleted.
    value: Option<&'a [u8]>,
}

impl<'a> Record<'a> {
    /// Splits the first record off `bytes`. Returns `None` if that record is incomplete.
    fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (key_len, rest) = bytes.split_first_chunk()?;
        let (value_len, rest) = rest.split_first_chunk()?;
        let key_len = u64::from_le_bytes(*key_len);
        let value_len = u64::from_le_bytes(*value_len);
        let (key, rest) = rest.split_at_checked(key_len as usize)?;
        if value_len == DELETED {
            return Some((Self { key, value: None }, rest));
        }
        let (value, rest) = rest.split_at_checked(value_len as usize)?;
        Some((Self { key, value: Some(value) }, rest))
    }

    fn encode(&self) -> Vec<u8> {
        let key_len = self.key.len() as u64;
        let value_len = self.value.map_or(DELETED, |value| value.len() as u64);
        let value = self.value.unwrap_or_default();
        [&key_len.to_le_bytes(), &value_len.to_le_bytes(), self.key, value].concat()
    }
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
