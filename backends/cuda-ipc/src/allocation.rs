//! Registered memory: a buffer of each rank, which all the ranks have mapped.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rankwise_backend::{RawBuffer, Result};

use crate::background::drop_in_background;
use crate::directory::Entry;
use crate::driver::{Gpu, VECTOR_BYTES};
use crate::poll::{poll_for, poll_until};
use crate::shared_memory::SharedMemory;
use crate::staging::Staging;
use crate::sync_flags::SyncFlags;

/// One call's memory, which may outlive its communicator. Drop it only once this rank's work on it is done.
pub struct Allocation {
    /// `drop` moves this to another thread.
    parts: ManuallyDrop<Parts>,
    /// The size of each rank's buffer, padded for the reduction kernel. One more vector follows it.
    padded_bytes: usize,
}

/// Dropping this unmaps the peers' buffers, waits until they have unmapped this rank's, and frees that.
struct Parts {
    gpu: &'static Gpu,
    flags: Arc<SyncFlags>,
    memory: SharedMemory,
    own_entry: Entry,
    /// Indexed by rank. It is incomplete after a failed setup.
    joined_entries: Vec<Entry>,
    /// How many of the communicator's allocations this rank has yet to free, this one included.
    unfreed_count: Arc<AtomicUsize>,
}

impl Allocation {
    /// Makes the communicator's allocation `number`, together with the other ranks. A wait for them ends
    /// when `check` fails.
    pub fn new(
        staging: &Staging,
        number: u64,
        bytes: usize,
        unfreed_count: &Arc<AtomicUsize>,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let &Staging { gpu, ref flags, rank, layout, .. } = staging;
        let directory = flags.directory();
        let own_entry = wait_for(check, || directory.claim_entry(rank))?;
        unfreed_count.fetch_add(1, SeqCst);
        let mut allocation = Self {
            parts: ManuallyDrop::new(Parts {
                gpu,
                flags: Arc::clone(flags),
                memory: SharedMemory::new(gpu, staging.processes().clone()),
                own_entry,
                joined_entries: Vec::new(),
                unfreed_count: Arc::clone(unfreed_count),
            }),
            padded_bytes: bytes.next_multiple_of(VECTOR_BYTES),
        };
        let total_bytes = allocation.padded_bytes + VECTOR_BYTES;
        let parts = &mut *allocation.parts;
        let exported = parts.memory.allocate(total_bytes, "registered memory")?;
        directory.announce(number, own_entry, &exported);

        for owner in 0..layout.ranks {
            let part = wait_for(check, || directory.join(number, owner, rank))?;
            parts.joined_entries.push(part.entry);
            parts.memory.map_next(part.memory)?;
        }
        directory.set_mapped(number, rank);
        for peer in 0..layout.ranks {
            wait_for(check, || directory.has_mapped(number, peer).then_some(()))?;
        }
        Ok(allocation)
    }

    /// The address of the buffer of `rank` in this process.
    pub fn buffer_address(&self, rank: usize) -> *mut u8 {
        self.parts.memory.address(rank, 0)
    }

    pub fn entry(&self, rank: usize) -> Entry {
        self.parts.joined_entries[rank]
    }

    /// Whether `buffer` begins where this rank's buffer does, and lies within it.
    pub fn starts_with(&self, buffer: RawBuffer) -> bool {
        buffer.ptr() == self.buffer_address(self.parts.memory.processes.own_rank)
            && buffer.byte_len() <= self.padded_bytes
    }

    /// The address of an aligned word after this rank's buffer, which only this rank's operations use.
    pub fn scratch_word_address(&self) -> *mut u8 {
        let memory = &self.parts.memory;
        memory.address(memory.processes.own_rank, self.padded_bytes)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the field is not used again, and has no destructor of its own.
        drop_in_background(unsafe { ManuallyDrop::take(&mut self.parts) });
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.gpu.relax_capture_mode();
        let directory = self.flags.directory();
        // SAFETY: an allocation is dropped only once this rank's work on it is done.
        unsafe { self.memory.unmap_peers() };
        let processes = &self.memory.processes;
        for &entry in &self.joined_entries {
            directory.leave(entry, processes.own_rank);
        }
        poll_until(|| directory.try_free(self.own_entry, |peer| processes.has_exited(peer)));
        // SAFETY: every other user has unmapped the memory or has exited, and no rank can join a free entry.
        unsafe { self.memory.free_own_part() };
        self.unfreed_count.fetch_sub(1, SeqCst);
    }
}

fn wait_for<T>(check: &dyn Fn() -> Result<()>, attempt: impl Fn() -> Option<T>) -> Result<T> {
    poll_for(|| match attempt() {
        Some(value) => Some(Ok(value)),
        None => check().err().map(Err),
    })
}
