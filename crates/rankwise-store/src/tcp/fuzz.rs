//! Feeds arbitrary bytes to the server, and to the client's side of the admission, without sockets.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

use rankwise_util::secret::Secret;

use super::admission::{Credentials, greeting};
use super::limits::Limits;
use super::scheduler::Scheduler;
use super::wire::{Request, Writer, handshake};

const CLIENTS: usize = 4;
/// These limits are small, so that short inputs reach them.
const LIMITS: Limits =
    Limits { max_stored_bytes: 2000, max_buffered_bytes: 1000, ..Limits::DEFAULT };
/// Each connection may exceed the shared budget by its guaranteed buffer and its unsent replies.
const MAX_BUFFERED_BYTES: usize = 256 << 10;

/// Stands in for a nonblocking socket. What the server writes to it is discarded.
struct FakeSocket<'a> {
    incoming: &'a RefCell<VecDeque<u8>>,
    /// If this is false, every write would block.
    reads_replies: bool,
}

impl Read for FakeSocket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.incoming.borrow_mut().read(buffer)? {
            0 => Err(ErrorKind::WouldBlock.into()),
            len => Ok(len),
        }
    }
}

impl Write for FakeSocket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.reads_replies { Ok(bytes.len()) } else { Err(ErrorKind::WouldBlock.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Delivers `input` to a server, and panics if the server panics or exceeds a limit.
///
/// `input` is a sequence of packets. Each starts with a header byte, whose low two bits select the
/// client and whose other bits are the packet's length.
pub fn fuzz_server(input: &[u8]) {
    // Whatever parses as a request must be written back as the same bytes.
    if let Ok((request, len)) = Request::parse(input) {
        let mut written = Writer::default();
        request.write(&mut written);
        assert_eq!(written.bytes, input[..len]);
    }

    let secret = Secret::new(b"unknown to the fuzzer");
    serve_packets(input, None);
    serve_packets(input, Some(secret.clone()));

    // No reply can convince a client, since the proof depends on the client's random challenge.
    let incoming = RefCell::new(VecDeque::from(input.to_vec()));
    let credentials = Credentials { secret: Some(secret), accepts_open_server: false };
    assert!(
        credentials.greet(&mut FakeSocket { incoming: &incoming, reads_replies: true }).is_err()
    );
}

fn serve_packets(mut input: &[u8], secret: Option<Secret>) {
    let has_secret = secret.is_some();
    let first_bytes = if has_secret { greeting() } else { handshake().to_vec() };
    let queues: [RefCell<VecDeque<u8>>; CLIENTS] = Default::default();
    let mut scheduler = Scheduler::new(LIMITS, secret);
    for (client, incoming) in queues.iter().enumerate() {
        // The first client's handshake is left to the fuzzer, and the last client never reads.
        if client > 0 {
            incoming.borrow_mut().extend(&first_bytes);
        }
        scheduler.add(client, FakeSocket { incoming, reads_replies: client + 1 < CLIENTS });
    }

    while let Some((&header, rest)) = input.split_first() {
        let client = usize::from(header) % CLIENTS;
        let len = usize::from(header >> 2).min(rest.len());
        queues[client].borrow_mut().extend(&rest[..len]);
        input = &rest[len..];
        scheduler.mark_ready(client);
        while scheduler.has_ready_clients() {
            scheduler.run_round();
        }
        scheduler.assert_within(MAX_BUFFERED_BYTES);
        assert!(!has_secret || scheduler.admitted_count() == 0, "a stranger was admitted");
    }
}
