//! Sends and receives. Each ordered pair of ranks has a *pipe*, which is a ring buffer of slots.
//!
//! The two ends of one transfer take these steps:
//!
//! | Sender | Receiver |
//! |---|---|
//! | 1. Copies each chunk into a free slot, with its fingerprint. | 1. Posts its fingerprint. |
//! | 2. Waits for the receiver's fingerprint, and compares it. | 2. Compares each chunk's fingerprint, copies the chunk out and frees the slot. |
//!
//! So a sender can run ahead by a whole ring, but does not finish before the receive is posted. That
//! way both ends of a mismatch get the error from that same call.
//!
//! The transfers of a batch advance together, a step at a time, so their order in the batch cannot
//! cause a deadlock. Transfers in the same pipe run one after another.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rankwise_backend::{DType, Deadline, Direction, Error, ErrorKind, RawBuffer, Result, Transfer};
use smallvec::SmallVec;

use crate::copy::Copier;
use crate::layout::{Header, Layout, PIPE_DEPTH, ReceiverState};
use crate::peers::Peers;

/// This rank's position in each of its pipes.
#[derive(Debug)]
pub struct Pipes {
    /// Indexed by the peer, and then by the [`Direction`].
    positions: Box<[[Position; 2]]>,
}

/// How far this rank has come in one pipe.
///
/// The fields are atomic only because launches come from different threads; launches never overlap.
#[derive(Debug, Default)]
struct Position {
    /// The chunks that this rank has sent or received.
    chunks: AtomicU64,
    /// For sending, the last value that was read from [`ReceiverState::chunks_consumed`]. Reading it again for
    /// each chunk would put a cache miss before a short message.
    known_consumed: AtomicU64,
    transfers_finished: AtomicU64,
    transfers_launched: AtomicU64,
}

/// Adds 1 and returns the new value. Only one thread at a time writes a [`Position`], so this avoids
/// the cost of `fetch_add`.
fn increment(counter: &AtomicU64) -> u64 {
    let next = counter.load(Relaxed) + 1;
    counter.store(next, Relaxed);
    next
}

impl Pipes {
    pub fn new(ranks: usize) -> Self {
        Self { positions: (0..ranks).map(|_| Default::default()).collect() }
    }

    /// Whether `peer` has posted the receive for this rank's next send.
    pub fn is_recv_posted(&self, peers: &Peers, peer: usize) -> bool {
        if peer == peers.rank() || peer >= peers.size() {
            return false;
        }
        let next =
            self.positions[peer][Direction::Send as usize].transfers_launched.load(Relaxed) + 1;
        // SAFETY: the two are different ranks of the segment.
        let receiver_state = unsafe { peers.segment().receiver_state(peers.rank(), peer) };
        receiver_state.posted_receive(next).handoff_count.load(Relaxed) == next
    }

