//! One launch's use of a communicator: starting MPI's nonblocking calls, and waiting for them.

use std::time::Instant;

use parking_lot::MappedMutexGuard;
use rankwise_backend::{Deadline, Result};

use crate::comm::{Comm, Resources};
use crate::staging::{MpiCall, Request, Slot};
use crate::timeouts::{SLEEP_INTERVAL, SPIN_TIMEOUT, YIELD_TIMEOUT};

/// The most bytes that go to or from one rank in one call. Each chunk costs a handshake, which favours
/// long ones, but a longer one than this leaves the cache between its two copies.
pub const MAX_CHUNK_BYTES: usize = 1 << 20;
const MIN_CHUNK_BYTES: usize = 4 << 10;
/// Chunks shrink in a large group, so that one chunk for every rank fits in this many bytes.
const TARGET_ROUND_BYTES: usize = 32 << 20;
/// A wait polls MPI this many times between checks of its deadline, which cost a read of the clock.
const POLLS_PER_DEADLINE_CHECK: u32 = 16;

/// A communicator that is locked for one launch, and that launch's deadline.
pub struct Session<'a> {
    pub rank: usize,
    pub size: usize,
    /// How many bytes go to or from one rank in one call.
    pub chunk_bytes: usize,
    comm: &'a Comm,
    resources: MappedMutexGuard<'a, Resources>,
    deadline: &'a Deadline<'a>,
}

impl<'a> Session<'a> {
    pub fn begin(comm: &'a Comm, deadline: &'a Deadline<'a>) -> Result<Self> {
        let resources = comm.lock()?;
        let size = comm.size();
        // This is a power of two, so a chunk holds a whole number of elements of any type.
        let chunk_bytes =
            (TARGET_ROUND_BYTES / size.next_power_of_two()).clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES);
        Ok(Self { rank: comm.rank(), size, chunk_bytes, comm, resources, deadline })
    }

    /// Takes a free slot, has `fill` prepare it, and starts the call that `fill` returns.
    pub fn start(&mut self, fill: impl FnOnce(&mut Slot) -> MpiCall) -> Result<Request> {
        let mut slot = self.resources.free_slots.pop().unwrap_or_default();
        let call = fill(&mut slot);
        // SAFETY: `begin` found MPI not finalized, and `size` is the size of this handle's communicator.
        unsafe { slot.start(call, &self.resources.handle, self.size) }
    }

    /// Keeps the slot of a completed request for a later one.
    pub fn recycle(&mut self, slot: Slot) {
        self.resources.free_slots.push(slot);
    }

    /// Repeats `poll` until it gives a value, the communicator is aborted or the deadline passes.
    pub fn wait<T>(&self, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut waiting_since = None;
        loop {
            for _ in 0..POLLS_PER_DEADLINE_CHECK {
                if let Some(value) = poll()? {
                    return Ok(value);
                }
            }
            self.comm.check_not_aborted()?;
            self.deadline.check()?;
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= YIELD_TIMEOUT {
                std::thread::sleep(SLEEP_INTERVAL);
            } else if waited >= SPIN_TIMEOUT {
                std::thread::yield_now();
            }
        }
    }
}
