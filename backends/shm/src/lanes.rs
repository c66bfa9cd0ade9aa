//! The lockstep exchange that all collectives are built on.
//!
//! Each pair of ranks shares two slots, called *lanes*, and each rank of the pair *holds* one of them.
//! Only the holder may touch a lane's payload. One step of a collective goes like this:
//!
//! 1. Each rank writes what a peer needs into the lane that it holds for that peer.
//! 2. All ranks *swap*: each passes its lanes to its peers and waits for theirs. A swap is therefore
//!    also a barrier, and it compares the fingerprints of the ranks' calls.
//! 3. Each rank reads the lanes that it now holds, and may then fill them for the next swap.
//!
//! So a cache line carries data on both of its trips between two cores, where a ring buffer would
//! send it back empty.
//!
//! When a rank has the same data for several peers, it writes that once to a *broadcast buffer*, which
//! all peers read after the swap.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rankwise_backend::{Deadline, Error, ErrorKind, RawBuffer, Result};
use rankwise_util::strict_plurality;

use crate::copy::Copier;
use crate::copy_tuner::{CopyTuner, CopyTuners};
use crate::layout::{Header, Layout, MAX_INLINE_BYTES};
use crate::peers::Peers;

/// What this rank remembers about its lanes between collectives.
#[derive(Debug, Default)]
pub struct Lanes {
    /// The number of swaps so far. Its parity says which lane of each pair this rank holds.
    swaps: AtomicU64,
    copy_tuners: CopyTuners,
}

impl Lanes {
    pub fn swaps(&self) -> u64 {
        self.swaps.load(Relaxed)
    }

    /// Starts a collective.
    #[inline]
    pub fn begin<'a>(
        &'a self,
        peers: &'a Peers,
        fingerprint: u64,
        deadline: &'a Deadline<'a>,
    ) -> Exchange<'a> {
        Exchange { peers, lanes: self, fingerprint, deadline }
    }
}

/// Access to the lanes for the duration of one collective.
pub struct Exchange<'a> {
    pub peers: &'a Peers,
    lanes: &'a Lanes,
    fingerprint: u64,
    pub deadline: &'a Deadline<'a>,
}

