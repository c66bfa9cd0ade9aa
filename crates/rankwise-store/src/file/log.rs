//! Reads and extends the log, also when another process has frozen while it held the lock.
//!
//! The file has numbered locks, of which one is the *current* one: at first lock 0. A process that
//! cannot get it in time takes the next, and appends a record that makes that one current. From there
//! on, records of lower locks are ignored. So if the old holder wakes up and appends its change, everyone
//! skips it, and it makes the change again under the current lock.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rankwise_util::Stopwatch;

use super::lock::{FileLock, LockableFile};
use super::record::Record;
use crate::table::Table;
use crate::timeouts::{FILE_POLL_INTERVAL, MAX_FILE_LOCK_POLL_GAP, TORN_RECORD_TIMEOUT};

const MAGIC: &[u8] = b"rankwise store 1\n";

#[derive(Debug)]
pub(super) struct Log {
    /// It is open for appending.
    file: LockableFile,
    replica: Replica,
}

/// This process's copy of what the log says.
#[derive(Debug)]
struct Replica {
    /// How many bytes of the file have been replayed.
    replayed: u64,
    current_lock: u64,
    table: Table,
}

impl Log {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600);
        check_or_write_magic(&options.open(path)?)?;
        Ok(Self {
            file: LockableFile::new(options.append(true).open(path)?)?,
            replica: Replica {
                replayed: MAGIC.len() as u64,
                current_lock: 0,
                table: Table::default(),
            },
        })
    }

    /// Runs `edit` on a table that holds the current value of `key`, and appends its change to that key.
    pub fn transact<R>(
        &mut self,
        key: &[u8],
        edit: impl Fn(&mut Table, &[u8]) -> R,
    ) -> io::Result<R> {
        loop {
            let lock = self.replica.lock_and_catch_up(&self.file)?;
            let before = self.replica.table.get(key);
            // The replica itself changes only by replaying, so it never holds what the file lacks.
            let mut draft = Table::default();
            if let Some(value) = before {
                draft.set(key, value);
            }
            let result = edit(&mut draft, key);
            let change = Record { lock_number: lock.number, key, value: draft.get(key) };
            if change.value == before || self.replica.append(&self.file.file, &change)? {
                return Ok(result);
            }
        }
    }
}

/// It needs no lock, since processes that race here write the same bytes to the same place.
fn check_or_write_magic(file: &File) -> io::Result<()> {
    if file.metadata()?.len() == 0 {
        return file.write_all_at(MAGIC, 0);
    }
    let mut magic = [0; MAGIC.len()];
    let read = file.read_exact_at(&mut magic, 0);
    if read.is_err() || magic != MAGIC {
        return Err(io::Error::other("it holds something else; choose a new path"));
    }
    Ok(())
}

/// What one replay has found.
struct Replay {
    /// The lock number of the first record that was not ignored.
    first_lock_number: Option<u64>,
    /// How many bytes at the end of the file are not a whole record.
    partial_len: usize,
}

impl Replica {
    /// Takes the current lock, or takes over from it, and replays the whole log.
    fn lock_and_catch_up<'a>(&mut self, locks: &'a LockableFile) -> io::Result<FileLock<'a>> {
        let file = &locks.file;
        let mut number = self.current_lock;
        loop {
            let Some(lock) = locks.take(number)? else {
                number += 1;
                continue;
            };
            self.replay_and_repair(file, &lock)?;
            if self.current_lock < number {
                self.append(file, &Record::takeover(number))?;
            }
            if self.current_lock == number {
                return Ok(lock);
            }
            number = self.current_lock;
        }
    }

    /// Returns whether the record has taken effect. The caller holds its lock, and has caught up.
    fn append(&mut self, mut file: &File, record: &Record<'_>) -> io::Result<bool> {
        file.write_all(&record.encode())?;
        // Nobody else writes under this lock, and only a takeover can have got ahead of the record.
        Ok(self.replay(file)?.first_lock_number == Some(record.lock_number))
    }

    /// Replays the log, and cuts off a last record whose writer was killed in the middle of it.
    fn replay_and_repair(&mut self, file: &File, lock: &FileLock<'_>) -> io::Result<()> {
        let mut stopwatch = Stopwatch::new(MAX_FILE_LOCK_POLL_GAP);
        let mut last_end = None;
        loop {
            let Replay { partial_len, .. } = self.replay(file)?;
            if partial_len == 0 || self.current_lock > lock.number {
                return Ok(());
            }
            // The holder of another lock may still be writing it.
            let end = Some(self.replayed + partial_len as u64);
            if end != last_end {
                last_end = end;
                stopwatch.reset();
            }
            if stopwatch.read() >= TORN_RECORD_TIMEOUT {
                return file.set_len(self.replayed);
            }
            std::thread::sleep(FILE_POLL_INTERVAL);
        }
    }

    fn replay(&mut self, file: &File) -> io::Result<Replay> {
        let Some(new_len) = file.metadata()?.len().checked_sub(self.replayed) else {
            return Err(io::Error::other("it has been cut short; start again with a new path"));
        };
        let mut new_bytes = vec![0; new_len as usize];
        file.read_exact_at(&mut new_bytes, self.replayed)?;
        let mut rest = &new_bytes[..];
        let mut first_lock_number = None;
        while let Some((record, after)) = Record::parse(rest) {
            rest = after;
            if record.lock_number < self.current_lock {
                continue;
            }
            self.current_lock = record.lock_number;
            first_lock_number.get_or_insert(record.lock_number);
            match record.value {
                Some(value) => self.table.set(record.key, value),
                None => drop(self.table.delete(record.key)),
            }
        }
        self.replayed += (new_bytes.len() - rest.len()) as u64;
        Ok(Replay { first_lock_number, partial_len: rest.len() })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    #[test]
    fn a_holder_that_wakes_up_after_a_takeover_makes_its_change_again() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut frozen = Log::open(file.path()).unwrap();
        let other = RefCell::new(Log::open(file.path()).unwrap());
        let add = |log: &mut Log, amount| log.transact(b"n", |table, key| table.add(key, amount));

        let has_frozen = Cell::new(false);
        let total = frozen.transact(b"n", |table, key| {
            if !has_frozen.replace(true) {
                assert_eq!(add(&mut other.borrow_mut(), 10).unwrap(), Ok(10));
            }
            table.add(key, 1)
        });
        assert_eq!(total.unwrap(), Ok(11));
        assert_eq!(add(&mut other.borrow_mut(), 100).unwrap(), Ok(111));
        assert_eq!(add(&mut Log::open(file.path()).unwrap(), 0).unwrap(), Ok(111));
    }
}
