//! Numbered locks on one file. Lock N is an open file description's lock on byte N.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rankwise_util::Stopwatch;
use rustix::fs::{FlockOperation, flock, fstatfs};

use crate::timeouts::{
    FILE_LOCK_POLL_INTERVAL, LOCAL_FILE_LOCK_TIMEOUT, MAX_FILE_LOCK_POLL_GAP,
    SHARED_FILE_LOCK_TIMEOUT,
};

/// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs, on which appends are atomic.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];

#[derive(Debug)]
pub(super) struct LockableFile {
    pub file: File,
    is_local: bool,
}

/// Holds one of a file's locks until it is dropped.
pub(super) struct FileLock<'a> {
    file: &'a LockableFile,
    pub number: u64,
}

impl LockableFile {
    pub fn new(file: File) -> io::Result<Self> {
        let is_local = LOCAL_FILE_SYSTEMS.contains(&(fstatfs(&file)?.f_type as u32));
        Ok(Self { file, is_local })
    }

    /// Returns `None` if the lock is held for so long that its holder seems frozen.
    pub fn take(&self, number: u64) -> io::Result<Option<FileLock<'_>>> {
        let timeout =
            if self.is_local { LOCAL_FILE_LOCK_TIMEOUT } else { SHARED_FILE_LOCK_TIMEOUT };
        let mut stopwatch = Stopwatch::new(MAX_FILE_LOCK_POLL_GAP);
        loop {
            let result = if self.uses_flock(number) {
                flock(&self.file, FlockOperation::NonBlockingLockExclusive).map_err(io::Error::from)
            } else {
                set_lock(&self.file, number, libc::F_WRLCK)
            };
            match result {
                Ok(()) => return Ok(Some(FileLock { file: self, number })),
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

    /// Programs of the first release use `flock`, so lock 0 must exclude that. NFS turns it into a lock on
    /// all bytes, which a lock on byte 0 excludes, and which would block the other numbers.
    fn uses_flock(&self, number: u64) -> bool {
        number == 0 && self.is_local
    }
}

impl Drop for FileLock<'_> {
    fn drop(&mut self) {
        // If this fails, the others go on to the next lock, as they would if this process had frozen.
        let file = &self.file.file;
        if self.file.uses_flock(self.number) {
            let _ = flock(file, FlockOperation::Unlock);
        } else {
            let _ = set_lock(file, self.number, libc::F_UNLCK);
        }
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
