//! What a launch, an abort and the connector's thread all know about the other ranks.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut, Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use mio::net::TcpStream;
use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};

use crate::directory::Contact;
use crate::socket::{self, Bell};
use crate::wire::Farewell;

/// The most that is kept of what a departed peer had sent. It is well above a socket's buffers.
const MAX_RESCUED_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub struct Peers {
    pub rank: usize,
    /// Indexed by rank. This rank's own entry is unused.
    pub all: Box<[Peer]>,
    /// It rings when anything here changes.
    pub bell: Bell,
    /// Why this rank will transfer nothing more.
    pub own_failure: OnceLock<Error>,
    /// Why the connector could not accept the last connection.
    pub accept_error: Mutex<Option<Error>>,
    farewell: Mutex<FarewellState>,
}

/// Nothing that blocks is done under this lock, so `abort` may take it.
#[derive(Debug, Default)]
struct FarewellState {
    said: Option<Farewell>,
    /// The control connections that have yet to be told.
    audience: Vec<Arc<TcpStream>>,
}

/// Each field is set once, in this order, though a peer that ends may skip any.
#[derive(Debug, Default)]
pub struct Peer {
    /// A launch sets it when it first needs the peer.
    pub contact: OnceLock<Contact>,
    pub data: OnceLock<DataConnection>,
    pub end: OnceLock<End>,
}

/// Why nothing more can be sent to a peer.
#[derive(Clone, Debug)]
pub enum End {
    /// The peer has said why.
    Farewell(Farewell),
    /// Its socket has closed without a word, or there is none. The text says which.
    Gone(String),
    /// Its machine does not answer. The text is the operating system's.
    Cut(String),
    /// This rank cannot connect, through no fault of the network.
    Failed(Error),
}

impl End {
    /// The end of a peer whose connection has failed with `error`.
    pub fn of_connection(error: &io::Error) -> Self {
        if socket::is_cut(error) {
            Self::Cut(error.to_string())
        } else {
            Self::Gone("its connection closed without notice".into())
        }
    }

    /// Whether data that the peer sent earlier may still be on its way.
    pub fn may_still_deliver(&self) -> bool {
        matches!(self, Self::Farewell(Farewell::Left) | Self::Gone(_))
    }

    /// The error of a transfer with `peer`.
    pub fn to_error(&self, peer: usize, address: Option<SocketAddr>) -> Error {
        let at = address.map(|address| format!(" at {address}")).unwrap_or_default();
        let lost =
            |message: &str, rank| Error::new(ErrorKind::PeerLost, message).with_ranks([rank]);
        match self {
            Self::Farewell(Farewell::Left) => {
                lost("a rank left the group without making the matching call", peer)
            }
            Self::Farewell(Farewell::Aborted { rank }) => aborted_by(*rank),
            Self::Farewell(Farewell::Lost { rank }) => {
                lost("another rank found that a peer is gone", *rank)
            }
            Self::Gone(cause) => lost(&format!("the peer{at} is gone: {cause}"), peer),
            Self::Cut(cause) => {
                let message = format!("cannot reach the peer{at}: {cause}");
                Error::new(ErrorKind::Unreachable, message).with_ranks([peer])
            }
            Self::Failed(error) => error.clone(),
        }
    }
}

fn aborted_by(rank: usize) -> Error {
    Error::new(ErrorKind::Aborted, "the group was aborted").with_ranks([rank])
}

impl Peers {
    pub fn new(rank: usize, size: usize) -> io::Result<Self> {
        Ok(Self {
            rank,
            all: (0..size).map(|_| Peer::default()).collect(),
            bell: Bell::new()?,
            own_failure: OnceLock::new(),
            accept_error: Mutex::default(),
            farewell: Mutex::default(),
        })
    }

    /// Fails once this rank has failed or aborted.
    pub fn check_not_failed(&self) -> Result<()> {
        self.own_failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails this rank's launch and those that wait for it. If this rank is only the victim of another,
    /// they learn that one's name.
    pub fn abort(&self) {
        let error = self.own_failure.get_or_init(|| aborted_by(self.rank));
        self.say(match (error.kind(), error.ranks()) {
            (ErrorKind::PeerLost, &[rank]) => Farewell::Lost { rank },
            (ErrorKind::Aborted, &[rank]) if rank < self.all.len() => Farewell::Aborted { rank },
            _ => Farewell::Aborted { rank: self.rank },
        });
        self.bell.ring();
    }

    /// Tells all peers, and those that connect later. Only the first farewell counts.
    pub fn say(&self, farewell: Farewell) {
        let mut state = self.farewell.lock();
        state.said.get_or_insert(farewell);
        state.flush();
    }

    /// Has this rank's farewell go to `control` too.
    pub fn add_to_audience(&self, control: Arc<TcpStream>) {
        let mut state = self.farewell.lock();
        state.audience.push(control);
        state.flush();
    }

    #[cfg(test)]
    pub fn audience(&self) -> Vec<Arc<TcpStream>> {
        self.farewell.lock().audience.clone()
    }
}

impl FarewellState {
    fn flush(&mut self) {
        let Some(farewell) = self.said else { return };
        for control in self.audience.drain(..) {
            // The socket's buffer is empty, so this fails only if the peer is gone.
            let _ = (&*control).write_all(&farewell.encode());
        }
    }
}

/// The connection that carries the transfers between two ranks, both ways.
#[derive(Debug)]
pub struct DataConnection {
    pub stream: TcpStream,
    /// What [`rescue`](Self::rescue) has taken from the socket.
    rescued: Mutex<VecDeque<u8>>,
}

impl DataConnection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, rescued: Mutex::default() }
    }

    pub fn read(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut rescued = self.rescued.lock();
        if rescued.is_empty() {
            (&self.stream).read_vectored(buffers)
        } else {
            rescued.read_vectored(buffers)
        }
    }

    /// Takes in what a departed peer has sent. Its kernel would keep the rest only for a few minutes, and
    /// its machine may be switched off before this rank comes to receive.
    pub fn rescue(&self) {
        let mut rescued = self.rescued.lock();
        let room = MAX_RESCUED_BYTES - rescued.len();
        // This ends with an error when the socket is empty. After any other, a receive finds it closed.
        let _ = io::copy(&mut (&self.stream).take(room as u64), &mut *rescued);
    }
}
