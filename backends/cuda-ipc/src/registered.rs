//! An all-reduce on registered memory, which stages nothing.
//!
//! One rank reduces all the buffers into its own, and copies the result into the others. If each rank did a
//! share, they would synchronise twice, and the GPU would switch between their contexts more often. The ranks
//! take turns at reducing, which saves further switches when calls follow one another.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Instant;

use rankwise_backend::{Op, RawBuffer, ReduceOp, Result, Stream};

use crate::allocation::Allocation;
use crate::directory::MAX_ALLOCATIONS;
use crate::driver::DeviceCopy;
use crate::poll::poll_until;
use crate::staging::Staging;
use crate::sync_flags::{Guarded, SlotState};
use crate::timeouts::FREE_TIMEOUT;

/// Staging a shorter buffer takes next to no time, so it is not worth a mapping in every process.
const MIN_REGISTERED_BYTES: usize = 256 << 10;

/// A communicator's registered memory.
#[derive(Default)]
pub struct Registered {
    allocations: Vec<Weak<Allocation>>,
    /// How many allocations there have been.
    count: u64,
    /// How many this rank has yet to free. That happens in the background, some time after a drop.
    unfreed_count: Arc<AtomicUsize>,
    /// The rank that reduces next.
    next_reducer: usize,
}

/// An all-reduce in place, of a buffer at the start of an allocation.
pub struct DirectAllReduce {
    allocation: Arc<Allocation>,
    buffer: RawBuffer,
    op: ReduceOp,
    reducer: usize,
}

impl Registered {
    /// All ranks call this together. A wait for the others ends when `check` fails. Gives `None` on all
    /// ranks if the buffer is to be an ordinary one.
    pub fn allocate(
        &mut self,
        staging: &Staging,
        bytes: usize,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Option<Arc<Allocation>>> {
        // The members drop their allocations in one order, so all have the same number left.
        self.allocations.retain(|earlier| earlier.strong_count() > 0);
        let live_count = self.allocations.len();
        let start = Instant::now();
        poll_until(|| {
            self.unfreed_count.load(SeqCst) <= live_count || start.elapsed() >= FREE_TIMEOUT
        });
        if bytes < MIN_REGISTERED_BYTES
            || staging.layout.ranks == 1
            || live_count == MAX_ALLOCATIONS
        {
            return Ok(None);
        }
        self.count += 1;
        let allocation =
            Arc::new(Allocation::new(staging, self.count, bytes, &self.unfreed_count, check)?);
        self.allocations.push(Arc::downgrade(&allocation));
        Ok(Some(allocation))
    }

    /// Gives `None` if `op` has to be staged. Otherwise the caller must queue the result.
    pub fn plan(&mut self, staging: &Staging, op: &Op<'_>) -> Option<DirectAllReduce> {
        let &Op::AllReduce { input, output: buffer, op } = op else { return None };
        // Ranks need not agree on where an empty buffer is from. In a pre-multiplied sum, only a buffer's own rank
        // knows its factor.
        if input.ptr() != buffer.ptr() || buffer.is_empty() || op == ReduceOp::PreMulSum {
            return None;
        }
        let mut allocations = self.allocations.iter().filter_map(Weak::upgrade);
        let allocation = allocations.find(|one| one.starts_with(buffer))?;
        let reducer = self.next_reducer;
        self.next_reducer = (reducer + 1) % staging.layout.ranks;
        Some(DirectAllReduce { allocation, buffer, op, reducer })
    }
}

impl DirectAllReduce {
    /// # Safety
    /// The stream is live, and is ordered after the communicator's previous launch. The allocation and `staging`
    /// last until the queued work is done.
    pub unsafe fn enqueue(&self, staging: &Staging, stream: Stream) -> Result<()> {
        let &Staging { ref flags, rank, layout, .. } = staging;
        let flag_of = |owner| Guarded::RegisteredBuffer(self.allocation.entry(owner));
        let lent = SlotState::LentTo(self.reducer);
        // SAFETY: the stream is live, and the flags last as long as `staging`. The buffers are reduced only while
        // each peer has lent its own, and so while that peer's stream waits for it to be empty.
        unsafe {
            if rank != self.reducer {
                flags.stream_set(stream, flag_of(rank), lent)?;
                return flags.stream_wait(stream, flag_of(rank), SlotState::Empty);
            }
            let peers = (0..layout.ranks).filter(|&peer| peer != rank);
            for peer in peers.clone() {
                flags.stream_wait(stream, flag_of(peer), lent)?;
            }
            self.reduce_and_share(staging, stream)?;
            for peer in peers {
                flags.stream_set(stream, flag_of(peer), SlotState::Empty)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue). The stream has waited until all peers are in this call, or for an abort.
    unsafe fn reduce_and_share(&self, staging: &Staging, stream: Stream) -> Result<()> {
        let &Staging { gpu, ref flags, rank, layout, .. } = staging;
        let Self { allocation, buffer, op, .. } = self;
        // After an abort a peer may never have made this call, so its buffer must be left alone. The word that
        // says so is copied to the GPU first, since every thread of the kernel reads it.
        let is_cancelled = allocation.scratch_word_address();
        let read_word = DeviceCopy {
            to: is_cancelled,
            from: flags.cancel_word_address(),
            bytes: size_of::<u64>(),
        };
        // SAFETY: both words are aligned, and last until the copy is done.
        unsafe { gpu.copy_all(stream, &[read_word]) }?;

        let sources = (0..layout.ranks).map(|from| allocation.buffer_address(from));
        // SAFETY: all ranks' buffers are aligned, padded and of one size, and their owners keep them while this rank
        // has the allocation. Each thread reads its elements before it writes them.
        unsafe { gpu.reduce(stream, *buffer, sources, *op) }?;
        for peer in (0..layout.ranks).filter(|&peer| peer != rank) {
            let to = allocation.buffer_address(peer);
            let copy = DeviceCopy { to, from: buffer.ptr(), bytes: buffer.byte_len() };
            // SAFETY: as above, the two buffers last and are long enough. They are separate allocations.
            unsafe { gpu.copy_unless(stream, copy, is_cancelled) }?;
        }
        Ok(())
    }
}