    /// Runs a batch of transfers to its end.
    ///
    /// # Safety
    /// Each transfer's peer is another rank of `peers`, and its buffer is valid host memory that is
    /// left alone until this returns. No other launch runs on this communicator meanwhile.
    pub unsafe fn run(
        &self,
        peers: &Peers,
        transfers: &[Transfer],
        deadline: &Deadline<'_>,
    ) -> Result<()> {
        let position =
            |transfer: &Transfer| &self.positions[transfer.peer][transfer.direction as usize];
        if let [transfer] = transfers {
            // SAFETY: the peer is another rank, and the buffer stays valid until this function returns.
            let active = unsafe { ActiveTransfer::new(peers, transfer, position(transfer)) };
            while !active.is_finished() {
                peers.wait(deadline, || active.can_step(), || std::iter::once(transfer.peer))?;
                active.step()?;
            }
            return Ok(());
        }
        let mut batch = SmallVec::<[ActiveTransfer<'_>; 16]>::new();
        for transfer in transfers {
            // SAFETY: the peer is another rank, and the buffer stays valid until this function
            // returns, which drops `batch`.
            batch.push(unsafe { ActiveTransfer::new(peers, transfer, position(transfer)) });
        }
        let unfinished = || batch.iter().filter(|active| !active.is_finished());
        while unfinished().next().is_some() {
            let missing = || unfinished().map(|active| active.transfer.peer);
            peers.wait(deadline, || unfinished().any(ActiveTransfer::can_step), missing)?;
            unfinished().filter(|active| active.can_step()).try_for_each(ActiveTransfer::step)?;
        }
        Ok(())
    }
}

/// One send or receive that is under way.
struct ActiveTransfer<'a> {
    peers: &'a Peers,
    transfer: &'a Transfer,
    position: &'a Position,
    receiver_state: &'a ReceiverState,
    sender: usize,
    receiver: usize,
    /// Which transfer of its pipe this is, counting from 1.
    number: u64,
    /// The bytes that are still to move, or `None` after the last chunk. An empty transfer moves one
    /// empty chunk, so that its fingerprint is compared too.
    remaining: Cell<Option<RawBuffer>>,
    /// For a receive, whether it has posted its fingerprint.
    is_posted: Cell<bool>,
}

/// The next piece of a transfer.
struct Chunk {
    /// Its bytes in the caller's buffer.
    in_buffer: RawBuffer,
    /// Its place in the pipe's current slot.
    in_slot: *mut u8,
}

impl<'a> ActiveTransfer<'a> {
    /// # Safety
    /// The transfer's peer is another rank of `peers`, and its buffer is valid host memory for as long
    /// as the result lives.
    unsafe fn new(peers: &'a Peers, transfer: &'a Transfer, position: &'a Position) -> Self {
        let (sender, receiver) = match transfer.direction {
            Direction::Send => (peers.rank(), transfer.peer),
            Direction::Recv => (transfer.peer, peers.rank()),
        };
        let bytes = RawBuffer::new(transfer.buffer.ptr(), transfer.buffer.byte_len(), DType::U8);
        Self {
            peers,
            transfer,
            position,
            // SAFETY: one end is this rank, and the other is a different rank of the same segment.
            receiver_state: unsafe { peers.segment().receiver_state(sender, receiver) },
            sender,
            receiver,
            number: increment(&position.transfers_launched),
            remaining: Cell::new(Some(bytes)),
            is_posted: Cell::new(false),
        }
    }

    fn is_finished(&self) -> bool {
        self.position.transfers_finished.load(Relaxed) >= self.number
    }

    /// The offset of the slot for the next chunk.
    fn slot_offset(&self) -> usize {
        let next_chunk = self.position.chunks.load(Relaxed);
        self.peers.segment().layout().pipe_slot(self.sender, self.receiver, next_chunk)
    }

    fn slot_header(&self) -> &Header {
        // SAFETY: `Segment::header` needs the offset of a slot, and this is the offset of a pipe slot
        // in the same segment's layout.
        unsafe { self.peers.segment().header(self.slot_offset()) }
    }

    fn posted_receive(&self) -> &Header {
        self.receiver_state.posted_receive(self.number)
    }

    /// Reads how many chunks the receiver has consumed.
    fn refresh_consumed(&self) -> u64 {
        let consumed = self.receiver_state.chunks_consumed.load(Acquire);
        self.position.known_consumed.store(consumed, Relaxed);
        consumed
    }

    /// Whether the next [`step`](Self::step) can be taken now.
    fn can_step(&self) -> bool {
        let is_first_in_pipe = self.position.transfers_finished.load(Relaxed) + 1 == self.number;
        if !is_first_in_pipe {
            return false;
        }
        let chunks = self.position.chunks.load(Relaxed);
        match (self.transfer.direction, self.remaining.get()) {
            // The ring must have a free slot.
            (Direction::Send, Some(_)) => {
                let has_room = |consumed| chunks - consumed < PIPE_DEPTH as u64;
                has_room(self.position.known_consumed.load(Relaxed))
                    || has_room(self.refresh_consumed())
            }
            // The matching receive must have been posted.
            (Direction::Send, None) => {
                self.posted_receive().handoff_count.load(Acquire) == self.number
            }
            // Posting needs nothing. After that, the next chunk must have arrived.
            (Direction::Recv, _) => {
                !self.is_posted.get()
                    || self.slot_header().handoff_count.load(Acquire) == chunks + 1
            }
        }
    }

