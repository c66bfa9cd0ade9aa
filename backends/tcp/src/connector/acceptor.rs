//! The listener, and the connections that have yet to prove themselves.

use std::collections::VecDeque;
use std::io;
use std::time::Instant;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry};
use rankwise_util::socket::is_shortage;

use super::source::Source;
use crate::handshake::{Answering, Credentials};
use crate::socket;
use crate::timeouts::{HELLO_TIMEOUT, RETRY_PAUSE, Timeouts};
use crate::wire::Caller;

/// How many unproven connections are kept, beyond one for each member. That many are accepted in one
/// turn too, so that a flood neither keeps the thread from its other work nor pushes a member out at once.
const MAX_EXTRA_UNPROVEN: usize = 64;

struct UnprovenConnection {
    stream: TcpStream,
    handshake: Answering,
    credentials: Credentials,
    arrived: Instant,
}

/// A connection whose caller has proved itself.
pub struct Admitted {
    pub stream: TcpStream,
    pub caller: Caller,
}

pub struct Acceptor {
    rank: usize,
    listener: TcpListener,
    credentials: Credentials,
    timeouts: Timeouts,
    /// The oldest comes first. When there are too many it is dropped, and if it was a member it dials again.
    unproven: VecDeque<UnprovenConnection>,
    capacity: usize,
    /// When to accept again, if connections may have been left in the listener's queue.
    next_accept: Option<Instant>,
}

impl Acceptor {
    pub fn new(
        registry: &Registry,
        mut listener: TcpListener,
        credentials: Credentials,
        timeouts: Timeouts,
        rank: usize,
        size: usize,
    ) -> io::Result<Self> {
        registry.register(&mut listener, Source::Acceptor.token(), Interest::READABLE)?;
        let capacity = size + MAX_EXTRA_UNPROVEN;
        let unproven = VecDeque::new();
        Ok(Self { rank, listener, credentials, timeouts, unproven, capacity, next_accept: None })
    }

    /// When there is something to do even without an event.
    pub fn next_turn(&self) -> Option<Instant> {
        let expiry = self.unproven.front().map(|connection| connection.arrived + HELLO_TIMEOUT);
        expiry.into_iter().chain(self.next_accept).min()
    }

    /// Greets new connections. It fails only if this process can open no more.
    pub fn accept(&mut self, registry: &Registry) -> io::Result<()> {
        self.next_accept = Some(Instant::now());
        for _ in 0..MAX_EXTRA_UNPROVEN {
            match self.listener.accept() {
                // A connection that cannot be greeted has been closed by its caller.
                Ok((stream, _)) => drop(self.greet(registry, stream)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.next_accept = None;
                    break;
                }
                Err(error) if is_shortage(&error) => {
                    self.next_accept = Some(Instant::now() + RETRY_PAUSE);
                    // Strangers must not hold the last descriptors. But the kernel reports a shortage even
                    // with an empty queue, so a connection that has only just come is kept.
                    let oldest = self.unproven.front().ok_or(error)?;
                    if oldest.arrived.elapsed() >= RETRY_PAUSE {
                        self.unproven.pop_front();
                    }
                    break;
                }
                // Linux reports here the errors of connections that failed while they were queued.
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn greet(&mut self, registry: &Registry, mut stream: TcpStream) -> io::Result<()> {
        socket::configure(&stream, self.timeouts)?;
        let credentials = self.credentials.for_listener(self.rank, stream.local_addr()?);
        let handshake = Answering::begin(&stream)?;
        registry.register(&mut stream, Source::Acceptor.token(), Interest::READABLE)?;
        if self.unproven.len() == self.capacity {
            self.unproven.pop_front();
        }
        self.unproven.push_back(UnprovenConnection {
            stream,
            handshake,
            credentials,
            arrived: Instant::now(),
        });
        Ok(())
    }

    /// Returns the connections that have proved themselves, and drops those that have failed or are late.
    pub fn admit(&mut self) -> Vec<Admitted> {
        let now = Instant::now();
        let mut admitted = Vec::new();
        for mut connection in std::mem::take(&mut self.unproven) {
            match connection.handshake.advance(&connection.stream, &connection.credentials) {
                Ok(Some(caller)) => admitted.push(Admitted { stream: connection.stream, caller }),
                Ok(None) if now < connection.arrived + HELLO_TIMEOUT => {
                    self.unproven.push_back(connection)
                }
                // A wrong secret is the caller's error. If it were this rank's, anyone who can read the
                // store could fail the group.
                Ok(None) | Err(_) => {}
            }
        }
        admitted
    }
}
