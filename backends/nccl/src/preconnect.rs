//! Makes NCCL connect while a communicator is made, for the hint `preconnect`.
//!
//! NCCL connects each pair of ranks at its first transfer and, from 2.22, each algorithm at its first
//! collective. That blocks the host until the peers take part. NCCL has no call that only connects, so
//! this runs operations on scratch memory.

use std::sync::atomic::{AtomicBool, Ordering};

use rankwise_backend::{
    DType, Deadline, DeviceRuntime, Direction, Error, ErrorKind, Launch, Op, Parts, RawBuffer,
    ReduceOp, Result, Stream, Transfer,
};

use crate::handle::{CommHandle, Entered};
use crate::hints::Preconnect;
use crate::launch::enqueue;
use crate::timeouts::TEARDOWN_POLL_INTERVAL;

/// The number of `f32`s in the largest operation, which is 64 MiB. NCCL picks its algorithm by size.
const MAX_LEN: usize = 1 << 24;
/// Each operation is this many times as long as the one before.
const LEN_FACTOR: usize = 8;

/// Runs the operations and waits for them. After an error the scratch memory and the stream are leaked,
/// since queued kernels may still use them.
pub fn preconnect(
    comm: &CommHandle,
    rank: usize,
    what: Preconnect,
    is_abandoned: &AtomicBool,
) -> Result<()> {
    let device = comm.context.device.as_ref();
    let entered = comm.enter()?;
    let stream = device.create_stream()?;
    // SAFETY: the stream was just made.
    let memory = unsafe { device.allocate(MAX_LEN * size_of::<f32>(), stream) }?;
    let scratch = RawBuffer::new(memory, MAX_LEN, DType::F32);
    let no_deadline = Deadline::new(None);
    let run = |op: Op<'_>| {
        // SAFETY: all ranks make the same calls, in NCCL's in-place forms. The buffers lie within the
        // scratch memory, which is freed only after the stream has finished.
        unsafe { enqueue(&entered, &Launch::new(&op, 0, 0, &no_deadline, stream)) }
    };
    run_collectives(&entered, rank, scratch, &run)?;
    if what == Preconnect::All {
        run(Op::Transfers(&transfers_with_all(&entered, rank, scratch)))?;
    }
    // SAFETY: the stream is live, and only its queued work uses the memory.
    unsafe {
        wait_for_stream(device, stream, is_abandoned)?;
        device.free(memory, stream)?;
        device.destroy_stream(stream);
    }
    Ok(())
}

fn run_collectives(
    comm: &Entered<'_>,
    rank: usize,
    scratch: RawBuffer,
    run: &dyn Fn(Op<'_>) -> Result<()>,
) -> Result<()> {
    // A broadcast always takes the ring.
    run(Op::Broadcast { buffer: scratch.slice(0..1), root: 0 })?;
    let mut len = 1;
    while len <= MAX_LEN {
        let whole = scratch.slice(0..len);
        // NVLS and SHARP have `Sum` but not `Prod`, so the two may get different algorithms.
        for op in [ReduceOp::Sum, ReduceOp::Prod] {
            run(Op::AllReduce { input: whole, output: whole, op })?;
        }
        let part_len = len / comm.size();
        let all_parts = scratch.slice(0..part_len * comm.size());
        let own_part = scratch.slice(rank * part_len..(rank + 1) * part_len);
        let parts = Parts::Even(part_len);
        run(Op::AllGather { input: own_part, output: all_parts, parts })?;
        run(Op::ReduceScatter { input: all_parts, output: own_part, parts, op: ReduceOp::Sum })?;
        len *= LEN_FACTOR;
    }
    Ok(())
}

/// A send to each other rank and a receive from it, each of one element.
fn transfers_with_all(comm: &Entered<'_>, rank: usize, scratch: RawBuffer) -> Vec<Transfer> {
    let mut transfers = Vec::new();
    for peer in (0..comm.size()).filter(|&peer| peer != rank) {
        transfers.push(Transfer::new(Direction::Send, peer, scratch.slice(rank..rank + 1), 0));
        transfers.push(Transfer::new(Direction::Recv, peer, scratch.slice(peer..peer + 1), 0));
    }
    transfers
}

/// # Safety
/// `stream` is a live stream of `device`.
unsafe fn wait_for_stream(
    device: &dyn DeviceRuntime,
    stream: Stream,
    is_abandoned: &AtomicBool,
) -> Result<()> {
    let event = device.create_event()?;
    let wait = || {
        // SAFETY: the event and the stream are live.
        unsafe { device.record(event, stream) }?;
        // SAFETY: the event is live.
        while !unsafe { device.is_done(event) }? {
            if is_abandoned.load(Ordering::Relaxed) {
                return Err(Error::new(ErrorKind::Aborted, "preconnect was aborted"));
            }
            std::thread::sleep(TEARDOWN_POLL_INTERVAL);
        }
        Ok(())
    };
    let result = wait();
    // SAFETY: the event is live, and is not used again.
    unsafe { device.destroy_event(event) };
    result
}
