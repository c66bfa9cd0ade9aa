//! Batches of sends and receives.
//!
//! A *channel* is the transfers with one peer in one direction. Each is cut into pieces, which pass
//! through the channel's two slots in the sender's staging memory.
//!
//! A stream runs its work in order, so a wait for one peer would hold up the transfers with all others.
//! Each channel of a batch therefore gets a stream of its own, which forks from the launch's stream and
//! joins it again.

use std::collections::BTreeMap;

use rankwise_backend::{DeviceRuntime, Direction, Event, RawBuffer, Result, Stream, Transfer};

use crate::driver::Gpu;
use crate::layout::{Layout, MAX_RANKS, Slot, SlotKind};
use crate::staging::Staging;
use crate::sync_flags::SlotState;

/// Sends sort before receives, so that a batch on a single stream sends before it waits for data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Channel {
    is_receive: bool,
    peer: usize,
}

/// The pieces of each channel of a batch, in the order in which they move.
type Pieces = BTreeMap<Channel, Vec<RawBuffer>>;

/// One rank's state for sends and receives.
pub struct Transfers {
    gpu: &'static Gpu,
    /// For each peer, the parity of the slot that the last piece sent there has used.
    send_parities: [usize; MAX_RANKS],
    /// For each peer, the parity of the slot that the last piece received from there has used.
    receive_parities: [usize; MAX_RANKS],
    /// The streams for all channels of a batch but the first, which uses the launch's stream.
    extra_streams: Vec<Stream>,
    /// Makes one stream wait for another. One event is enough, since a wait refers to the record that
    /// came last before it.
    fork_join_event: Event,
}

impl Transfers {
    /// Creates all the streams now, because creating one later might wait for a blocked stream.
    pub fn new(gpu: &'static Gpu, layout: Layout) -> Result<Self> {
        let mut transfers = Self {
            gpu,
            send_parities: [0; MAX_RANKS],
            receive_parities: [0; MAX_RANKS],
            extra_streams: Vec::new(),
            fork_join_event: gpu.runtime.create_event()?,
        };
        let max_channels = if layout.is_link { 1 } else { 2 * (layout.ranks - 1) };
        for _ in 1..max_channels {
            transfers.extra_streams.push(gpu.runtime.create_stream()?);
        }
        Ok(transfers)
    }

    /// Queues a batch. Later work in `stream` waits for all of it.
    ///
    /// # Safety
    /// `stream` is live, and is ordered after the communicator's previous launch. Each peer is another
    /// rank. The buffers are on this GPU, and they and `staging` last until the queued work is done.
    pub unsafe fn enqueue(
        &mut self,
        staging: &Staging,
        stream: Stream,
        batch: &[Transfer],
        is_capturing: bool,
    ) -> Result<()> {
        let pieces = cut_into_pieces(batch, staging.layout);
        // A graph may run its branches one after another and in any order, which could deadlock. So a
        // captured batch stays on one stream.
        let extra_count = if is_capturing { 0 } else { pieces.len().saturating_sub(1) };
        let extra_streams = self.extra_streams[..extra_count].to_vec();

        for &extra in &extra_streams {
            // SAFETY: `stream` is live, and `self` owns the extra stream.
            unsafe { self.order_streams(stream, extra) }?;
        }
        // SAFETY: all the streams are live, and the pieces lie within the batch's buffers, which last
        // until the work is done. Each piece fits a slot.
        let mut result = unsafe { self.enqueue_pieces(staging, stream, &extra_streams, &pieces) };
        // The streams are joined even after an error, so that `stream` follows all that was queued.
        for &extra in &extra_streams {
            // SAFETY: `self` owns the extra stream, and `stream` is live.
            let joined = unsafe { self.order_streams(extra, stream) };
            if result.is_ok() {
                result = joined;
            }
        }
        result
    }

    /// Makes later work in `second` wait for the work that is now in `first`.
    ///
    /// # Safety
    /// Both streams are live.
    unsafe fn order_streams(&self, first: Stream, second: Stream) -> Result<()> {
        // SAFETY: both streams are live, and `self` owns the event.
        unsafe {
            self.gpu.runtime.record(self.fork_join_event, first)?;
            self.gpu.runtime.wait(second, self.fork_join_event)
        }
    }

