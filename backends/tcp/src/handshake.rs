//! How the two ends of a new connection prove that they are members. Nothing here blocks.
//!
//! 1. The listener sends a [`Greeting`] with a challenge.
//! 2. The caller sends a [`Hello`] with its own challenge, and its [`Proofs`].
//! 3. The listener answers with its own proofs, or hangs up on a stranger.
//!
//! A proof covers the listener's token, rank and address, the side, the caller and both challenges. So it is of no use on
//! any other connection.

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use rankwise_util::secret::{Challenge, Proof, Secret, new_challenge};

use crate::wire::{Caller, Greeting, Hello, Proofs};

/// Collects a message that may arrive in parts, and reads nothing past its end.
#[derive(Debug, Default)]
pub struct Inbox(Vec<u8>);

impl Inbox {
    /// Returns the message once `len` bytes have arrived.
    pub fn read(&mut self, stream: impl Read, len: usize) -> io::Result<Option<Vec<u8>>> {
        let missing = len - self.0.len();
        match stream.take(missing as u64).read_to_end(&mut self.0) {
            Ok(_) if self.0.len() == len => Ok(Some(std::mem::take(&mut self.0))),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// What a member knows, and a stranger does not.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The token in the listener's published address.
    pub token: Challenge,
    /// The job's secret, or the empty one.
    pub secret: Secret,
}

/// What both ends know about one handshake.
#[derive(Debug)]
struct Transcript {
    caller: Caller,
    listeners_challenge: Challenge,
    callers_challenge: Challenge,
}

const CALLER: &[u8] = b"rankwise tcp caller";
const LISTENER: &[u8] = b"rankwise tcp listener";

impl Credentials {
    /// Those for the listener of `rank`, when it is reached at `address`. Someone who can write to the store
    /// could otherwise put an address of their own in its place, and pass the handshake on.
    pub fn for_listener(&self, rank: usize, address: SocketAddr) -> Self {
        let place = format!("{rank} {} {}", address.ip().to_canonical(), address.port());
        let token = Secret::new(&self.token).prove(&[place.as_bytes()]);
        Self { token, secret: self.secret.clone() }
    }

    fn statement(&self, side: &[u8], transcript: &Transcript) -> Vec<u8> {
        let Transcript { caller, listeners_challenge, callers_challenge } = transcript;
        [side, &self.token, &caller.encode(), listeners_challenge, callers_challenge].concat()
    }

    fn prove(&self, side: &[u8], transcript: &Transcript) -> Proofs {
        let statement = self.statement(side, transcript);
        Proofs {
            of_token: Secret::new(&self.token).prove(&[&statement]),
            of_secret: self.secret.prove(&[&statement]),
        }
    }

    fn verify(&self, side: &[u8], transcript: &Transcript, proofs: &Proofs) -> Result<(), Failure> {
        let statement = self.statement(side, transcript);
        if !Secret::new(&self.token).verify(&[&statement], &proofs.of_token) {
            return Err(Failure::Stranger);
        }
        if !self.secret.verify(&[&statement], &proofs.of_secret) {
            return Err(Failure::WrongSecret);
        }
        Ok(())
    }
}

/// Why a handshake has failed.
#[derive(Debug)]
pub enum Failure {
    /// The other end does not speak the protocol, or has not read the published address.
    Stranger,
    /// The other end has read the published address, but has another secret.
    WrongSecret,
    Io(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// The listener's side. Its writes, like the caller's, are far smaller than a new socket's buffer.
#[derive(Debug)]
pub struct Answering {
    challenge: Challenge,
    inbox: Inbox,
}

impl Answering {
    pub fn begin(mut stream: impl Write) -> io::Result<Self> {
        let challenge = new_challenge()?;
        stream.write_all(&Greeting { challenge }.encode())?;
        Ok(Self { challenge, inbox: Inbox::default() })
    }

    /// Returns the caller once it has proved itself.
    pub fn advance(
        &mut self,
        mut stream: impl Read + Write,
        credentials: &Credentials,
    ) -> Result<Option<Caller>, Failure> {
        let Some(bytes) = self.inbox.read(&mut stream, Hello::LEN)? else { return Ok(None) };
        let hello = Hello::decode(&bytes).ok_or(Failure::Stranger)?;
        let transcript = Transcript {
            caller: hello.caller,
            listeners_challenge: self.challenge,
            callers_challenge: hello.challenge,
        };
        let verdict = credentials.verify(CALLER, &transcript, &hello.proofs);
        let mut proofs = credentials.prove(LISTENER, &transcript);
        match verdict {
            Ok(()) => {}
            // Anyone may read an open store, and could test guesses at the secret against its proof.
            Err(Failure::WrongSecret) => proofs.of_secret = Proof::default(),
            Err(failure) => return Err(failure),
        }
        stream.write_all(&proofs.encode())?;
        verdict.map(|()| Some(hello.caller))
    }
}

/// The caller's side.
#[derive(Debug)]
pub struct Calling {
    caller: Caller,
    /// It is set once the hello has been sent.
    transcript: Option<Transcript>,
    inbox: Inbox,
}

impl Calling {
    pub fn new(caller: Caller) -> Self {
        Self { caller, transcript: None, inbox: Inbox::default() }
    }

    /// Returns true once the listener has admitted this rank and proved itself.
    pub fn advance(
        &mut self,
        mut stream: impl Read + Write,
        credentials: &Credentials,
    ) -> Result<bool, Failure> {
        let Some(transcript) = &self.transcript else {
            let Some(bytes) = self.inbox.read(&mut stream, Greeting::LEN)? else {
                return Ok(false);
            };
            let transcript = Transcript {
                caller: self.caller,
                listeners_challenge: Greeting::decode(&bytes).ok_or(Failure::Stranger)?.challenge,
                callers_challenge: new_challenge()?,
            };
            let hello = Hello {
                caller: self.caller,
                challenge: transcript.callers_challenge,
                proofs: credentials.prove(CALLER, &transcript),
            };
            stream.write_all(&hello.encode())?;
            self.transcript = Some(transcript);
            return self.advance(stream, credentials);
        };
        let Some(bytes) = self.inbox.read(&mut stream, Proofs::LEN)? else { return Ok(false) };
        let proofs = Proofs::decode(&bytes).ok_or(Failure::Stranger)?;
        credentials.verify(LISTENER, transcript, &proofs).map(|()| true)
    }
}
