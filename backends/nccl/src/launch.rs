//! Turns an operation into NCCL calls. This is the hot path.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use nccl_sys::{cudaStream_t, ncclResult_t};
use rankwise_backend::{
    Direction, Error, Launch, Op, Parts, RawBuffer, ReduceOp, Result, Transfer,
};

use crate::handle::Entered;
use crate::reductions::{Operator, data_type};

/// NCCL gives each block of its one-rank kernel this many bytes, until it has 32 blocks.
const ONE_RANK_BLOCK_BYTES: usize = 16 << 10;

/// Queues the operation on its stream.
///
/// # Safety
/// The caller meets the conditions of `CommBackend::launch`.
#[inline]
pub unsafe fn enqueue(comm: &Entered<'_>, launch: &Launch<'_>) -> Result<()> {
    let stream: cudaStream_t = launch.stream.0.cast();

    /// Calls `$function(send, recv, count, datatype, extra.., comm, stream)`, which is the form of
    /// every NCCL collective. The count and the datatype are those of the buffer `count_of`.
    macro_rules! collective {
        ($function:ident($send:expr, $recv:expr, count_of: $counted:expr $(, $extra:expr)*)) => {{
            let counted: RawBuffer = $counted;
            // Versions before 2.20 do not promise to discard an empty collective.
            if counted.is_empty() {
                return Ok(());
            }
            let send = address_or($send, counted);
            let recv = address_or($recv, counted);
            let dtype = data_type(counted.dtype())?;
            // SAFETY: `comm` holds the call lock of an open communicator. The caller keeps the buffers
            // valid until the stream is done with them, and launches only operations that `info`
            // lists, so the library has this function.
            let status = unsafe {
                comm.api().$function(send, recv, counted.len(), dtype, $($extra,)* comm.handle(), stream)
            };
            // This fails if an abort came meanwhile. Otherwise it checks the status, after waiting out
            // `ncclInProgress` unless a group is open.
            comm.settle(stringify!($function), status)
        }};
    }

    match *launch.op {
        // Before 2.29.7, the one-rank kernel can skip the last elements unless its blocks divide the buffer
        // evenly (NVIDIA/nccl issue 1950). So the remainder gets a call of its own, which has one block.
        Op::AllReduce { input, output, op: op @ ReduceOp::PreMulSum }
        | Op::Reduce { input, output, op: op @ ReduceOp::PreMulSum, .. }
        | Op::ReduceScatter { input, output, op: op @ ReduceOp::PreMulSum, .. }
            if comm.size() == 1 =>
        {
            let op = Operator::new(comm, launch, op, input.dtype())?;
            let scale = |range: Range<usize>| {
                let input = input.slice(range.clone());
                collective!(ncclAllReduce(input, output.slice(range), count_of: input, op.raw))
            };
            let block_len = ONE_RANK_BLOCK_BYTES / input.dtype().size();
            let divisible_len = input.len() - input.len() % block_len;
            scale(0..divisible_len)?;
            scale(divisible_len..input.len())
        }
        Op::AllReduce { input, output, op } => {
            let op = Operator::new(comm, launch, op, input.dtype())?;
            collective!(ncclAllReduce(input, output, count_of: input, op.raw))
        }
        Op::Reduce { input, output, op, root } => {
            let op = Operator::new(comm, launch, op, input.dtype())?;
            collective!(ncclReduce(input, output, count_of: input, op.raw, root as c_int))
        }
        Op::Broadcast { buffer, root } => {
            collective!(ncclBroadcast(buffer, buffer, count_of: buffer, root as c_int))
        }
        Op::AllGather { input, output, parts: Parts::Even(_) } => {
            collective!(ncclAllGather(input, output, count_of: input))
        }
        Op::ReduceScatter { input, output, parts: Parts::Even(_), op } => {
            let op = Operator::new(comm, launch, op, input.dtype())?;
            collective!(ncclReduceScatter(input, output, count_of: output, op.raw))
        }
        Op::AllToAll { input, output, input_parts: Parts::Even(count), .. } => {
            collective!(ncclAlltoAll(input, output, count_of: input.slice(0..count)))
        }
        Op::Gather { input, output, parts: Parts::Even(_), root } => {
            collective!(ncclGather(input, output, count_of: input, root as c_int))
        }
        Op::Scatter { input, output, parts: Parts::Even(_), root } => {
            collective!(ncclScatter(input, output, count_of: output, root as c_int))
        }
        Op::Transfers(transfers) => {
            // SAFETY: the caller keeps the transfers' buffers valid until the stream is done with them.
            comm.in_group(|| unsafe { add_transfers(comm, transfers, stream) })
        }
        Op::Coalesced(calls) => comm.in_group(|| {
            let mut one = *launch;
            for call in calls {
                one.op = call;
                // SAFETY: each of the launch's calls is a valid operation that `info` lists.
                unsafe { enqueue(comm, &one) }?;
            }
            Ok(())
        }),
        Op::Native(call) => {
            // SAFETY: the handle is an `ncclComm_t`, as `info` says. `comm` holds the call lock, which
            // keeps other threads out and makes an abort wait before it frees the handle.
            unsafe { call.run(comm.handle().cast(), launch.stream) }?;
            // With `NCCL_COMM_BLOCKING=0`, the application's last call may still be in progress.
            comm.confirm("a call on the lent ncclComm_t", ncclResult_t::ncclSuccess)
        }
        _ => Err(Error::unsupported(launch.op.kind())),
    }
}

/// Calls `ncclSend` or `ncclRecv` for each transfer, within an open NCCL group.
///
/// # Safety
/// The stream is live, and the buffers stay valid until it is done with them.
#[inline]
unsafe fn add_transfers(
    comm: &Entered<'_>,
    transfers: &[Transfer],
    stream: cudaStream_t,
) -> Result<()> {
    let api = comm.api();
    for transfer in transfers {
        // NCCL would set up a connection even for an empty transfer, so both ends skip it.
        if transfer.buffer.is_empty() {
            continue;
        }
        let ptr = transfer.buffer.ptr().cast::<c_void>();
        let count = transfer.buffer.len();
        let dtype = data_type(transfer.buffer.dtype())?;
        let peer = transfer.peer as c_int;
        // SAFETY: `comm` holds the call lock of an open communicator, and the caller keeps the buffer
        // valid until the stream is done with it.
        let (call, status) = unsafe {
            match transfer.direction {
                Direction::Send => {
                    ("ncclSend", api.ncclSend(ptr, count, dtype, peer, comm.handle(), stream))
                }
                Direction::Recv => {
                    ("ncclRecv", api.ncclRecv(ptr, count, dtype, peer, comm.handle(), stream))
                }
            }
        };
        comm.settle(call, status)?;
    }
    Ok(())
}

/// The address of `buffer`, or that of `fallback` if it is empty. A buffer that only the root uses is
/// empty on the other ranks, where NCCL should still get an address in device memory.
#[inline]
fn address_or(buffer: RawBuffer, fallback: RawBuffer) -> *mut c_void {
    if buffer.is_empty() { fallback.ptr().cast() } else { buffer.ptr().cast() }
}