impl Exchange<'_> {
    /// The most bytes that a lane takes.
    #[inline]
    pub fn lane_capacity(&self) -> usize {
        self.peers.segment().layout().lane_capacity
    }

    /// The bytes to put in a lane at a time, if it carries data both ways.
    #[inline]
    pub fn chunk_bytes(&self) -> usize {
        self.peers.segment().layout().chunk_bytes
    }

    /// The tuner for a broadcast of `bytes`, or `None` if tuning would not pay.
    #[inline]
    pub fn copy_tuner(&self, bytes: usize) -> Option<&CopyTuner> {
        // When ranks share a core, the timings measure the scheduler and not the copies.
        self.lanes.copy_tuners.for_size(bytes).filter(|_| !self.peers.is_oversubscribed())
    }

    /// The offset of the lane shared with `peer` that this rank holds after `swaps` swaps.
    #[inline]
    fn held_lane_offset(&self, peer: usize, swaps: u64) -> usize {
        let rank = self.peers.rank();
        let layout = self.peers.segment().layout();
        if swaps.is_multiple_of(2) { layout.lane(rank, peer) } else { layout.lane(peer, rank) }
    }

    #[inline]
    fn header(&self, peer: usize, swaps: u64) -> &Header {
        // SAFETY: `Segment::header` needs the offset of a slot, and this is the offset of a lane in
        // the same segment's layout.
        unsafe { self.peers.segment().header(self.held_lane_offset(peer, swaps)) }
    }

    /// Where a payload of `bytes` lies in the lane that this rank now holds for `peer`. Only this rank
    /// touches that memory until the next swap.
    #[inline]
    pub fn lane(&self, peer: usize, bytes: usize) -> *mut u8 {
        debug_assert!(bytes <= self.lane_capacity());
        let lane_offset = self.held_lane_offset(peer, self.lanes.swaps());
        self.peers.segment().ptr_at(lane_offset + Layout::payload_offset(bytes))
    }

    /// The payload of the lane that this rank holds for `peer`, as a `T`. It is aligned to 16 bytes.
    pub fn message_in_lane<T>(&self, peer: usize) -> *mut T {
        self.lane(peer, size_of::<T>()).cast()
    }

    /// With several readers, one copy that all of them read is cheaper than a copy for each. A short
    /// payload still goes through the lanes, since it travels with their headers at no extra cost.
    #[inline]
    fn uses_broadcast_buffer(&self, bytes: usize) -> bool {
        self.peers.size() > 2 && bytes > MAX_INLINE_BYTES
    }

    #[inline]
    fn broadcast_buffer(&self, rank: usize, swaps: u64) -> *mut u8 {
        let segment = self.peers.segment();
        segment.ptr_at(segment.layout().broadcast_buffer(rank, swaps))
    }

    /// Sends `data` to all peers with the next swap. They find it with [`published`](Self::published).
    ///
    /// # Safety
    /// `data` is readable, lies outside the segment, and fits a lane.
    #[inline]
    pub unsafe fn publish(&self, data: RawBuffer, copier: Copier) {
        let bytes = data.byte_len();
        if self.uses_broadcast_buffer(bytes) {
            let slot = self.broadcast_buffer(self.peers.rank(), self.lanes.swaps() + 1);
            // SAFETY: `data` is readable and fits the slot, which is as large as a lane. No peer is
            // reading the slot: each was done with it before it took part in the latest swap.
            unsafe { copier.copy(slot, data.ptr(), bytes) };
        } else {
            // SAFETY: every piece is `data`, which is readable, outside the segment, and fits a lane.
            unsafe { self.scatter_to_lanes(|_| data, copier) };
        }
    }

    /// Copies `piece_for(peer)` into the lane for each peer, which receives it with the next swap.
    ///
    /// # Safety
    /// Each piece is readable, lies outside the segment, and fits a lane.
    #[inline]
    pub unsafe fn scatter_to_lanes(&self, piece_for: impl Fn(usize) -> RawBuffer, copier: Copier) {
        for peer in self.peers.iter() {
            let piece = piece_for(peer);
            // SAFETY: the piece is readable and fits the lane, which only this rank touches until
            // the next swap.
            unsafe {
                copier.copy(self.lane(peer, piece.byte_len()), piece.ptr(), piece.byte_len())
            };
        }
    }

    /// The `bytes` that `peer` published before the latest swap. They are readable until the next one.
    #[inline]
    pub fn published(&self, peer: usize, bytes: usize) -> *const u8 {
        if self.uses_broadcast_buffer(bytes) {
            self.broadcast_buffer(peer, self.lanes.swaps())
        } else {
            self.lane(peer, bytes)
        }
    }

    /// Swaps lanes with every peer. It fails unless all ranks are in the same call.
    #[inline]
    pub fn swap(&self) -> Result<()> {
        self.swap_overlapping(|| {})
    }

    /// Like [`swap`](Self::swap), but runs `local_work` between passing this rank's lanes on and
    /// waiting for those of its peers. `local_work` must not touch any lane.
    #[inline]
    pub fn swap_overlapping(&self, local_work: impl FnOnce()) -> Result<()> {
        let before = self.lanes.swaps();
        let after = before + 1;
        for peer in self.peers.iter() {
            let header = self.header(peer, before);
            header.fingerprint.store(self.fingerprint, Relaxed);
            // This store publishes the fingerprint, the lane's payload and the broadcast buffer.
            header.handoff_count.store(after, Release);
            self.peers.wake(peer);
        }
        self.lanes.swaps.store(after, Relaxed);
        local_work();

        let has_arrived = |peer| self.header(peer, after).handoff_count.load(Acquire) == after;
        let missing = || self.peers.iter().filter(|&peer| !has_arrived(peer));
        // The loop goes on after a mismatch, since the vote on who is at fault needs every rank's call.
        let mut all_agree = true;
        for peer in self.peers.iter() {
            self.peers.wait(self.deadline, || has_arrived(peer), missing)?;
            all_agree &= self.fingerprint_of(peer) == self.fingerprint;
        }
        if all_agree { Ok(()) } else { Err(self.mismatch_error()) }
    }

    /// Whether a peer has arrived at the latest swap with another fingerprint, even if that swap has failed.
    pub fn has_peer_in_another_call(&self) -> bool {
        let swaps = self.lanes.swaps();
        self.peers.iter().any(|peer| {
            self.header(peer, swaps).handoff_count.load(Acquire) == swaps
                && self.fingerprint_of(peer) != self.fingerprint
        })
    }

    /// The fingerprint that `peer` sent with the latest swap.
    #[inline]
    fn fingerprint_of(&self, peer: usize) -> u64 {
        self.header(peer, self.lanes.swaps()).fingerprint.load(Relaxed)
    }

    /// Blames the ranks that did not make the most common call, or all ranks in a tie.
    #[cold]
    fn mismatch_error(&self) -> Error {
        let mut fingerprints = vec![self.fingerprint; self.peers.size()];
        for peer in self.peers.iter() {
            fingerprints[peer] = self.fingerprint_of(peer);
        }
        let winner = strict_plurality(&fingerprints);
        let at_fault = (0..fingerprints.len()).filter(|&rank| Some(&fingerprints[rank]) != winner);
        let message = "the ranks disagree about the operation, element type, count, root or \
                       reduction; all must make the same calls in the same order";
        Error::new(ErrorKind::Mismatch, message).with_ranks(at_fault)
    }
}
