//! Where everything lies in the shared segment, all of which starts as zeros.
//!
//! ```text
//! Control
//! lanes              one for each ordered pair of ranks: a slot
//! broadcast buffers  two for each rank, if there are more than two ranks
//! pipes              one for each ordered pair of ranks: a ReceiverState, then PIPE_DEPTH slots
//! ```
//!
//! A *slot* is a [`Header`] followed by a payload. Collectives use the lanes and the broadcast buffers
//! (see `lanes.rs`); sends and receives use the pipes (see `pipes.rs`).

use std::sync::atomic::{AtomicU32, AtomicU64};

/// The most ranks that a segment has room for.
pub const MAX_RANKS: usize = 256;
/// The number of slots in each pipe.
pub const PIPE_DEPTH: usize = 4;
/// A payload of up to this size shares the header's cache line, so that one cache miss delivers both.
pub const MAX_INLINE_BYTES: usize = 48;
/// The room before a longer payload. It is two cache lines, because processors fetch them in pairs.
const PADDED_HEADER_BYTES: usize = 128;

/// The start of the segment, which is written rarely and read often.
#[repr(C, align(128))]
pub struct Control {
    /// The first failure that any rank has reported, or 0. `peers.rs` has the encoding.
    pub failure: AtomicU64,
    /// A rank, plus 1, that has left a collective on registered memory early; or 0.
    pub abandoned_by: AtomicU64,
    /// The union of all ranks' CPU affinity masks.
    pub cpu_mask: [AtomicU64; 16],
    /// For each rank, 1 once it has mapped the segment.
    pub joined: [AtomicU32; MAX_RANKS],
    /// For each rank, 1 once it will launch nothing more.
    pub left: [AtomicU32; MAX_RANKS],
    /// For each rank, a futex that is 1 while the rank sleeps.
    pub asleep: [AtomicU32; MAX_RANKS],
}

/// The start of a slot.
#[repr(C)]
pub struct Header {
    /// Counts from 1. A release store here passes the slot to the rank that waits for that number.
    pub handoff_count: AtomicU64,
    /// Identifies the call that filled the slot. The reader compares it with that of its own call.
    pub fingerprint: AtomicU64,
}

/// What the receiving end of a pipe tells the sending end.
#[repr(C, align(128))]
pub struct ReceiverState {
    /// The number of chunks that the receiver has copied out, whose slots are free again. A transfer's last
    /// chunk is counted only when the next receive is posted.
    pub chunks_consumed: AtomicU64,
    /// The number and fingerprint of the last two receives that were posted, indexed by the parity of
    /// that number.
    posted_receives: [Header; 2],
}

impl ReceiverState {
    /// Where the receive with that number is posted. Two places are enough, because a receiver is never more
    /// than one transfer ahead of its sender.
    #[inline]
    pub fn posted_receive(&self, number: u64) -> &Header {
        &self.posted_receives[number as usize % 2]
    }
}

/// The offsets and sizes for a number of ranks, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub ranks: usize,
    /// The largest payload of a lane or a broadcast buffer. Only a broadcast fills them.
    pub lane_capacity: usize,
    /// The payload for each swap in the other collectives, where ranks both read and write.
    pub chunk_bytes: usize,
    /// The largest payload of a pipe's slot.
    pub pipe_chunk_bytes: usize,
    pub segment_bytes: usize,
    broadcast_buffers_offset: usize,
    pipes_offset: usize,
}

impl Layout {
    pub fn new(ranks: usize) -> Self {
        // All the lanes that a rank holds should fit in its L2 cache together.
        let lane_capacity = ((512 << 10) / ranks.next_power_of_two()).max(2 << 10);
        let chunk_bytes = lane_capacity.min(128 << 10);
        let pipe_chunk_bytes = (chunk_bytes / 2).min(32 << 10);

        let ordered_pairs = ranks * (ranks - 1);
        let broadcast_buffers = if ranks > 2 { 2 * ranks } else { 0 };
        let broadcast_buffers_offset =
            size_of::<Control>() + ordered_pairs * (PADDED_HEADER_BYTES + lane_capacity);
        let pipes_offset = broadcast_buffers_offset + broadcast_buffers * lane_capacity;
        let segment_bytes = pipes_offset + ordered_pairs * Self::pipe_bytes(pipe_chunk_bytes);
        Self {
            ranks,
            lane_capacity,
            chunk_bytes,
            pipe_chunk_bytes,
            segment_bytes,
            broadcast_buffers_offset,
            pipes_offset,
        }
    }

