//! The connector's thread. An event only says which peer to look at, and that peer's state says what to do.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use mio::net::TcpStream;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use rankwise_util::secret::Secret;

use super::acceptor::{Acceptor, Admitted};
use super::dial::Dial;
use super::source::Source;
use crate::handshake::Inbox;
use crate::peers::{DataConnection, End, Peers};
use crate::socket;
use crate::timeouts::Timeouts;
use crate::wire::{Caller, CloseReason, Purpose};

/// Each of two ranks dials at most one control connection.
const MAX_CONTROLS: usize = 2;

/// What another thread asks of this one.
pub enum Request {
    /// Connect to this peer, whose contact is known.
    Connect(usize),
    Stop,
}

struct Control {
    stream: Arc<TcpStream>,
    inbox: Inbox,
}

/// What only this thread knows about a peer.
#[derive(Default)]
struct Progress {
    controls: Vec<Control>,
    dial: Option<Dial>,
    /// The peer's end, until the launches may know of it.
    end: Option<End>,
}

pub struct EventLoop<'a> {
    poll: Poll,
    acceptor: Acceptor,
    peers: &'a Peers,
    progress: BTreeMap<usize, Progress>,
    secret: Secret,
    timeouts: Timeouts,
}

impl<'a> EventLoop<'a> {
    pub fn new(
        poll: Poll,
        acceptor: Acceptor,
        peers: &'a Peers,
        secret: Secret,
        timeouts: Timeouts,
    ) -> Self {
        Self { poll, acceptor, peers, progress: BTreeMap::new(), secret, timeouts }
    }

    /// Runs until it is asked to stop.
    pub fn run(mut self, requests: &Receiver<Request>) -> io::Result<()> {
        let mut events = Events::with_capacity(256);
        loop {
            let dials = self.progress.values().filter_map(|peer| peer.dial.as_ref()?.next_turn);
            let next_turn = dials.chain(self.acceptor.next_turn()).min();
            let timeout = next_turn.map(|turn| turn.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }

            let mut due = BTreeSet::new();
            for request in requests.try_iter() {
                let Request::Connect(peer) = request else { return Ok(()) };
                due.insert(peer);
            }
            let now = Instant::now();
            let is_due = |turn: Option<Instant>| turn.is_some_and(|turn| turn <= now);
            let mut is_door_due = is_due(self.acceptor.next_turn());
            for event in &events {
                match Source::of(event.token()) {
                    Source::Waker => {}
                    Source::Acceptor => is_door_due = true,
                    Source::Peer(peer) => drop(due.insert(peer)),
                }
            }
            for (&peer, progress) in &self.progress {
                if is_due(progress.dial.as_ref().and_then(|dial| dial.next_turn)) {
                    due.insert(peer);
                }
            }

            if is_door_due {
                self.accept_connections(&mut due)?;
            }
            for peer in due {
                self.advance(peer)?;
            }
        }
    }

    /// Adds the peers that have connected to `due`.
    fn accept_connections(&mut self, due: &mut BTreeSet<usize>) -> io::Result<()> {
        let shortage = self.acceptor.accept(self.poll.registry()).err();
        *self.peers.accept_error.lock() =
            shortage.map(|cause| socket::shortage_error("accept a connection", &cause));
        for Admitted { stream, caller } in self.acceptor.admit() {
            if caller.rank < self.peers.all.len() && caller.rank != self.peers.rank {
                self.install(caller.rank, caller.purpose, stream)?;
                due.insert(caller.rank);
            }
        }
        Ok(())
    }

