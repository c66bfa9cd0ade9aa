//! Moves a batch of transfers over the data connections, on the thread that launched it.
//!
//! The transfers advance together, so their order in the batch cannot cause a deadlock. Those with the same
//! peer and direction run one after another. A send is complete once the kernel has its bytes.

use std::io::{self, IoSlice, IoSliceMut};
use std::time::Instant;

use rankwise_backend::{Deadline, Direction, Error, ErrorKind, Result, Transfer};
use rankwise_util::Stopwatch;
use rankwise_util::socket::is_shortage;
use rustix::event::{PollFd, PollFlags};
use smallvec::SmallVec;

use crate::peers::{DataConnection, End, Peer, Peers};
use crate::socket;
use crate::timeouts::{CLOSE_REASON_TIMEOUT, MAX_SLEEP, SPIN_TIMEOUT};
use crate::wire::Header;

/// A longer write keeps this rank from receiving meanwhile, and its data leaves the cache before it is read.
const MAX_WRITE_BYTES: usize = 512 << 10;

/// The caller's memory for one transfer.
enum Payload<'a> {
    Send(&'a [u8]),
    Recv(&'a mut [u8]),
}

/// One send or receive that is not complete.
struct Active<'a> {
    transfer: &'a Transfer,
    peer: &'a Peer,
    payload: Payload<'a>,
    /// The header that is sent, or room for the one that is received.
    header: Header,
    /// How many bytes of the header and the payload have moved.
    moved: usize,
    /// It is set once the data connection has failed.
    broken: Option<Box<Broken>>,
}

struct Broken {
    /// What to report if the control connection does not explain it.
    end: End,
    since: Stopwatch,
}

pub struct Batch<'a> {
    peers: &'a Peers,
    /// The sends come first, so that the peers can get to work. Each peer's transfers are adjacent.
    active: SmallVec<[Active<'a>; 4]>,
}

impl<'a> Batch<'a> {
    /// # Safety
    /// The buffers are valid host memory that nothing else touches during `'a`. That of a receive overlaps
    /// no other.
    pub unsafe fn new(peers: &'a Peers, transfers: &'a [Transfer]) -> Self {
        let mut active = SmallVec::<[Active<'a>; 4]>::with_capacity(transfers.len());
        for transfer in transfers {
            // SAFETY: the caller promises valid memory, which is not shared if it is written.
            let payload = unsafe {
                match transfer.direction {
                    Direction::Send => Payload::Send(transfer.buffer.as_bytes()),
                    Direction::Recv => Payload::Recv(transfer.buffer.as_bytes_mut()),
                }
            };
            let (peer, header) = (&peers.all[transfer.peer], header_of(transfer));
            active.push(Active { transfer, peer, payload, header, moved: 0, broken: None });
        }
        // Each rank begins with its successor, so that they do not all send to the same rank at once. The
        // sort is stable, which keeps the order of a peer's transfers.
        active.sort_by_key(|Active { transfer, .. }| {
            (transfer.direction == Direction::Recv, transfer.peer < peers.rank, transfer.peer)
        });
        Self { peers, active }
    }

    pub fn run(mut self, deadline: &Deadline<'_>) -> Result<()> {
        let mut last_progress = None;
        let mut last_check = None;
        loop {
            self.peers.check_not_failed()?;
            let has_moved = self.advance()?;
            if self.active.is_empty() {
                return Ok(());
            }
            let now = Instant::now();
            // A long transfer may never sleep, and still has to keep its deadline.
            if now - *last_check.get_or_insert(now) >= MAX_SLEEP {
                last_check = Some(now);
                self.check_deadline(deadline)?;
            }
            if has_moved {
                last_progress = Some(now);
            } else if now - *last_progress.get_or_insert(now) < SPIN_TIMEOUT {
                std::thread::yield_now();
            } else {
                self.peers.check_no_peer_aborted()?;
                self.check_deadline(deadline)?;
                self.sleep()?;
            }
        }
    }

    /// Moves what can move without waiting, and returns whether anything did.
    fn advance(&mut self) -> Result<bool> {
        let mut has_moved = false;
        let mut unfinished: Option<&Transfer> = None;
        for active in &mut self.active {
            let Transfer { peer, direction, .. } = *active.transfer;
            if unfinished.is_some_and(|first| first.peer == peer && first.direction == direction) {
                continue;
            }
            has_moved |= active.advance(self.peers.rank)?;
            if !active.is_complete() {
                unfinished = Some(active.transfer);
            }
        }
        self.active.retain(|active| !active.is_complete());
        Ok(has_moved)
    }

    fn check_deadline(&self, deadline: &Deadline<'_>) -> Result<()> {
        deadline.check().map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.with_ranks(self.active.iter().map(|one| one.transfer.peer)),
            _ => error,
        })
    }

    fn sleep(&self) -> Result<()> {
        let mut descriptors = SmallVec::<[PollFd<'_>; 16]>::new();
        descriptors.push(self.peers.wakeup.poll_fd());
        let same_queue = |one: &Active<'_>, other: &Active<'_>| {
            let (one, other) = (one.transfer, other.transfer);
            one.peer == other.peer && one.direction == other.direction
        };
        for first in self.active.chunk_by(same_queue).map(|queue| &queue[0]) {
            let flags = match first.payload {
                Payload::Send(_) => PollFlags::OUT,
                Payload::Recv(_) => PollFlags::IN,
            };
            match first.peer.data.get() {
                // A broken socket is always ready.
                Some(_) if first.broken.is_some() => {}
                Some(data) => descriptors.push(PollFd::new(&data.stream, flags)),
                None => self.peers.accept_error.lock().clone().map_or(Ok(()), Err)?,
            }
        }
        socket::poll(&mut descriptors, MAX_SLEEP)?;
        if !descriptors[0].revents().is_empty() {
            self.peers.wakeup.reset();
        }
        Ok(())
    }
}