    fn pipe_bytes(pipe_chunk_bytes: usize) -> usize {
        size_of::<ReceiverState>() + PIPE_DEPTH * (PADDED_HEADER_BYTES + pipe_chunk_bytes)
    }

    /// Numbers the ordered pairs of two different ranks, from 0 and without gaps.
    #[inline]
    fn pair_index(&self, from: usize, to: usize) -> usize {
        debug_assert!(from != to && from < self.ranks && to < self.ranks);
        from * (self.ranks - 1) + to - usize::from(to > from)
    }

    /// The offset of the lane that `holder` has at first, of the two that it shares with `peer`.
    #[inline]
    pub fn lane(&self, holder: usize, peer: usize) -> usize {
        let lane_bytes = PADDED_HEADER_BYTES + self.lane_capacity;
        size_of::<Control>() + self.pair_index(holder, peer) * lane_bytes
    }

    /// The offset of the broadcast buffer of `rank` that its peers read after swap number `swaps`. A
    /// rank's two slots alternate, so that it can fill one while its peers still read the other.
    #[inline]
    pub fn broadcast_buffer(&self, rank: usize, swaps: u64) -> usize {
        self.broadcast_buffers_offset + (2 * rank + (swaps % 2) as usize) * self.lane_capacity
    }

    /// The offset of a pipe, which starts with its [`ReceiverState`].
    #[inline]
    pub fn pipe(&self, from: usize, to: usize) -> usize {
        self.pipes_offset + self.pair_index(from, to) * Self::pipe_bytes(self.pipe_chunk_bytes)
    }

    /// The offset of the slot for a pipe's chunk number `chunk_index`.
    #[inline]
    pub fn pipe_slot(&self, from: usize, to: usize, chunk_index: u64) -> usize {
        let slot = chunk_index as usize % PIPE_DEPTH;
        let slot_bytes = PADDED_HEADER_BYTES + self.pipe_chunk_bytes;
        self.pipe(from, to) + size_of::<ReceiverState>() + slot * slot_bytes
    }

    /// Where a payload of `bytes` starts within its slot.
    #[inline]
    pub fn payload_offset(bytes: usize) -> usize {
        if bytes <= MAX_INLINE_BYTES { size_of::<Header>() } else { PADDED_HEADER_BYTES }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offset and the size of everything in the segment.
    fn regions(layout: &Layout) -> Vec<(usize, usize)> {
        let mut regions = vec![(0, size_of::<Control>())];
        for from in 0..layout.ranks {
            if layout.ranks > 2 {
                for swaps in 0..2 {
                    regions.push((layout.broadcast_buffer(from, swaps), layout.lane_capacity));
                }
            }
            for to in (0..layout.ranks).filter(|&to| to != from) {
                regions.push((layout.lane(from, to), PADDED_HEADER_BYTES + layout.lane_capacity));
                regions.push((layout.pipe(from, to), size_of::<ReceiverState>()));
                for index in 0..PIPE_DEPTH as u64 {
                    let slot_bytes = PADDED_HEADER_BYTES + layout.pipe_chunk_bytes;
                    regions.push((layout.pipe_slot(from, to, index), slot_bytes));
                }
            }
        }
        regions
    }

    #[test]
    fn regions_tile_the_segment_without_overlap() {
        for ranks in [1, 2, 3, 8, 33, MAX_RANKS] {
            let layout = Layout::new(ranks);
            let mut regions = regions(&layout);
            regions.sort_unstable();
            let mut end = 0;
            for (start, bytes) in regions {
                assert_eq!(start, end, "{ranks} ranks");
                assert_eq!(start % PADDED_HEADER_BYTES, 0, "{ranks} ranks");
                end = start + bytes;
            }
            assert_eq!(end, layout.segment_bytes);
        }
    }
}
