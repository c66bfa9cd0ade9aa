//! What the ranks tell each other about their registered memory. It lies in the host memory that they share.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use crate::driver::IpcHandle;
use crate::layout::MAX_RANKS;
use crate::shared_memory::ExportedMemory;

/// The most registered buffers that a rank can have on one communicator at a time.
pub const MAX_ALLOCATIONS: usize = 1024;

const _: () = assert!(MAX_RANKS <= u8::BITS as usize);

/// All zeros is its first state. A communicator's allocations count from 1, alike on all ranks.
#[repr(C)]
pub struct Directory {
    /// Each rank's newest allocation.
    newest: [Announcement; MAX_RANKS],
    /// For each rank, the number of the last allocation of which it has mapped all parts.
    mapped_number: [AtomicU64; MAX_RANKS],
    /// For each [`Entry`], a bit for each rank that uses the memory. An entry with none is free.
    users: [[AtomicU8; MAX_ALLOCATIONS]; MAX_RANKS],
}

#[repr(C)]
struct Announcement {
    /// It is written last, and says that the other fields are valid.
    number: AtomicU64,
    entry_index: AtomicUsize,
    address: AtomicU64,
    ipc_handle: [AtomicU8; size_of::<IpcHandle>()],
}

/// Names one rank's part of an allocation.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub owner: usize,
    pub index: usize,
}

pub struct AnnouncedPart {
    pub entry: Entry,
    pub memory: ExportedMemory,
}

impl Directory {
    fn users_of(&self, entry: Entry) -> &AtomicU8 {
        &self.users[entry.owner][entry.index]
    }

    /// Takes a free entry, whose first user is `owner`.
    pub fn claim_entry(&self, owner: usize) -> Option<Entry> {
        let claim =
            |users: &AtomicU8| users.compare_exchange(0, 1 << owner, SeqCst, SeqCst).is_ok();
        Some(Entry { owner, index: self.users[owner].iter().position(claim)? })
    }

    /// This replaces the owner's previous announcement, so all ranks must have mapped that one.
    pub fn announce(&self, number: u64, entry: Entry, memory: &ExportedMemory) {
        let announcement = &self.newest[entry.owner];
        announcement.entry_index.store(entry.index, SeqCst);
        announcement.address.store(memory.address, SeqCst);
        for (shared, &byte) in announcement.ipc_handle.iter().zip(&memory.ipc_handle) {
            shared.store(byte, SeqCst);
        }
        announcement.number.store(number, SeqCst);
    }

    /// Makes `rank` a user of the part that `owner` has in allocation `number`. Gives `None` if that is not
    /// announced yet, or if its owner has failed and freed it.
    pub fn join(&self, number: u64, owner: usize, rank: usize) -> Option<AnnouncedPart> {
        let announcement = &self.newest[owner];
        if announcement.number.load(SeqCst) != number {
            return None;
        }
        let entry = Entry { owner, index: announcement.entry_index.load(SeqCst) };
        let add_rank = |users: u8| (users != 0).then_some(users | 1 << rank);
        self.users_of(entry).fetch_update(SeqCst, SeqCst, add_rank).ok()?;
        let memory = ExportedMemory {
            address: announcement.address.load(SeqCst),
            ipc_handle: announcement.ipc_handle.iter().map(|byte| byte.load(SeqCst)).collect(),
        };
        Some(AnnouncedPart { entry, memory })
    }

    pub fn set_mapped(&self, number: u64, rank: usize) {
        self.mapped_number[rank].store(number, SeqCst);
    }

    pub fn has_mapped(&self, number: u64, rank: usize) -> bool {
        self.mapped_number[rank].load(SeqCst) >= number
    }

    /// The opposite of [`join`](Self::join). The owner itself stays a user until it frees the entry.
    pub fn leave(&self, entry: Entry, rank: usize) {
        if rank != entry.owner {
            self.users_of(entry).fetch_and(!(1 << rank), SeqCst);
        }
    }

    /// Frees the entry and returns true, unless it has a user besides its owner that has not exited.
    pub fn try_free(&self, entry: Entry, has_exited: impl Fn(usize) -> bool) -> bool {
        let is_unused = |users: u8| {
            let mut peers = (0..MAX_RANKS).filter(|&rank| rank != entry.owner);
            peers.all(|peer| users & 1 << peer == 0 || has_exited(peer))
        };
        let clear = |users| is_unused(users).then_some(0);
        self.users_of(entry).fetch_update(SeqCst, SeqCst, clear).is_ok()
    }
}
