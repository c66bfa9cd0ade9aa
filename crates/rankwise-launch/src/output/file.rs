//! A file that the launcher writes output to, and that loses none of it in silence.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use rustix::event::{PollFd, PollFlags, poll};

/// The reason for the first output of a job that was lost.
pub type FirstLoss = OnceLock<String>;

/// Nobody will read the file again.
pub struct ReaderGone;

pub struct OutputFile {
    name: String,
    pub file: File,
    first_loss: Arc<FirstLoss>,
}

impl OutputFile {
    pub fn new(name: String, file: File, first_loss: &Arc<FirstLoss>) -> Self {
        Self { name, file, first_loss: Arc::clone(first_loss) }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self.file.metadata(), other.file.metadata()) {
            (Ok(one), Ok(other)) => one.dev() == other.dev() && one.ino() == other.ino(),
            _ => false,
        }
    }

    /// Notes any failure. Only a closed pipe is returned too, since a disk that is full may not stay so.
    pub fn write(&self, bytes: &[u8]) -> Result<(), ReaderGone> {
        self.write_all(bytes).or_else(|cause| self.note_loss(&cause))
    }

    /// NFS may report a full disk only when a descriptor is closed, so this closes a copy.
    pub fn flush(&self) {
        let Ok(copy) = self.file.try_clone() else { return };
        // SAFETY: `into_raw_fd` has given up the descriptor, so nothing else uses or closes it.
        if unsafe { libc::close(copy.into_raw_fd()) } != 0 {
            let _ = self.note_loss(&io::Error::last_os_error());
        }
    }

    fn note_loss(&self, cause: &io::Error) -> Result<(), ReaderGone> {
        let loss = format!("cannot write {}: {cause}", self.name);
        let is_first = self.first_loss.set(loss.clone()).is_ok();
        if cause.kind() == ErrorKind::BrokenPipe {
            return Err(ReaderGone);
        }
        if is_first {
            // The job goes on, perhaps for days, so the user is told now.
            let _ = io::stderr().write_all(format!("rankwise: warning: {loss}\n").as_bytes());
        }
        Ok(())
    }

    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.file).write(bytes) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(len) => bytes = &bytes[len..],
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                // Another program that shares the file may have made it nonblocking.
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None);
                }
                Err(cause) => return Err(cause),
            }
        }
        Ok(())
    }
}
