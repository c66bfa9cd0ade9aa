//! Relays the ranks' stdout and stderr a whole line at a time, so that their lines never interleave.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rankwise_backend::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::timeouts::OUTPUT_POLL_INTERVAL;

/// A longer line is relayed in pieces, to bound memory.
const MAX_LINE_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 64 << 10;
/// A daemon that a rank started may hold the pipe open and write for ever, so reading stops soon after
/// the job ends. This many reads are enough to empty the largest pipe.
const MAX_READS_AFTER_JOB_END: usize = 32;

/// One thread for each pipe. Dropping this waits until they have relayed the remaining output.
#[derive(Default)]
pub struct OutputRelays {
    threads: Vec<JoinHandle<()>>,
    job_ended: Arc<AtomicBool>,
}

impl OutputRelays {
    /// Starts relaying those of `child`'s streams that are pipes.
    pub fn add(&mut self, child: &mut Child) -> Result<()> {
        if let Some(pipe) = child.stdout.take() {
            self.start(pipe, io::stdout())?;
        }
        if let Some(pipe) = child.stderr.take() {
            self.start(pipe, io::stderr())?;
        }
        Ok(())
    }

    fn start(
        &mut self,
        pipe: impl Read + AsFd + Send + 'static,
        output: impl Write + Send + 'static,
    ) -> Result<()> {
        let job_ended = Arc::clone(&self.job_ended);
        let thread = std::thread::Builder::new().spawn(move || {
            // If the launcher's own output is closed, the relay ends and closes the pipe. The rank
            // then sees a broken pipe, as it would without a launcher.
            let _ = relay(pipe, output, &job_ended);
        });
        self.threads.push(thread.map_err(|cause| Error::system("start a thread", cause))?);
        Ok(())
    }
}

impl Drop for OutputRelays {
    fn drop(&mut self) {
        self.job_ended.store(true, Ordering::Release);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn relay(
    mut pipe: impl Read + AsFd,
    mut output: impl Write,
    job_ended: &AtomicBool,
) -> io::Result<()> {
    let poll_interval = Timespec::try_from(OUTPUT_POLL_INTERVAL).map_err(io::Error::other)?;
    let mut chunk = vec![0; READ_BYTES];
    // This holds the start of a line whose end has not been read yet.
    let mut pending = Vec::new();
    let mut reads_after_job_end = 0;
    while reads_after_job_end < MAX_READS_AFTER_JOB_END {
        // The flag is read before the poll, so an empty pipe then means that nothing more will come.
        let has_job_ended = job_ended.load(Ordering::Acquire);
        match poll(&mut [PollFd::new(&pipe, PollFlags::IN)], Some(&poll_interval)) {
            Ok(0) if has_job_ended => break,
            Ok(0) | Err(Errno::INTR) => continue,
            _ => {}
        }
        let len = pipe.read(&mut chunk)?;
        if len == 0 {
            break;
        }
        if has_job_ended {
            reads_after_job_end += 1;
        }

        let chunk_start = pending.len();
        pending.extend_from_slice(&chunk[..len]);
        let write_len = match chunk[..len].iter().rposition(|&byte| byte == b'\n') {
            Some(last_newline) => chunk_start + last_newline + 1,
            None if pending.len() > MAX_LINE_BYTES => pending.len(),
            None => continue,
        };
        write_exclusively(&mut output, &pending[..write_len])?;
        pending.drain(..write_len);
    }
    if !pending.is_empty() {
        pending.push(b'\n');
        write_exclusively(&mut output, &pending)?;
    }
    Ok(())
}

fn write_exclusively(output: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    // stdout and stderr share this lock, because they are often the same terminal or file.
    static OUTPUT_LOCK: Mutex<()> = Mutex::new(());
    let _guard = OUTPUT_LOCK.lock();
    output.write_all(bytes)?;
    output.flush()
}
