//! The launcher's stdout or stderr, on which the ranks take turns line by line.
//!
//! A rank may leave a line *open*, as a prompt or a progress bar does. Other ranks then wait for it to end
//! that line. If the line is too old for that, they start a new one, so that their own lines are whole.

use std::fs::File;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::file::{OutputFile, ReaderGone};
use crate::timeouts::OPEN_LINE_TIMEOUT;

pub struct Destination {
    pub output: OutputFile,
    /// Whether each line gets its rank in front.
    has_tags: bool,
    /// It is locked for the whole of a write.
    open_line: Mutex<Option<OpenLine>>,
    line_ended: Condvar,
}

#[derive(Clone, Copy)]
struct OpenLine {
    rank: usize,
    began: Instant,
    last_byte: u8,
}

impl Destination {
    pub fn new(output: OutputFile, has_tags: bool) -> Self {
        Self { output, has_tags, open_line: Mutex::default(), line_ended: Condvar::new() }
    }

    pub fn file(&self) -> &File {
        &self.output.file
    }

    /// Writes `bytes` for `rank`. If they leave a line open, `began` is when the rank first showed any of it.
    pub fn write(
        &self,
        rank: usize,
        bytes: &[u8],
        began: Option<Instant>,
    ) -> Result<(), ReaderGone> {
        let Some(&last_byte) = bytes.last() else { return Ok(()) };
        let mut open_line = self.open_line.lock();
        while let Some(open) = *open_line
            && open.rank != rank
            && open.began.elapsed() < OPEN_LINE_TIMEOUT
        {
            self.line_ended.wait_until(&mut open_line, open.began + OPEN_LINE_TIMEOUT);
        }

        let mut text = Vec::new();
        let mut previous_byte = b'\n';
        match *open_line {
            Some(open) if open.rank == rank => previous_byte = open.last_byte,
            Some(_) => text.push(b'\n'),
            None => {}
        }
        if self.has_tags {
            append_tagged(&mut text, rank, previous_byte, bytes);
        } else {
            text.extend_from_slice(bytes);
        }
        let began = began.unwrap_or_else(Instant::now);
        *open_line = (last_byte != b'\n').then_some(OpenLine { rank, began, last_byte });
        self.line_ended.notify_all();
        self.output.write(&text)
    }

    /// Ends the line that `rank` has left open, if it has.
    pub fn end_line_of(&self, rank: usize) -> Result<(), ReaderGone> {
        let mut open_line = self.open_line.lock();
        if open_line.take_if(|open| open.rank == rank).is_none() {
            return Ok(());
        }
        self.line_ended.notify_all();
        self.output.write(b"\n")
    }
}

/// Text after a carriage return gets a tag too, since it overwrites the one at the start of the line.
fn append_tagged(text: &mut Vec<u8>, rank: usize, mut previous_byte: u8, bytes: &[u8]) {
    let tag = format!("[rank {rank}] ");
    for &byte in bytes {
        let starts_line = previous_byte == b'\n' || (previous_byte == b'\r' && byte != b'\n');
        if starts_line && byte != b'\r' {
            text.extend_from_slice(tag.as_bytes());
        }
        text.push(byte);
        previous_byte = byte;
    }
}
