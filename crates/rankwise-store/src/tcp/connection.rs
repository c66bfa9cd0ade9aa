//! The server's side of one connection: buffers for the client's requests and for the replies.

use std::io::{self, ErrorKind, Read, Write};

use super::service::{ClientId, Service};
use super::wire::{ParseError, READY, Request, Writer, handshake};

/// A connection may always buffer this much, so that ordinary requests get through even when other
/// clients have used up the shared budget.
const GUARANTEED_BUFFER_BYTES: usize = 4 << 10;
/// The server takes no more requests from a client that has left this many bytes of replies unread.
const MAX_UNSENT_BYTES: usize = 64 << 10;

/// Whether a connection should be stepped again.
pub enum Progress {
    /// The step did some work, and there may be more.
    More,
    /// Nothing can be done until the socket is ready again.
    Blocked,
}

pub struct Connection<S> {
    socket: S,
    input: Vec<u8>,
    /// The bytes at the start of `input` whose requests have been executed.
    input_consumed: usize,
    output: Writer,
    /// The bytes at the start of `output` that have been written to the socket.
    output_sent: usize,
    /// Whether the client has sent the handshake, which must be its first request.
    is_validated: bool,
    /// How many stall checks have found unfinished work since the last complete request.
    stall_checks: u32,
}

impl<S: Read + Write> Connection<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            input: Vec::new(),
            input_consumed: 0,
            output: Writer::default(),
            output_sent: 0,
            is_validated: false,
            stall_checks: 0,
        }
    }

    /// For a client whose greeting `admission` has read already.
    pub fn admitted(socket: S) -> Self {
        Self { is_validated: true, ..Self::new(socket) }
    }

    /// The memory that the buffers take. An idle connection has freed both.
    pub fn buffered_bytes(&self) -> usize {
        self.input.capacity() + self.output.bytes.capacity()
    }

    /// Queues the reply that ends the client's wait.
    pub fn reply_to_wait(&mut self) {
        self.output.byte(READY);
    }

    /// Counts one stall check, and returns how many have found the client stalled. A client that is
    /// idle, or is waiting for a key, is not stalled.
    pub fn check_for_stall(&mut self) -> u32 {
        if !self.is_validated || self.buffered_bytes() > 0 {
            self.stall_checks += 1;
        }
        self.stall_checks
    }

    /// Executes one request if a whole one is buffered. Otherwise it sends the pending replies and
    /// reads from the socket once. The buffers may grow by `budget` bytes.
    ///
    /// After an error the connection must be closed. `InvalidData` means that the client broke the
    /// protocol or a limit.
    pub fn step(
        &mut self,
        client: ClientId,
        service: &mut Service,
        budget: usize,
        read_buffer: &mut [u8],
    ) -> io::Result<Progress> {
        if self.output.bytes.len() > MAX_UNSENT_BYTES {
            self.flush()?;
            if !self.output.bytes.is_empty() {
                return Ok(Progress::Blocked);
            }
        }
        let pending = &self.input[self.input_consumed..];
        // A stray client, such as a port scanner, is dropped at its first wrong byte.
        if !self.is_validated && !may_be_handshake(pending) {
            return Err(rejection("no greeting"));
        }
        match Request::parse(pending) {
            Ok((request, len)) => {
                let reply_budget = budget.max(GUARANTEED_BUFFER_BYTES);
                service
                    .execute(client, request, &mut self.output, reply_budget)
                    .map_err(rejection)?;
                self.input_consumed += len;
                self.is_validated = true;
                self.stall_checks = 0;
                Ok(Progress::More)
            }
            Err(ParseError::Invalid(reason)) => Err(rejection(reason)),
            Err(ParseError::Incomplete) => {
                self.free_consumed_input();
                self.flush()?;
                self.receive(budget, read_buffer)
            }
        }
    }

    fn free_consumed_input(&mut self) {
        if self.input_consumed > 0 {
            // Unlike `drain`, a copy gives the memory back.
            self.input = self.input[self.input_consumed..].to_vec();
            self.input_consumed = 0;
        }
    }

    fn receive(&mut self, budget: usize, read_buffer: &mut [u8]) -> io::Result<Progress> {
        let len = match nonblocking(|| self.socket.read(read_buffer))? {
            None => return Ok(Progress::Blocked),
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Some(len) => len,
        };
        // The buffer grows with the bytes that have arrived, not with the length that a request claims.
        let needed = self.input.len() + len;
        let capacity = self.input.capacity();
        if needed > capacity {
            let max_capacity = (capacity + budget).max(GUARANTEED_BUFFER_BYTES);
            if needed > max_capacity {
                return Err(rejection("a request that the server has no room for now"));
            }
            let new_capacity = (2 * capacity).clamp(needed, max_capacity);
            self.input.reserve_exact(new_capacity - self.input.len());
        }
        self.input.extend_from_slice(&read_buffer[..len]);
        Ok(Progress::More)
    }

    /// Writes as much of `output` as the socket takes, and frees `output` if that was all of it.
    fn flush(&mut self) -> io::Result<()> {
        while self.output_sent < self.output.bytes.len() {
            match nonblocking(|| self.socket.write(&self.output.bytes[self.output_sent..]))? {
                Some(len) => self.output_sent += len,
                None => return Ok(()),
            }
        }
        self.output = Writer::default();
        self.output_sent = 0;
        Ok(())
    }
}

/// Whether the bytes that have arrived so far agree with the handshake.
fn may_be_handshake(received: &[u8]) -> bool {
    handshake().iter().zip(received).all(|(expected, actual)| expected == actual)
}

/// `reason` completes the sentence "the store dropped a client that sent".
fn rejection(reason: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// Makes a nonblocking system call, again if a signal interrupts it. Returns `None` if it would block.
pub fn nonblocking<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<Option<T>> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            result => return result.map(Some),
        }
    }
}