    /// Puts a connection to use once its handshake is complete.
    fn install(&mut self, peer: usize, purpose: Purpose, mut stream: TcpStream) -> io::Result<()> {
        let registry = self.poll.registry();
        let controls = &mut self.progress.entry(peer).or_default().controls;
        match purpose {
            Purpose::Control if controls.len() < MAX_CONTROLS => {
                registry.reregister(&mut stream, Source::Peer(peer).token(), Interest::READABLE)?;
                let stream = Arc::new(stream);
                self.peers.add_control(Arc::clone(&stream));
                controls.push(Control { stream, inbox: Inbox::default() });
            }
            Purpose::Control => {}
            Purpose::Data => {
                // Otherwise every transfer would wake this thread.
                registry.deregister(&mut stream)?;
                socket::allow_full_window(&stream)?;
                self.peers.all[peer].data.get_or_init(|| DataConnection::new(stream));
                self.peers.wakeup.wake();
            }
        }
        Ok(())
    }

    /// Does all that can be done for `peer` now.
    fn advance(&mut self, peer: usize) -> io::Result<()> {
        let shared = &self.peers.all[peer];
        if shared.end.get().is_none() {
            self.advance_dials(peer)?;
            let progress = self.progress.entry(peer).or_default();
            let Some(end) = progress.take_end(self.peers.all.len()) else { return Ok(()) };
            if let Some(data) = shared.data.get() {
                let source = &mut SourceFd(&data.stream.as_raw_fd());
                let token = Source::Peer(peer).token();
                self.poll.registry().register(source, token, Interest::READABLE)?;
            }
            self.peers.set_end(peer, end);
        }
        if let Some(data) = shared.data.get()
            && shared.end.get().is_some_and(End::may_still_deliver)
        {
            data.buffer_remaining();
        }
        self.peers.wakeup.wake();
        Ok(())
    }

    /// Dials what `peer` still lacks, if a launch needs it.
    fn advance_dials(&mut self, peer: usize) -> io::Result<()> {
        let Peers { rank, ref all, .. } = *self.peers;
        let Some(&contact) = all[peer].contact.get() else { return Ok(()) };
        loop {
            let progress = self.progress.entry(peer).or_default();
            if progress.dial.is_none() && progress.end.is_none() {
                let purpose = if progress.controls.is_empty() {
                    Purpose::Control
                } else if rank > peer && all[peer].data.get().is_none() {
                    Purpose::Data
                } else {
                    return Ok(());
                };
                let (caller, secret) = (Caller { rank, purpose }, self.secret.clone());
                progress.dial = Some(Dial::new(caller, peer, contact, secret, self.timeouts));
            }
            let Some(mut dial) = progress.dial.take() else { return Ok(()) };
            match dial.advance(self.poll.registry()) {
                Ok(Some(stream)) => self.install(peer, dial.caller.purpose, stream)?,
                Ok(None) => {
                    progress.dial = Some(dial);
                    return Ok(());
                }
                Err(end) => progress.note(end),
            }
        }
    }
}

impl Progress {
    /// Keeps the first end, unless a later one is the peer's own explanation.
    fn note(&mut self, end: End) {
        if self.end.is_none() || matches!(end, End::CloseReason(_)) {
            self.end = Some(end);
        }
    }

    /// Reads the control connections, and returns the peer's end once the launches may know of it.
    fn take_end(&mut self, size: usize) -> Option<End> {
        let ends: Vec<_> = self.controls.iter_mut().filter_map(|one| one.read(size)).collect();
        ends.into_iter().for_each(|end| self.note(end));
        // The peer may have admitted the data connection, sent its data and left, all before this rank has
        // read that it was admitted.
        let is_dialing_data =
            self.dial.as_ref().is_some_and(|dial| dial.caller.purpose == Purpose::Data);
        let end = self.end.take_if(|end| !(is_dialing_data && end.may_still_deliver()))?;
        self.dial = None;
        Some(end)
    }
}

impl Control {
    fn read(&mut self, size: usize) -> Option<End> {
        Some(match self.inbox.read(&*self.stream, CloseReason::LEN) {
            Ok(bytes) => match CloseReason::decode(&bytes?, size) {
                Some(close_reason) => End::CloseReason(close_reason),
                None => End::Gone("its last message cannot be read".into()),
            },
            Err(error) => End::of_connection(&error),
        })
    }
}
