//! The collectives, as pipelined rounds of MPI's nonblocking collectives on bytes.
//!
//! # Safety
//! The unsafe functions here have the conditions that `CommBackend::launch` sets for the `Op` of the
//! same name. In particular, each input is readable and each output is writable, nothing else uses them
//! during the call, and they are disjoint unless they are in that operation's in-place form.

#![allow(clippy::missing_safety_doc, reason = "the module states one contract for all")]

use std::ops::Range;

use rankwise_backend::reduce::Reducer;
use rankwise_backend::{Parts, RawBuffer, ReduceOp, Result};

use crate::pipeline::{Chunking, run_rounds};
use crate::session::{MAX_CHUNK_BYTES, Session};
use crate::staging::{MpiCall, Slot, StagingBuffer, copy_in, copy_out};

/// If all ranks' inputs together have at most this many bytes, an all-reduce gathers them on every rank
/// in one step. That moves more data than two steps do, but has less latency.
const MAX_ONE_STEP_BYTES: usize = 64 << 10;

pub fn barrier(session: &mut Session<'_>) -> Result<()> {
    run_rounds(session, Chunking::SINGLE_ROUND, |_, _| MpiCall::Barrier, |_, _| {})
}

pub unsafe fn broadcast(session: &mut Session<'_>, buffer: RawBuffer, root: usize) -> Result<()> {
    let is_root = session.rank == root;
    let fill = |slot: &mut Slot, range| {
        let chunk = buffer.slice(range);
        slot.data.set_parts([chunk.byte_len()]);
        if is_root {
            // SAFETY: on the root, `buffer` is an input, and so is readable.
            unsafe { copy_in(chunk, slot.data.part(0)) };
        }
        MpiCall::Broadcast { root }
    };
    let drain = |data: &mut StagingBuffer, range| {
        if !is_root {
            // SAFETY: on every other rank, `buffer` is an output, and so is writable.
            unsafe { copy_out(data.part(0), buffer.slice(range)) };
        }
    };
    // A broadcast stages one chunk whatever the group's size, so its chunks never need to shrink.
    run_rounds(session, Chunking::new(buffer.dtype(), buffer.len(), MAX_CHUNK_BYTES), fill, drain)
}

pub unsafe fn all_gather(
    session: &mut Session<'_>,
    input: RawBuffer,
    output: RawBuffer,
    parts: Parts<'_>,
) -> Result<()> {
    let Session { rank, size, chunk_bytes, .. } = *session;
    let fill = |slot: &mut Slot, range: Range<usize>| {
        slot.data.set_parts(chunks_by_rank(output, parts, size, &range).map(RawBuffer::byte_len));
        // SAFETY: `input` is readable. In place it is part of `output`, but `drain` skips that part.
        unsafe { copy_in(input.slice(range), slot.data.part(rank)) };
        MpiCall::AllGather
    };
    let is_in_place = input.ptr() == parts.of(output, rank).ptr();
    let drain = |data: &mut StagingBuffer, range| {
        for (sender, chunk) in chunks_by_rank(output, parts, size, &range).enumerate() {
            if sender != rank || !is_in_place {
                // SAFETY: `output` is writable, and the source is staging memory.
                unsafe { copy_out(data.part(sender), chunk) };
            }
        }
    };
    run_rounds(session, Chunking::new(input.dtype(), parts.longest(), chunk_bytes), fill, drain)
}

/// This backend lists only the even all-to-all, so `parts` divides both buffers.
pub unsafe fn all_to_all(
    session: &mut Session<'_>,
    input: RawBuffer,
    output: RawBuffer,
    parts: Parts<'_>,
) -> Result<()> {
    let Session { rank, size, .. } = *session;
    let drain = |data: &mut StagingBuffer, range: Range<usize>| {
        // SAFETY: `input` is readable, and nothing writes it, since an all-to-all is never in place.
        let own_chunk = unsafe { parts.of(input, rank).slice(range.clone()).as_bytes() };
        for (sender, chunk) in chunks_by_rank(output, parts, size, &range).enumerate() {
            let source = if sender == rank { own_chunk } else { data.part(sender) };
            // SAFETY: `output` is writable, and overlaps neither `input` nor staging memory.
            unsafe { copy_out(source, chunk) };
        }
    };
    // SAFETY: `input` is readable, and `drain` writes only to `output`.
    unsafe { exchange_parts(session, input, parts, drain) }
}

/// Each rank sends every part to its owner, which reduces the copies that it receives.
pub unsafe fn reduce_scatter(
    session: &mut Session<'_>,
    input: RawBuffer,
    output: RawBuffer,
    parts: Parts<'_>,
    op: ReduceOp,
) -> Result<()> {
    let mut reduction = Reduction::new(session, parts.of(input, session.rank), output, op)?;
    // SAFETY: `output` is writable, and is this rank's part of `input` or disjoint from it. That part is
    // never sent, and each peer's chunk of it is as long as ours.
    unsafe { exchange_parts(session, input, parts, |data, range| reduction.run(data, range)) }
}

pub unsafe fn all_reduce(
    session: &mut Session<'_>,
    input: RawBuffer,
    output: RawBuffer,
    op: ReduceOp,
) -> Result<()> {
    // With two ranks, both ways move the same amount of data.
    let is_small = input.byte_len().saturating_mul(session.size) <= MAX_ONE_STEP_BYTES;
    if is_small || session.size <= 2 {
        // SAFETY: this function has the conditions of an all-reduce, which the caller meets.
        unsafe { all_reduce_in_one_step(session, input, output, op) }
    } else {
        // SAFETY: this function has the conditions of an all-reduce, which the caller meets.
        unsafe { all_reduce_in_two_steps(session, input, output, op) }
    }
}

