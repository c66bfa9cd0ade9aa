//! Bruck's all-gather and all-to-all, which take logarithmic rounds for any number of ranks.
//!
//! In the round at distance d, a rank sends to the rank d after it, and receives from the one d before it.
//! Both only move data, so a reduction that is built on them can still combine its operands in rank order.

use smallvec::SmallVec;

use super::scratch::Scratch;
use super::{Composer, plan};
use crate::Direction::{Recv, Send};
use crate::{CommBackend, Parts, RawBuffer, Result};

/// One buffer for each rank. Up to eight need no allocation.
pub(super) type PerRank = SmallVec<[RawBuffer; 8]>;

/// What each rank has sent to this one.
pub(super) struct Received<'a> {
    /// In rank order. They lie in the scratch memory.
    pub parts: PerRank,
    _scratch: Scratch<'a>,
}

impl<B: CommBackend> Composer<'_, B> {
    /// Gets every rank's `input`, whose lengths `parts` gives.
    ///
    /// # Safety
    /// As for [`step`](Self::step) with an all-gather of `input`, on the host.
    pub(super) unsafe fn gather_in_rounds(
        &self,
        input: RawBuffer,
        parts: Parts<'_>,
    ) -> Result<Received<'_>> {
        // Slot i is for the rank i before this one, and starts at `starts[i]`.
        let mut starts = SmallVec::<[usize; 9]>::from_slice(&[0]);
        for slot in 0..self.size {
            starts.push(starts[slot] + parts.count(self.before(slot)));
        }
        let scratch = self.scratch(input.dtype(), starts[self.size])?;
        let slots =
            |first: usize, count| scratch.buffer.slice(starts[first]..starts[first + count]);
        // SAFETY: the first slot is new memory of this rank's count.
        unsafe { self.copy(slots(0, 1), input) }?;
        for distance in plan::distances(self.size) {
            let count = distance.min(self.size - distance);
            // SAFETY: `count` is at most `distance`, so the two runs of slots are disjoint.
            unsafe { self.shift(distance, slots(0, count), slots(distance, count)) }?;
        }
        let parts = (0..self.size).map(|peer| slots(self.before(peer), 1)).collect();
        Ok(Received { parts, _scratch: scratch })
    }

    /// Gets every rank's part of `input` for this one.
    ///
    /// # Safety
    /// `input` is valid host memory that `parts` divides, and all ranks make this step with those parts.
    pub(super) unsafe fn exchange_in_rounds(
        &self,
        input: RawBuffer,
        parts: Parts<'_>,
    ) -> Result<Received<'_>> {
        // Slot i starts with the part for the rank i after this one. It travels each distance whose bit is
        // set in i, and so ends with the part from the rank i before this one.
        let slot_len = parts.longest();
        let all_len = self.size * slot_len;
        let half_len = self.size / 2 * slot_len;
        let scratch = self.scratch(input.dtype(), all_len + 2 * half_len)?;
        let slot = |buffer, index| Parts::Even(slot_len).of(buffer, index);
        let slots = scratch.buffer.slice(0..all_len);
        let outgoing = scratch.buffer.slice(all_len..all_len + half_len);
        let incoming = scratch.buffer.slice(all_len + half_len..all_len + 2 * half_len);
        // The rest of a short part's slot is sent too, and must not show what the memory held before.
        // SAFETY: this is scratch memory on the host.
        unsafe { slots.as_bytes_mut() }.fill(0);
        for (peer, part) in parts.split(input, self.size).enumerate() {
            let index = (peer + self.size - self.rank) % self.size;
            // SAFETY: a slot is scratch memory that is as long as the longest part.
            unsafe { self.copy(slot(slots, index).slice(0..part.len()), part) }?;
        }
        for distance in plan::distances(self.size) {
            let travelling = || (0..self.size).filter(|index| index & distance != 0).enumerate();
            let len = travelling().count() * slot_len;
            // SAFETY: the three buffers are disjoint, and at most half of the slots travel.
            unsafe {
                for (place, index) in travelling() {
                    self.copy(slot(outgoing, place), slot(slots, index))?;
                }
                self.shift(distance, outgoing.slice(0..len), incoming.slice(0..len))?;
                for (place, index) in travelling() {
                    self.copy(slot(slots, index), slot(incoming, place))?;
                }
            }
        }
        let part_from = |peer| slot(slots, self.before(peer)).slice(0..parts.count(self.rank));
        Ok(Received { parts: (0..self.size).map(part_from).collect(), _scratch: scratch })
    }

    /// Copies `received` to the `parts` of `output`.
    ///
    /// # Safety
    /// `output` is writable host memory, and its parts are as long as those that were received.
    pub(super) unsafe fn deliver(
        &self,
        received: &Received<'_>,
        output: RawBuffer,
        parts: Parts<'_>,
    ) -> Result<()> {
        for (to, &from) in parts.split(output, self.size).zip(&received.parts) {
            // SAFETY: the caller vouches for `to` and its length, and `from` is scratch memory.
            unsafe { self.copy(to, from) }?;
        }
        Ok(())
    }

    /// The round at `distance`.
    ///
    /// # Safety
    /// The buffers are disjoint, and valid as those of a [`step`](Self::step) must be.
    pub(super) unsafe fn shift(
        &self,
        distance: usize,
        outgoing: RawBuffer,
        incoming: RawBuffer,
    ) -> Result<()> {
        let mut exchange = self.exchange();
        exchange.add(Send, self.after(distance), outgoing);
        exchange.add(Recv, self.before(distance), incoming);
        // SAFETY: the caller vouches for both buffers.
        unsafe { self.step(&exchange.op()) }
    }
}