    /// Queues one piece of each channel in turn. The driver may put several streams in one hardware
    /// queue, where a channel that was queued whole could block another.
    ///
    /// # Safety
    /// The streams are live. Each piece fits a slot, and it and `staging` last until the work is done.
    unsafe fn enqueue_pieces(
        &mut self,
        staging: &Staging,
        launch_stream: Stream,
        extra_streams: &[Stream],
        pieces: &Pieces,
    ) -> Result<()> {
        let rounds = pieces.values().map(Vec::len).max().unwrap_or(0);
        for round in 0..rounds {
            for (index, (&channel, channel_pieces)) in pieces.iter().enumerate() {
                let Some(&piece) = channel_pieces.get(round) else { continue };
                let uses_launch_stream = index == 0 || extra_streams.is_empty();
                let stream =
                    if uses_launch_stream { launch_stream } else { extra_streams[index - 1] };
                let slot = self.next_slot(staging.rank, channel);
                // SAFETY: the stream is live, the piece fits the slot, and both last until the work is
                // done.
                unsafe { enqueue_piece(staging, stream, slot, piece) }?;
            }
        }
        Ok(())
    }

    /// The slot for the channel's next piece. Both ends flip their parity once for each piece.
    fn next_slot(&mut self, rank: usize, channel: Channel) -> Slot {
        let peer = channel.peer;
        let kind = SlotKind::Transfer;
        if channel.is_receive {
            self.receive_parities[peer] ^= 1;
            Slot { from: peer, to: rank, kind, parity: self.receive_parities[peer] }
        } else {
            self.send_parities[peer] ^= 1;
            Slot { from: rank, to: peer, kind, parity: self.send_parities[peer] }
        }
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        for &stream in &self.extra_streams {
            // SAFETY: `self` owns the stream, and the driver lets its queued work finish.
            unsafe { self.gpu.runtime.destroy_stream(stream) };
        }
        // SAFETY: `self` owns the event, and the driver lets the waits that are queued for it finish.
        unsafe { self.gpu.runtime.destroy_event(self.fork_join_event) };
    }
}

/// Sorts the batch into channels, and cuts each transfer into pieces that fit a slot.
fn cut_into_pieces(batch: &[Transfer], layout: Layout) -> Pieces {
    let mut pieces = Pieces::new();
    for &Transfer { direction, peer, buffer, .. } in batch {
        if buffer.is_empty() {
            continue;
        }
        let channel = Channel { is_receive: direction == Direction::Recv, peer };
        let piece_len = layout.transfer_slot_bytes() / buffer.dtype().size();
        let starts = (0..buffer.len()).step_by(piece_len);
        let channel_pieces = pieces.entry(channel).or_default();
        channel_pieces.extend(starts.map(|start| buffer.slice(start..start + piece_len)));
    }
    pieces
}

/// Queues the copy of `piece` into `slot` if this rank is its writer, and out of it otherwise.
///
/// # Safety
/// `stream` is live. `piece` fits the slot, and it and `staging` last until the work is done.
unsafe fn enqueue_piece(
    staging: &Staging,
    stream: Stream,
    slot: Slot,
    piece: RawBuffer,
) -> Result<()> {
    let Staging { gpu, flags, .. } = staging;
    // SAFETY: the stream is live, the piece fits the slot, and the piece, the slot and the flags last
    // until the work is done. The peer leaves the slot alone between the wait and the write of its flag.
    unsafe {
        if slot.from == staging.rank {
            flags.stream_wait(stream, slot, SlotState::Empty)?;
            gpu.copy(stream, staging.address(slot), piece.ptr(), piece.byte_len())?;
            flags.stream_set(stream, slot, SlotState::Full)
        } else {
            flags.stream_wait(stream, slot, SlotState::Full)?;
            gpu.copy(stream, piece.ptr(), staging.address(slot), piece.byte_len())?;
            flags.stream_set(stream, slot, SlotState::Empty)
        }
    }
}
