//! One connection that this rank is making, through all its attempts.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use mio::net::TcpStream;
use mio::{Interest, Registry};
use rankwise_backend::{Error, ErrorKind};
use rankwise_util::Stopwatch;
use rankwise_util::secret::{SECRET_VARIABLE, Secret};
use rankwise_util::socket::is_shortage;

use super::source::Source;
use crate::directory::Contact;
use crate::handshake::{Calling, Credentials, Failure};
use crate::peers::End;
use crate::socket;
use crate::timeouts::{RETRY_PAUSE, Timeouts};
use crate::wire::Caller;

struct Attempt {
    stream: TcpStream,
    is_connected: bool,
    handshake: Calling,
}

pub struct Dial {
    pub caller: Caller,
    peer: usize,
    address: SocketAddr,
    credentials: Credentials,
    timeouts: Timeouts,
    /// It is `None` in the pause between two attempts.
    attempt: Option<Attempt>,
    /// When to look again. It is `None` while the peer's kernel has answered and its process has not,
    /// which may last for any time.
    pub next_turn: Option<Instant>,
    /// How long the peer's kernel has not answered.
    silence: Stopwatch,
    /// The time spent on attempts that the peer hung up on.
    hung_up: Stopwatch,
    last_error: Option<io::Error>,
}

impl Dial {
    pub fn new(
        caller: Caller,
        peer: usize,
        contact: Contact,
        secret: Secret,
        timeouts: Timeouts,
    ) -> Self {
        Self {
            caller,
            peer,
            address: contact.address,
            credentials: Credentials { token: contact.token, secret }
                .for_listener(peer, contact.address),
            timeouts,
            attempt: None,
            next_turn: None,
            silence: Stopwatch::for_timeout(timeouts.silence),
            hung_up: Stopwatch::new(RETRY_PAUSE),
            last_error: None,
        }
    }

    /// Returns the connection once the peer has admitted it.
    pub fn advance(&mut self, registry: &Registry) -> Result<Option<TcpStream>, End> {
        let now = Instant::now();
        if self.attempt.is_none() && self.next_turn.is_some_and(|turn| now < turn) {
            return Ok(None);
        }
        match self.advance_attempt(registry) {
            Ok(true) => return Ok(self.attempt.take().map(|attempt| attempt.stream)),
            Ok(false) => {}
            Err(failure) => self.end_attempt(failure)?,
        }
        if self.attempt.as_ref().is_some_and(|attempt| attempt.is_connected) {
            self.next_turn = None;
            return Ok(None);
        }
        if self.silence.read() >= self.timeouts.silence {
            let cause = self.last_error.take().unwrap_or(io::ErrorKind::TimedOut.into());
            return Err(End::Cut(cause.to_string()));
        }
        self.next_turn = Some(now + RETRY_PAUSE);
        Ok(None)
    }

    fn advance_attempt(&mut self, registry: &Registry) -> Result<bool, Failure> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            None => {
                let mut stream = TcpStream::connect(self.address)?;
                socket::configure(&stream, self.timeouts)?;
                let interest = Interest::READABLE | Interest::WRITABLE;
                registry.register(&mut stream, Source::Peer(self.peer).token(), interest)?;
                let handshake = Calling::new(self.caller);
                self.attempt.insert(Attempt { stream, is_connected: false, handshake })
            }
        };
        if !attempt.is_connected {
            if !socket::is_connected(&attempt.stream)? {
                return Ok(false);
            }
            // A dial to a free port of this machine is now and then given that very port.
            if attempt.stream.local_addr()? == self.address {
                return Err(io::Error::from(io::ErrorKind::ConnectionRefused).into());
            }
            attempt.is_connected = true;
            self.silence.reset();
        }
        attempt.handshake.advance(&attempt.stream, &self.credentials)
    }

    /// Fails unless another attempt may succeed.
    fn end_attempt(&mut self, failure: Failure) -> Result<(), End> {
        let was_connected = self.attempt.take().is_some_and(|attempt| attempt.is_connected);
        let error = match failure {
            Failure::Io(error) => error,
            Failure::Stranger => return Err(End::Gone("another program has its port".into())),
            Failure::WrongSecret => return Err(End::Failed(self.wrong_secret())),
        };
        if is_shortage(&error) {
            return Err(End::Failed(socket::shortage_error("connect to a peer", &error)));
        }
        if error.kind() == io::ErrorKind::ConnectionRefused {
            return Err(End::Gone(error.to_string()));
        }
        if was_connected && socket::is_cut(&error) {
            return Err(End::Cut(error.to_string()));
        }
        // A listener hangs up on a member that is slow, or that comes amid a flood of strangers.
        if was_connected && self.hung_up.read() >= self.timeouts.silence {
            return Err(End::Gone("its port hangs up on this rank".into()));
        }
        self.last_error = Some(error);
        Ok(())
    }

    fn wrong_secret(&self) -> Error {
        let message = format!(
            "this rank and the peer at {} differ in {SECRET_VARIABLE}; give all ranks the same value",
            self.address
        );
        // Nothing says which of the two has the wrong one.
        Error::new(ErrorKind::InvalidConfig, message).with_ranks([self.caller.rank, self.peer])
    }
}
