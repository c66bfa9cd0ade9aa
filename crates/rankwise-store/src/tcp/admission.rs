//! Admits only the clients that know the job's secret.
//!
//! A client starts as it does with any server, so one that has no secret, or that reaches PyTorch's
//! server, sends nothing that is foreign to PyTorch's protocol.
//!
//! 1. The client sends the [`greeting`], to which an open server replies with a 0 or a 1.
//! 2. A server with a secret replies with [`CHALLENGE`] and a challenge.
//! 3. The client sends a challenge of its own, and its proof over both.
//! 4. The server replies with [`ADMITTED`] and its proof over both, or with [`REFUSED`].
//!
//! The client proves first, so that a stranger gets no proof against which to try guesses.

use std::io::{self, ErrorKind, Read, Write};

use rankwise_util::secret::{Challenge, Proof, SECRET_VARIABLE, Secret, new_challenge};

use super::connection::nonblocking;
use super::wire::{MAGIC, NOT_READY, READY, Request, Writer};
use crate::secret::{refusal, warn_of_open_store};

const CHALLENGE: u8 = 0xC5;
const ADMITTED: u8 = 0xAD;
const REFUSED: u8 = 0x4E;

const CLIENT_SIDE: &[u8] = b"rankwise store 1 client";
const SERVER_SIDE: &[u8] = b"rankwise store 1 server";

/// The length of step 3, which is the longest message.
const ANSWER_BYTES: usize = size_of::<Challenge>() + size_of::<Proof>();

/// A proxy accepts a connection even while the server is down, so the greeting asks for a reply.
pub fn greeting() -> Vec<u8> {
    let mut out = Writer::default();
    Request::Validate { magic: MAGIC }.write(&mut out);
    Request::Check { keys: vec![b"/"] }.write(&mut out);
    out.bytes
}

/// What a client knows, and what it expects of the server.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub secret: Option<Secret>,
    /// Whether the server may be PyTorch's, which cannot prove anything.
    pub accepts_open_server: bool,
}

impl Credentials {
    /// For a server that is rankwise's.
    pub fn from_env() -> Self {
        Self { secret: Secret::from_env(), accepts_open_server: false }
    }

    /// The client's side of all steps, on a blocking socket.
    ///
    /// An error for which `is_refusal` holds would only come again.
    pub fn greet(&self, socket: &mut (impl Read + Write)) -> io::Result<()> {
        socket.write_all(&greeting())?;
        match (read_array(socket)?, &self.secret) {
            ([CHALLENGE], Some(secret)) => exchange_proofs(socket, secret),
            ([CHALLENGE], None) => Err(refusal(format!(
                "it asks for the job's secret; set {SECRET_VARIABLE} here as it is set for the \
                 store's host"
            ))),
            ([READY | NOT_READY], None) => Ok(()),
            ([READY | NOT_READY], Some(_)) if self.accepts_open_server => {
                warn_of_open_store("PyTorch's store");
                Ok(())
            }
            ([READY | NOT_READY], Some(_)) => Err(refusal(format!(
                "it has no secret, but {SECRET_VARIABLE} is set here; set it for the store's host \
                 too, which is rank 0 or the launcher, or unset it here"
            ))),
            _ => Err(io::Error::other("its reply is not a store's; is the port right?")),
        }
    }
}

fn exchange_proofs(socket: &mut (impl Read + Write), secret: &Secret) -> io::Result<()> {
    let servers: Challenge = read_array(socket)?;
    let own = new_challenge()?;
    socket.write_all(&[own, secret.prove(&[CLIENT_SIDE, &servers, &own])].concat())?;
    if read_array(socket)? != [ADMITTED] {
        return Err(refusal(format!(
            "it has another secret; give {SECRET_VARIABLE} the same value in the whole job, and \
             check that the address is not another job's"
        )));
    }
    let proof: Proof = read_array(socket)?;
    if !secret.verify(&[SERVER_SIDE, &servers, &own], &proof) {
        return Err(refusal(format!(
            "it cannot prove that it knows {SECRET_VARIABLE}; check which program has that port"
        )));
    }
    Ok(())
}

fn read_array<const N: usize>(socket: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// The server's side of a connection that has yet to prove the secret. It takes a fixed amount of memory.
pub struct UnprovenConnection<S> {
    pub socket: S,
    /// It is `None` until the greeting is complete.
    challenge: Option<Challenge>,
    message: [u8; ANSWER_BYTES],
    received: usize,
    /// How many stall checks have found it still unproven.
    pub stall_checks: u32,
}

impl<S: Read + Write> UnprovenConnection<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, challenge: None, message: [0; ANSWER_BYTES], received: 0, stall_checks: 0 }
    }

    /// Goes on until the socket would block, or returns true once the client has proved the secret.
    ///
    /// After an error the connection must be closed. The text of an `InvalidData` says what it sent.
    pub fn advance(&mut self, secret: &Secret) -> io::Result<bool> {
        let greeting = greeting();
        loop {
            let expected = if self.challenge.is_none() { greeting.len() } else { ANSWER_BYTES };
            let rest = &mut self.message[self.received..expected];
            match nonblocking(|| self.socket.read(rest))? {
                None => return Ok(false),
                Some(0) if self.challenge.is_some() => return Err(rejection("no secret")),
                Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Some(len) => self.received += len,
            }
            match self.challenge {
                None if !greeting.starts_with(&self.message[..self.received]) => {
                    return Err(rejection("no greeting, or PyTorch's, which has no secret"));
                }
                _ if self.received < expected => {}
                None => self.send_challenge()?,
                Some(challenge) => return self.check_answer(&challenge, secret).map(|()| true),
            }
        }
    }

    fn send_challenge(&mut self) -> io::Result<()> {
        let challenge = new_challenge()?;
        self.challenge = Some(challenge);
        self.received = 0;
        self.send(CHALLENGE, &challenge)
    }

    fn check_answer(&mut self, own: &Challenge, secret: &Secret) -> io::Result<()> {
        let (clients, proof) = self.message.split_at(size_of::<Challenge>());
        if !secret.verify(&[CLIENT_SIDE, own, clients], proof) {
            self.send(REFUSED, &[])?;
            return Err(rejection("a wrong secret"));
        }
        let proof = secret.prove(&[SERVER_SIDE, own, clients]);
        self.send(ADMITTED, &proof)
    }

    /// A new socket has room for these few bytes, so a write that would block counts as an error.
    fn send(&mut self, kind: u8, body: &[u8]) -> io::Result<()> {
        self.socket.write_all(&[&[kind], body].concat())
    }
}

fn rejection(reason: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}
