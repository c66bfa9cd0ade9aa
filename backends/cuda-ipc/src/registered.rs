//! An all-reduce on registered memory, which stages nothing.
//!
//! One rank reduces all the buffers into its own, and copies the result into the others. If each rank did a
//! share, they would have to meet twice, and so the GPU would switch between their contexts more often. The
//! ranks take turns at reducing: the one that has just done so is the first to go on, and so is usually not
//! the last to arrive at the next call.

use std::sync::{Arc, Weak};

use rankwise_backend::{Op, RawBuffer, ReduceOp, Result, Stream};

use crate::allocation::Allocation;
use crate::driver::DeviceCopy;
use crate::staging::Staging;
use crate::sync_flags::{Guarded, SlotState};

/// A communicator's registered memory.
#[derive(Default)]
pub struct Registered {
    allocations: Vec<Weak<Allocation>>,
    /// How many allocations there have been.
    count: u64,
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
    /// All ranks call this together. A wait for the others ends when `check` fails.
    pub fn allocate(
        &mut self,
        staging: &Staging,
        bytes: usize,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<Arc<Allocation>> {
        self.count += 1;
        let allocation = Arc::new(Allocation::new(staging, self.count, bytes, check)?);
        self.allocations.retain(|earlier| earlier.strong_count() > 0);
        self.allocations.push(Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// Gives `None` if `op` has to be staged. Otherwise the caller must queue the result.
    pub fn plan(&mut self, staging: &Staging, op: &Op<'_>) -> Option<DirectAllReduce> {
        let &Op::AllReduce { input, output: buffer, op } = op else { return None };
        // Only its own rank knows the factor of a buffer in a pre-multiplied sum.
        if input.ptr() != buffer.ptr() || op == ReduceOp::PreMulSum {
            return None;
        }
        let mut allocations = self.allocations.iter().filter_map(Weak::upgrade);
        let allocation =
            allocations.find(|one| one.buffer_address(staging.rank) == buffer.ptr())?;
        let reducer = self.next_reducer;
        self.next_reducer = (reducer + 1) % staging.layout.ranks;
        Some(DirectAllReduce { allocation, buffer, op, reducer })
    }
}

impl DirectAllReduce {
    /// # Safety
    /// The stream is live, and is ordered after the communicator's previous launch. The buffer lies within the
    /// allocation, which lasts until the queued work is done, as `staging` does.
    pub unsafe fn enqueue(&self, staging: &Staging, stream: Stream) -> Result<()> {
        let &Staging { ref flags, rank, layout, .. } = staging;
        let flag_of = |owner| Guarded::RegisteredBuffer { owner, reducer: self.reducer };
        // SAFETY: the stream is live, and the flags last as long as `staging`. The buffers are reduced only while
        // each peer's flag is full, and so while that peer's stream waits for it to be empty.
        unsafe {
            if rank != self.reducer {
                flags.stream_set(stream, flag_of(rank), SlotState::Full)?;
                return flags.stream_wait(stream, flag_of(rank), SlotState::Empty);
            }
            let peers = (0..layout.ranks).filter(|&peer| peer != rank);
            for peer in peers.clone() {
                flags.stream_wait(stream, flag_of(peer), SlotState::Full)?;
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
        let is_aborted = allocation.scratch_word_address();
        let read_abort = DeviceCopy {
            to: is_aborted,
            from: flags.abort_word_address(),
            bytes: size_of::<u64>(),
        };
        // SAFETY: both words are aligned, and last until the copy is done.
        unsafe { gpu.copy_all(stream, &[read_abort]) }?;

        let sources = (0..layout.ranks).map(|from| allocation.buffer_address(from));
        // SAFETY: all ranks' buffers are aligned, padded and of one size, and their owners keep them while this rank
        // has the allocation. Each thread reads its elements before it writes them.
        unsafe { gpu.reduce(stream, *buffer, sources, *op) }?;
        for peer in (0..layout.ranks).filter(|&peer| peer != rank) {
            let to = allocation.buffer_address(peer);
            let copy = DeviceCopy { to, from: buffer.ptr(), bytes: buffer.byte_len() };
            // SAFETY: as above, the two buffers last and are long enough. They are separate allocations.
            unsafe { gpu.copy_unless(stream, copy, is_aborted) }?;
        }
        Ok(())
    }
}
