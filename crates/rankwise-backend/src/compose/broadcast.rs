//! A broadcast from transfers: down a binomial tree when it is short, and along a chain when it is long.

use super::{Composer, plan};
use crate::Direction::{Recv, Send};
use crate::{CommBackend, RawBuffer, Result};

impl<B: CommBackend> Composer<'_, B> {
    /// # Safety
    /// As for [`step`](Self::step) with a broadcast of `buffer` from `root`.
    pub(super) unsafe fn compose_broadcast(&self, buffer: RawBuffer, root: usize) -> Result<()> {
        let piece_len = plan::chain_piece_len(buffer.dtype(), self.device.is_some());
        // SAFETY: each call broadcasts the caller's buffer, or a part of it.
        unsafe {
            if !plan::broadcasts_in_a_chain(self.size, buffer.len().div_ceil(piece_len)) {
                return self.broadcast_in_tree(buffer, root);
            }
            // This meets any rank that has a shorter buffer, and so has chosen the tree.
            self.broadcast_in_tree(buffer.slice(0..1), root)?;
            self.broadcast_in_chain(buffer, root, piece_len)
        }
    }

    /// The number of ranks that have the data doubles in each round.
    ///
    /// # Safety
    /// As for [`compose_broadcast`](Self::compose_broadcast).
    unsafe fn broadcast_in_tree(&self, buffer: RawBuffer, root: usize) -> Result<()> {
        let position = self.before(root);
        for distance in plan::distances(self.size) {
            let (direction, peer) = if position < distance {
                if position + distance >= self.size {
                    break;
                }
                (Send, self.after(distance))
            } else if position < 2 * distance {
                (Recv, self.before(distance))
            } else {
                continue;
            };
            let mut exchange = self.exchange();
            exchange.add(direction, peer, buffer);
            // SAFETY: the buffer is the caller's, and the root, at position 0, only reads it.
            unsafe { self.step(&exchange.op()) }?;
        }
        Ok(())
    }

    /// Each rank passes one piece on to the next rank while it receives the following piece.
    ///
    /// # Safety
    /// As for [`compose_broadcast`](Self::compose_broadcast).
    unsafe fn broadcast_in_chain(
        &self,
        buffer: RawBuffer,
        root: usize,
        piece_len: usize,
    ) -> Result<()> {
        let mut previous = None;
        let pieces = plan::pieces(buffer.len(), piece_len).map(|range| buffer.slice(range));
        for piece in pieces.map(Some).chain([None]) {
            let mut exchange = self.exchange();
            if let Some(previous) = previous.filter(|_| self.after(1) != root) {
                exchange.add(Send, self.after(1), previous);
            }
            if let Some(piece) = piece.filter(|_| self.rank != root) {
                exchange.add(Recv, self.before(1), piece);
            }
            // SAFETY: the two pieces are disjoint parts of the caller's buffer, which the root only reads.
            unsafe { self.step(&exchange.op()) }?;
            previous = piece;
        }
        Ok(())
    }
}
