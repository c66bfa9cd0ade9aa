//! How a rank's staging memory is divided into slots.
//!
//! ```text
//! | collectives: slot 0 | collectives: slot 1 | first peer: 0, 1 | second peer: 0, 1 | ... |
//! |<------------- first half --------------->|<------- second half, for sends ---------->|
//! ```
//!
//! Slots come in pairs that are used alternately (double buffering), so that a rank can fill one
//! while the other is still being read.
//!
//! A link only carries sends from rank 0, so that rank's memory is one pair of slots, and rank 1 has none.

use std::ops::RangeInclusive;

use rankwise_backend::{Error, ErrorKind, Init, Result};

/// The hint that sets the size of each rank's staging memory.
pub const STAGING_HINT: &str = "staging_mib";
/// The hint that sets that size for the sender of a link.
pub const LINK_STAGING_HINT: &str = "link_staging_mib";
pub const MAX_RANKS: usize = 8;

const DEFAULT_MIB: usize = 256;
/// The default for a group of one rank, which waits for nobody, so that short pieces cost it little.
const SINGLE_RANK_MIB: usize = 16;
/// The default for a link, of which a rank may have many.
const LINK_MIB: usize = 64;
const VALID_MIB: RangeInclusive<usize> = 1..=1 << 20;
/// The alignment of each slot and each part of one. The reduction kernel reads whole vectors.
const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    Collective,
    Transfer,
}

/// A slot in the staging memory of rank `from`, as rank `to` reads it.
///
/// All readers of a collective's slot share its memory, but each has a flag of its own.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub from: usize,
    pub to: usize,
    pub kind: SlotKind,
    /// Which slot of the pair this is: 0 or 1.
    pub parity: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The size of each rank's staging memory.
    pub bytes: usize,
    pub ranks: usize,
    pub is_link: bool,
}

impl Layout {
    pub fn new(init: &Init<'_>) -> Result<Self> {
        let ranks = init.size();
        if ranks > MAX_RANKS {
            let message = format!(
                "cuda-ipc serves up to {MAX_RANKS} ranks, not {ranks}; use nccl, with a GPU for each"
            );
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        // Both hints are checked for every communicator, so that a bad one fails the first group.
        let group_mib = read_mib(init, STAGING_HINT)?;
        let link_mib = read_mib(init, LINK_STAGING_HINT)?;
        let mib = if init.is_link {
            // A group that was made small does not get larger links.
            link_mib.unwrap_or(LINK_MIB.min(group_mib.unwrap_or(LINK_MIB)))
        } else {
            group_mib.unwrap_or(if ranks == 1 { SINGLE_RANK_MIB } else { DEFAULT_MIB })
        };
        Ok(Self { bytes: mib << 20, ranks, is_link: init.is_link })
    }

    /// The hint that sets [`bytes`](Self::bytes).
    pub fn hint(self) -> &'static str {
        if self.is_link { LINK_STAGING_HINT } else { STAGING_HINT }
    }

    /// Whether `rank` has any staging memory.
    pub fn has_memory(self, rank: usize) -> bool {
        !self.is_link || rank == 0
    }

    /// The size of each part when a collective's slot is divided into `parts` equal ones.
    pub fn part_bytes(self, parts: usize) -> usize {
        self.bytes / 4 / parts / ALIGNMENT * ALIGNMENT
    }

    pub fn transfer_slot_bytes(self) -> usize {
        if self.is_link { self.bytes / 2 } else { self.part_bytes(self.ranks - 1) }
    }

    /// Where `slot` starts in the staging memory of its writer.
    pub fn offset(self, slot: Slot) -> usize {
        match slot.kind {
            SlotKind::Collective => slot.parity * self.part_bytes(1),
            SlotKind::Transfer if self.is_link => slot.parity * self.transfer_slot_bytes(),
            SlotKind::Transfer => {
                // The writer has no slots for itself.
                let peer_index = slot.to - usize::from(slot.to > slot.from);
                self.bytes / 2 + (2 * peer_index + slot.parity) * self.transfer_slot_bytes()
            }
        }
    }
}

fn read_mib(init: &Init<'_>, hint: &str) -> Result<Option<usize>> {
    let Some(text) = init.hint(hint) else { return Ok(None) };
    match text.trim().parse() {
        Ok(mib) if VALID_MIB.contains(&mib) => Ok(Some(mib)),
        _ => {
            let message = format!("the hint {hint} is {text:?}; give a number of MiB, such as 64");
            Err(Error::new(ErrorKind::InvalidConfig, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_slots_of(layout: Layout, from: usize) {
        let mut end = 0;
        let mut check_pair = |to, kind, bytes: usize| {
            for parity in 0..2 {
                let start = layout.offset(Slot { from, to, kind, parity });
                assert!(start >= end && start.is_multiple_of(ALIGNMENT) && bytes > 0);
                end = start + bytes;
            }
        };
        check_pair(0, SlotKind::Collective, layout.part_bytes(1));
        for to in (0..layout.ranks).filter(|&to| to != from) {
            check_pair(to, SlotKind::Transfer, layout.transfer_slot_bytes());
        }
        assert!(end <= layout.bytes);
    }

    #[test]
    fn slots_are_aligned_and_do_not_overlap() {
        for ranks in 2..=MAX_RANKS {
            for from in 0..ranks {
                check_slots_of(Layout { bytes: 1 << 20, ranks, is_link: false }, from);
            }
        }
    }
}