    /// Takes the next step. Call it only after [`can_step`](Self::can_step) has returned true.
    fn step(&self) -> Result<()> {
        match (self.transfer.direction, self.remaining.get()) {
            (Direction::Send, Some(remaining)) => {
                let Chunk { in_buffer, in_slot } = self.take_chunk(remaining);
                let copier = Copier::for_input(self.transfer.buffer);
                // SAFETY: `can_step` saw that the receiver is done with the slot. The chunk fits the
                // slot and lies within the buffer, which `new` requires to be valid.
                unsafe { copier.copy(in_slot, in_buffer.ptr(), in_buffer.len()) };
                // The header is looked up first, since the increment moves on to the next slot.
                let header = self.slot_header();
                self.post(header, increment(&self.position.chunks));
            }
            (Direction::Recv, _) if !self.is_posted.get() => {
                self.is_posted.set(true);
                self.receiver_state
                    .chunks_consumed
                    .store(self.position.chunks.load(Relaxed), Release);
                self.post(self.posted_receive(), self.number);
            }
            (Direction::Recv, Some(remaining)) => {
                self.check_fingerprint(self.slot_header())?;
                let Chunk { in_buffer, in_slot } = self.take_chunk(remaining);
                // SAFETY: `can_step` saw that the sender has filled the slot, which it leaves alone
                // until the chunk is counted as consumed. The chunk fits the slot and lies within the buffer, which
                // `new` requires to be valid.
                unsafe { Copier::for_output(self.transfer.buffer).fill(in_buffer, in_slot) };
                let chunks = increment(&self.position.chunks);
                if self.remaining.get().is_some() {
                    self.receiver_state.chunks_consumed.store(chunks, Release);
                    self.peers.wake(self.transfer.peer);
                } else {
                    // That store would miss the cache and delay the return. The next receive makes up for it.
                    increment(&self.position.transfers_finished);
                }
            }
            // Only a send gets here, since a receive finishes with its last chunk.
            (_, None) => {
                self.check_fingerprint(self.posted_receive())?;
                // This costs nothing now, since the count shares a cache line with the fingerprint.
                self.refresh_consumed();
                increment(&self.position.transfers_finished);
            }
        }
        Ok(())
    }

    /// Cuts the next chunk off `remaining`, and stores what is left.
    fn take_chunk(&self, remaining: RawBuffer) -> Chunk {
        let segment = self.peers.segment();
        let in_buffer = remaining.slice(0..segment.layout().pipe_chunk_bytes);
        let rest = remaining.slice(in_buffer.len()..remaining.len());
        self.remaining.set(if rest.is_empty() { None } else { Some(rest) });
        let in_slot = segment.ptr_at(self.slot_offset() + Layout::payload_offset(in_buffer.len()));
        Chunk { in_buffer, in_slot }
    }

    /// Passes `header`, with this transfer's fingerprint, to the peer.
    fn post(&self, header: &Header, handoff_count: u64) {
        header.fingerprint.store(self.transfer.fingerprint, Relaxed);
        header.handoff_count.store(handoff_count, Release);
        self.peers.wake(self.transfer.peer);
    }

    fn check_fingerprint(&self, from_peer: &Header) -> Result<()> {
        if from_peer.fingerprint.load(Relaxed) == self.transfer.fingerprint {
            return Ok(());
        }
        let message = "a send and its receive disagree about the element type or count";
        Err(Error::new(ErrorKind::Mismatch, message).with_ranks([self.sender, self.receiver]))
    }
}
