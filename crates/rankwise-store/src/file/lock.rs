//! Numbered locks on one file. Lock N is an open file description's lock on byte N.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use rankwise_util::Stopwatch;

use crate::timeouts::{FILE_LOCK_POLL_INTERVAL, MAX_FILE_LOCK_POLL_GAP};

/// Holds one of a file's locks until it is dropped.
pub(super) struct FileLock<'a> {
    file: &'a File,
    pub number: u64,
}

impl<'a> FileLock<'a> {
    /// Returns `None` if the lock is not free within `timeout`.
    pub fn take(file: &'a File, number: u64, timeout: Duration) -> io::Result<Option<Self>> {
        let mut stopwatch = Stopwatch::new(MAX_FILE_LOCK_POLL_GAP);
        loop {
            match set_lock(file, number, libc::F_WRLCK) {
                Ok(()) => return Ok(Some(Self { file, number })),
                Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                }
                Err(cause) => return Err(cause),
            }
            if stopwatch.read() >= timeout {
                return Ok(None);
            }
            std::thread::sleep(FILE_LOCK_POLL_INTERVAL);
        }
    }
}

impl Drop for FileLock<'_> {
    fn drop(&mut self) {
        // If this fails, the others go on to the next lock, as they would if this process had frozen.
        let _ = set_lock(self.file, self.number, libc::F_UNLCK);
    }
}

fn set_lock(file: &File, number: u64, kind: libc::c_int) -> io::Result<()> {
    let range = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: number as libc::off_t,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: this command needs an open descriptor and a pointer to a `flock`, which it only reads.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const range) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