fn header_of(transfer: &Transfer) -> Header {
    Header::new(transfer.buffer.byte_len(), transfer.fingerprint)
}

impl Active<'_> {
    fn is_complete(&self) -> bool {
        self.moved == Header::LEN + self.transfer.buffer.byte_len()
    }

    /// Makes at most one system call, and returns whether it moved anything. `rank` is this rank.
    fn advance(&mut self, rank: usize) -> Result<bool> {
        // The end is read first. Otherwise a peer could deliver and leave between the two reads, and this
        // rank would fail although its data has arrived.
        let end = self.peer.end.get();
        let data = self.peer.data.get().filter(|_| self.broken.is_none());
        let is_send = matches!(self.payload, Payload::Send(_));
        if let Some(end) = end
            && (is_send || data.is_none())
        {
            return Err(self.error_for(end));
        }
        if let Some(broken) = &mut self.broken
            && broken.since.read() >= CLOSE_REASON_TIMEOUT
        {
            let end = broken.end.clone();
            return Err(self.error_for(&end));
        }
        let Some(data) = data else { return Ok(false) };
        match self.move_bytes(data) {
            Ok(0) => self.set_broken(&io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => {
                let was_in_header = self.moved < Header::LEN;
                self.moved += count;
                if was_in_header && self.moved >= Header::LEN {
                    self.check_header(rank)?;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return match end {
                    Some(end) if !end.may_still_deliver() => Err(self.error_for(end)),
                    _ => Ok(false),
                };
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if is_shortage(&error) => {
                return Err(Error::system("use a connection", error));
            }
            Err(error) => self.set_broken(&error),
        }
        Ok(true)
    }

    fn move_bytes(&mut self, data: &DataConnection) -> io::Result<usize> {
        let header = &mut self.header.0[self.moved.min(Header::LEN)..];
        let offset = self.moved.saturating_sub(Header::LEN);
        match &mut self.payload {
            Payload::Send(bytes) => {
                let end = bytes.len().min(offset + MAX_WRITE_BYTES);
                let buffers = [IoSlice::new(header), IoSlice::new(&bytes[offset..end])];
                socket::send(&data.stream, &buffers)
            }
            Payload::Recv(bytes) => {
                data.read(&mut [IoSliceMut::new(header), IoSliceMut::new(&mut bytes[offset..])])
            }
        }
    }

    fn check_header(&self, rank: usize) -> Result<()> {
        let expected = header_of(self.transfer);
        if self.header == expected {
            return Ok(());
        }
        let message = format!(
            "a send of {} bytes and its receive of {} bytes disagree about the call, the element type \
             or the count",
            self.header.byte_len(),
            expected.byte_len()
        );
        Err(Error::new(ErrorKind::Mismatch, message).with_ranks([rank, self.transfer.peer]))
    }

    #[cold]
    fn set_broken(&mut self, error: &io::Error) {
        let since = Stopwatch::for_timeout(CLOSE_REASON_TIMEOUT);
        self.broken = Some(Box::new(Broken { end: End::of_connection(error), since }));
    }

    #[cold]
    fn error_for(&self, end: &End) -> Error {
        end.to_error(self.transfer.peer, self.peer.contact.get().map(|contact| contact.address))
    }
}
