//! What a launch, an abort and the connector's thread all know about the other ranks.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut, Read, Write};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use mio::net::TcpStream;
use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};

use crate::directory::Contact;
use crate::socket::{self, Wakeup};
use crate::wire::CloseReason;

/// The most that is kept of what a departed peer had sent. It is well above a socket's buffers.
const MAX_BUFFERED_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub struct Peers {
    pub rank: usize,
    /// Indexed by rank. This rank's own entry is unused.
    pub all: Box<[Peer]>,
    /// It wakes a launch when anything here changes.
    pub wakeup: Wakeup,
    /// Why this rank will transfer nothing more.
    pub own_failure: OnceLock<Error>,
    /// The error for the first peer that has said that it aborted.
    peer_failure: OnceLock<Error>,
    /// Why the connector could not accept the last connection.
    pub accept_error: Mutex<Option<Error>>,
    close_reason: Mutex<CloseState>,
}

/// Nothing that blocks is done under this lock, so `abort` may take it.
#[derive(Debug, Default)]
struct CloseState {
    said: Option<CloseReason>,
    /// The control connections that have yet to be told.
    untold_controls: Vec<Arc<TcpStream>>,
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
    CloseReason(CloseReason),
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
        matches!(self, Self::CloseReason(CloseReason::Left) | Self::Gone(_))
    }

    /// For a dump, which may be of a healthy group that no longer needs `peer`.
    pub fn describe(&self, peer: usize) -> String {
        match self {
            Self::CloseReason(CloseReason::Left) => "has left the group".into(),
            _ => self.to_error(peer, None).message().to_owned(),
        }
    }

    /// The error of a transfer with `peer`.
    pub fn to_error(&self, peer: usize, address: Option<SocketAddr>) -> Error {
        let at = address.map(|address| format!(" at {address}")).unwrap_or_default();
        let lost =
            |message: &str, rank| Error::new(ErrorKind::PeerLost, message).with_ranks([rank]);
        match self {
            Self::CloseReason(CloseReason::Left) => {
                lost("a rank left the group without making the matching call", peer)
            }
            Self::CloseReason(CloseReason::Aborted { rank }) => aborted_by(*rank),
            Self::CloseReason(CloseReason::Lost { rank }) => {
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
            wakeup: Wakeup::new()?,
            own_failure: OnceLock::new(),
            peer_failure: OnceLock::new(),
            accept_error: Mutex::default(),
            close_reason: Mutex::default(),
        })
    }

    /// Fails once this rank has failed or aborted.
    pub fn check_not_failed(&self) -> Result<()> {
        self.own_failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails once any connected peer has aborted, whether or not this rank waits for that one.
    ///
    /// A rank that a peer cannot reach thus shows the group's diagnosis that it still hears from others.
    pub fn check_no_peer_aborted(&self) -> Result<()> {
        self.peer_failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Notes why nothing more can be sent to `peer`. Only the first end counts.
    pub fn set_end(&self, peer: usize, end: End) {
        let end = self.all[peer].end.get_or_init(|| end);
        if let End::CloseReason(CloseReason::Aborted { .. } | CloseReason::Lost { .. }) = end {
            self.peer_failure.get_or_init(|| end.to_error(peer, None));
        }
    }

    /// Fails this rank's launch and those that wait for it. If this rank is only the victim of another,
    /// they learn that one's name.
    pub fn abort(&self) {
        let error = self.own_failure.get_or_init(|| aborted_by(self.rank));
        self.announce_close(match (error.kind(), error.ranks()) {
            (ErrorKind::PeerLost, &[rank]) => CloseReason::Lost { rank },
            (ErrorKind::Aborted, &[rank]) if rank < self.all.len() => CloseReason::Aborted { rank },
            _ => CloseReason::Aborted { rank: self.rank },
        });
        self.wakeup.wake();
    }

    /// Tells all peers, and those that connect later. Only the first reason counts.
    pub fn announce_close(&self, close_reason: CloseReason) {
        let mut state = self.close_reason.lock();
        state.said.get_or_insert(close_reason);
        state.flush();
    }

    /// Has this rank's reason for closing go to `control` too.
    pub fn add_control(&self, control: Arc<TcpStream>) {
        let mut state = self.close_reason.lock();
        state.untold_controls.push(control);
        state.flush();
    }

    #[cfg(test)]
    pub fn untold_controls(&self) -> Vec<Arc<TcpStream>> {
        self.close_reason.lock().untold_controls.clone()
    }
}

impl CloseState {
    fn flush(&mut self) {
        let Some(close_reason) = self.said else { return };
        for control in self.untold_controls.drain(..) {
            // The socket's buffer is empty, so this fails only if the peer is gone.
            let _ = (&*control).write_all(&close_reason.encode());
        }
    }
}

/// The connection that carries the transfers between two ranks, both ways.
#[derive(Debug)]
pub struct DataConnection {
    pub stream: TcpStream,
    /// What [`buffer_remaining`](Self::buffer_remaining) has taken from the socket.
    buffered: Mutex<VecDeque<u8>>,
}

impl DataConnection {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, buffered: Mutex::default() }
    }

    pub fn read(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let mut buffered = self.buffered.lock();
        if buffered.is_empty() {
            (&self.stream).read_vectored(buffers)
        } else {
            buffered.read_vectored(buffers)
        }
    }

    /// Takes in what a departed peer has sent. Its kernel would keep the rest only for a few minutes, and
    /// its machine may be switched off before this rank comes to receive.
    pub fn buffer_remaining(&self) {
        let mut buffered = self.buffered.lock();
        let room = MAX_BUFFERED_BYTES - buffered.len();
        // This ends with an error when the socket is empty. After any other, a receive finds it closed.
        let _ = io::copy(&mut (&self.stream).take(room as u64), &mut *buffered);
    }
}
