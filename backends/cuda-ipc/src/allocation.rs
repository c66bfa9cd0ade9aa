//! Registered memory: a buffer of each rank, which all the ranks have mapped.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use rankwise_backend::{Error, ErrorKind, Result};

use crate::background::drop_in_background;
use crate::directory::{Entry, MAX_ALLOCATIONS};
use crate::driver::{Gpu, VECTOR_BYTES};
use crate::poll::{poll_for, poll_until};
use crate::shared_memory::SharedMemory;
use crate::staging::Staging;
use crate::sync_flags::SyncFlags;

/// Staging a shorter buffer takes next to no time, so it is not worth a mapping in every process.
pub const MIN_REGISTERED_BYTES: usize = 256 << 10;

/// It may outlive its communicator. Drop it only once this rank's work on it is done.
pub struct Allocation {
    /// `drop` moves this to another thread.
    parts: ManuallyDrop<Parts>,
    /// The size of each rank's buffer, padded for the reduction kernel. One more vector follows it.
    padded_bytes: usize,
}

/// Dropping it unmaps the peers' buffers, waits until they have unmapped this rank's, and frees that.
struct Parts {
    gpu: &'static Gpu,
    flags: Arc<SyncFlags>,
    memory: SharedMemory,
    own_entry: Entry,
    joined_entries: Vec<Entry>,
}

impl Allocation {
    /// Makes the communicator's allocation `number`, together with the other ranks. A wait for them ends
    /// when `check` fails.
    pub fn new(
        staging: &Staging,
        number: u64,
        bytes: usize,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Self> {
        let &Staging { gpu, ref flags, rank, layout, .. } = staging;
        let directory = flags.directory();
        let own_entry = directory.claim_entry(rank).ok_or_else(too_many_allocations)?;
        let mut allocation = Self {
            parts: ManuallyDrop::new(Parts {
                gpu,
                flags: Arc::clone(flags),
                memory: SharedMemory::new(gpu, staging.processes().clone()),
                own_entry,
                joined_entries: Vec::new(),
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
    }
}

fn wait_for<T>(check: &dyn Fn() -> Result<()>, attempt: impl Fn() -> Option<T>) -> Result<T> {
    poll_for(|| match attempt() {
        Some(value) => Some(Ok(value)),
        None => check().err().map(Err),
    })
}

fn too_many_allocations() -> Error {
    let message = format!(
        "cuda-ipc holds up to {MAX_ALLOCATIONS} registered buffers for a group; drop some, or use larger ones"
    );
    Error::new(ErrorKind::InvalidArgument, message)
}
