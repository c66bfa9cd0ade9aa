//! Copies one rank's output from its channel to a destination, and to its log file.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::destination::Destination;
use super::file::{OutputFile, ReaderGone};
use crate::timeouts::{OUTPUT_POLL_INTERVAL, PARTIAL_LINE_DELAY};

const READ_BYTES: usize = 64 << 10;
/// A read of this size is taken for a full buffer of stdio, which ends anywhere in a line.
const BLOCK_BYTES: usize = 4096;
/// The start of a longer line is passed on at once, to bound memory.
const MAX_HELD_BYTES: usize = 16 << 20;
/// A daemon that a rank started may hold the channel open and write for ever, so reading stops soon after
/// the job ends. This is more than the largest pipe holds.
const MAX_BYTES_AFTER_JOB_END: usize = 2 << 20;

pub struct Relay {
    pub rank: usize,
    pub reader: Arc<File>,
    pub destination: Arc<Destination>,
    /// Whether a line that a full buffer has cut off waits for its end. Other ranks' lines could
    /// otherwise break it, since the next buffer may take minutes to fill.
    pub holds_cut_lines: bool,
    pub log: Option<Arc<OutputFile>>,
    pub has_job_ended: Arc<AtomicBool>,
}

/// The line that the rank has begun and not ended.
#[derive(Default)]
struct PartialLine {
    /// The part that has not been passed on.
    held: Vec<u8>,
    /// It is `None` while nothing is held, or only the end of a full buffer.
    held_since: Option<Instant>,
    /// When its first part was passed on. Later parts are not held.
    shown_since: Option<Instant>,
}

impl Relay {
    pub fn run(self) {
        // If nobody reads the launcher's output, the channel is closed here. The rank then sees a broken
        // pipe, as it would without a launcher.
        let _ = self.copy();
        self.destination.output.flush();
        if let Some(log) = &self.log {
            log.flush();
        }
    }

    fn copy(&self) -> Result<(), ReaderGone> {
        let mut chunk = vec![0; READ_BYTES];
        let mut line = PartialLine::default();
        let mut bytes_after_job_end = 0;
        let mut last_block: Option<Instant> = None;
        while bytes_after_job_end < MAX_BYTES_AFTER_JOB_END {
            // The flag is read before the poll, so an empty channel then means that nothing more will come.
            let has_job_ended = self.has_job_ended.load(Ordering::Acquire);
            let timeout = match line.held_since {
                Some(since) => PARTIAL_LINE_DELAY.saturating_sub(since.elapsed()),
                None => OUTPUT_POLL_INTERVAL,
            };
            if self.is_readable_within(timeout) {
                let len = match (&*self.reader).read(&mut chunk) {
                    Err(cause) if cause.kind() == ErrorKind::Interrupted => continue,
                    // A pseudo-terminal gives an error in place of the end of the file.
                    Ok(0) | Err(_) => break,
                    Ok(len) => len,
                };
                if has_job_ended {
                    bytes_after_job_end += len;
                }
                let is_block = self.holds_cut_lines && len >= BLOCK_BYTES;
                // A large write may come in several reads, of which the last is small. The time in `take`
                // is left out, since it may wait for a slow reader.
                let follows_block =
                    last_block.is_some_and(|time| time.elapsed() < PARTIAL_LINE_DELAY);
                self.take(&chunk[..len], &mut line)?;
                if is_block {
                    last_block = Some(Instant::now());
                }
                if is_block || follows_block {
                    line.held_since = None;
                }
            } else if has_job_ended {
                break;
            }
            let is_due = line.held_since.is_some_and(|since| since.elapsed() >= PARTIAL_LINE_DELAY);
            if is_due || line.shown_since.is_some() || line.held.len() > MAX_HELD_BYTES {
                self.show(&mut line)?;
            }
        }
        self.show(&mut line)?;
        if line.shown_since.is_some()
            && let Some(log) = &self.log
        {
            let _ = log.write(b"\n");
        }
        self.destination.end_line_of(self.rank)
    }

    fn is_readable_within(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).ok();
        let mut channel = [PollFd::new(&self.reader, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut channel, timeout.as_ref())) != Ok(0)
    }

    /// Passes on the lines that end in `chunk`, and holds the rest.
    fn take(&self, mut chunk: &[u8], line: &mut PartialLine) -> Result<(), ReaderGone> {
        if let Some(last_newline) = chunk.iter().rposition(|&byte| byte == b'\n') {
            line.held.extend_from_slice(&chunk[..=last_newline]);
            self.pass_on(&std::mem::take(line).held, None)?;
            chunk = &chunk[last_newline + 1..];
        }
        if !chunk.is_empty() {
            line.held.extend_from_slice(chunk);
            line.held_since.get_or_insert_with(Instant::now);
        }
        Ok(())
    }

    /// Passes on what is held of a partial line.
    fn show(&self, line: &mut PartialLine) -> Result<(), ReaderGone> {
        line.held_since = None;
        if !line.held.is_empty() {
            self.pass_on(&std::mem::take(&mut line.held), line.shown_since)?;
            line.shown_since.get_or_insert_with(Instant::now);
        }
        Ok(())
    }

    fn pass_on(&self, bytes: &[u8], line_began: Option<Instant>) -> Result<(), ReaderGone> {
        if let Some(log) = &self.log {
            // The destination still gets the output if the log does not.
            let _ = log.write(bytes);
        }
        self.destination.write(self.rank, bytes, line_began)
    }
}
