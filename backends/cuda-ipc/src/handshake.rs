//! The waits and signals around one exchange of the collectives' slots.

use rankwise_backend::{Result, Stream};

use crate::layout::{Slot, SlotKind};
use crate::plan::Pattern;
use crate::staging::Staging;
use crate::sync_flags::SlotState;

#[derive(Clone, Copy)]
pub struct Handshake<'a> {
    pub staging: &'a Staging,
    pub stream: Stream,
    pub pattern: Pattern,
    /// Which slot of the pair is used.
    pub parity: usize,
}

impl Handshake<'_> {
    fn slot(&self, from: usize, to: usize) -> Slot {
        Slot { from, to, kind: SlotKind::Collective, parity: self.parity }
    }

    /// Where the slot of `rank` starts. All its readers share it.
    pub fn slot_address(&self, rank: usize) -> *mut u8 {
        self.staging.address(self.slot(rank, rank))
    }

    /// The ranks whose slots this rank reads, which may include itself.
    pub fn senders(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.staging.layout.ranks).filter(|&from| self.pattern.sends(from, self.staging.rank))
    }

    /// Waits until this rank's slot is empty, has `fill` queue its writes, and marks it full for its readers.
    ///
    /// # Safety
    /// The stream is live, and the staging memory lasts until the queued work is done.
    pub unsafe fn write_own_slot(&self, fill: impl FnOnce() -> Result<()>) -> Result<()> {
        let &Staging { ref flags, layout, rank, .. } = self.staging;
        if !(0..layout.ranks).any(|to| self.pattern.sends(rank, to)) {
            return Ok(());
        }
        // This rank needs no flag for itself, since its own stream orders its reads and writes.
        let peers = (0..layout.ranks).filter(|&peer| peer != rank);

        // Any peer may still be reading the slot for an earlier collective, so this waits for all.
        for peer in peers.clone() {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_wait(self.stream, self.slot(rank, peer), SlotState::Empty) }?;
        }
        fill()?;
        for reader in peers.filter(|&peer| self.pattern.sends(rank, peer)) {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_set(self.stream, self.slot(rank, reader), SlotState::Full) }?;
        }
        Ok(())
    }

    /// Waits until the slots of the [senders](Self::senders) are full, has `read` queue its reads, and marks them
    /// empty.
    ///
    /// # Safety
    /// The stream is live, and the staging memory lasts until the queued work is done.
    pub unsafe fn read_slots(&self, read: impl FnOnce() -> Result<()>) -> Result<()> {
        let &Staging { ref flags, rank, .. } = self.staging;
        let sending_peers = self.senders().filter(|&from| from != rank);
        for peer in sending_peers.clone() {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_wait(self.stream, self.slot(peer, rank), SlotState::Full) }?;
        }
        read()?;
        for peer in sending_peers {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_set(self.stream, self.slot(peer, rank), SlotState::Empty) }?;
        }
        Ok(())
    }
}