/// Every rank gathers all inputs, and reduces them itself.
unsafe fn all_reduce_in_one_step(
    session: &mut Session<'_>,
    input: RawBuffer,
    output: RawBuffer,
    op: ReduceOp,
) -> Result<()> {
    let Session { rank, size, chunk_bytes, .. } = *session;
    let fill = |slot: &mut Slot, range| {
        let chunk = input.slice(range);
        slot.data.set_parts(std::iter::repeat_n(chunk.byte_len(), size));
        // SAFETY: `input` is readable. In place, a chunk is overwritten only after it has been copied.
        unsafe { copy_in(chunk, slot.data.part(rank)) };
        MpiCall::AllGather
    };
    let mut reduction = Reduction::new(session, input, output, op)?;
    // SAFETY: `output` is writable, and is `input` or disjoint from it. `fill` made every rank's part
    // as long as the chunk.
    let drain = |data: &mut StagingBuffer, range| unsafe { reduction.run(data, range) };
    run_rounds(session, Chunking::new(input.dtype(), input.len(), chunk_bytes), fill, drain)
}

/// A reduce-scatter into this rank's share of `output`, and then an all-gather of the shares.
unsafe fn all_reduce_in_two_steps(
    session: &mut Session<'_>,
    input: RawBuffer,
    output: RawBuffer,
    op: ReduceOp,
) -> Result<()> {
    let base_count = input.len() / session.size;
    let remainder = input.len() % session.size;
    let counts: Vec<_> =
        (0..session.size).map(|rank| base_count + usize::from(rank < remainder)).collect();
    let parts = Parts::Uneven(&counts);
    let own_share = parts.of(output, session.rank);
    // SAFETY: `output` is `input` or disjoint from it, so `own_share` is this rank's part of `input` or
    // disjoint from it. For the all-gather, `own_share` is the in-place form.
    unsafe {
        reduce_scatter(session, input, own_share, parts, op)?;
        all_gather(session, own_share, output, parts)
    }
}

/// Sends each other rank its part of `input`, and passes what they send back to `drain`. This rank's
/// own part is not staged, so `drain` reads it from `input`.
///
/// # Safety
/// `input` is readable, and nothing writes to the other ranks' parts of it.
unsafe fn exchange_parts(
    session: &mut Session<'_>,
    input: RawBuffer,
    parts: Parts<'_>,
    drain: impl FnMut(&mut StagingBuffer, Range<usize>),
) -> Result<()> {
    let Session { rank, size, chunk_bytes, .. } = *session;
    let staged_len =
        |peer: usize, chunk: RawBuffer| if peer == rank { 0 } else { chunk.byte_len() };
    let fill = |slot: &mut Slot, range: Range<usize>| {
        // Every peer sends us its copy of our own chunk.
        let own_chunk = parts.of(input, rank).slice(range.clone());
        slot.data.set_parts((0..size).map(|peer| staged_len(peer, own_chunk)));

        let chunks = || chunks_by_rank(input, parts, size, &range).enumerate();
        slot.outgoing.set_parts(chunks().map(|(peer, chunk)| staged_len(peer, chunk)));
        for (peer, chunk) in chunks() {
            if peer != rank {
                // SAFETY: the caller promises that a peer's part of `input` is readable and unchanging.
                unsafe { copy_in(chunk, slot.outgoing.part(peer)) };
            }
        }
        MpiCall::AllToAll
    };
    run_rounds(session, Chunking::new(input.dtype(), parts.longest(), chunk_bytes), fill, drain)
}

/// Reduces the chunks that the other ranks have sent with this rank's own, in rank order.
struct Reduction {
    reducer: Reducer,
    rank: usize,
    /// This rank's operand, which is read from the user's buffer.
    own: RawBuffer,
    output: RawBuffer,
    /// The address of each rank's chunk. It is a field so that a round need not allocate.
    sources: Vec<*const u8>,
}

impl Reduction {
    fn new(session: &Session<'_>, own: RawBuffer, output: RawBuffer, op: ReduceOp) -> Result<Self> {
        let reducer = Reducer::new(own.dtype(), op)?;
        let sources = vec![std::ptr::null(); session.size];
        Ok(Self { reducer, rank: session.rank, own, output, sources })
    }

    /// # Safety
    /// `own` is readable, and `output` is writable and is `own` or disjoint from it. Every other rank's
    /// part of `data` is as long as `range` of `output`.
    unsafe fn run(&mut self, data: &mut StagingBuffer, range: Range<usize>) {
        let own = self.own.slice(range.clone());
        let output = self.output.slice(range);
        for (sender, source) in self.sources.iter_mut().enumerate() {
            *source = if sender == self.rank { own.ptr() } else { data.part(sender).as_ptr() };
        }
        // SAFETY: the caller promises that every source is as long as `output`, and that `output` is
        // one of them or disjoint from all.
        unsafe { self.reducer.run(&self.sources, &[output.ptr()], output.len()) };
    }
}

/// For each rank in order, the elements `range` of its part of `buffer`. A short part gives fewer
/// elements, or none.
fn chunks_by_rank(
    buffer: RawBuffer,
    parts: Parts<'_>,
    size: usize,
    range: &Range<usize>,
) -> impl Iterator<Item = RawBuffer> {
    parts.split(buffer, size).map(|part| part.slice(range.clone()))
}
