//! Turns an operation into NCCL calls. This is the hot path.

use std::ffi::{c_int, c_void};

use nccl_sys::{cudaStream_t, ncclDataType_t, ncclRedOp_t, ncclResult_t};
use rankwise_backend::{
    DType, Direction, Error, Launch, Op, Parts, RawBuffer, ReduceOp, Result, Transfer,
};

use crate::handle::Entered;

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
            // This fails if an abort came meanwhile. Otherwise it waits out `ncclInProgress`, and checks
            // the status.
            comm.settle(stringify!($function), status)
        }};
    }

    match *launch.op {
        Op::AllReduce { input, output, op } => {
            collective!(ncclAllReduce(input, output, count_of: input, reduction(op, comm)?))
        }
        Op::Reduce { input, output, op, root } => {
            let root = root as c_int;
            collective!(ncclReduce(input, output, count_of: input, reduction(op, comm)?, root))
        }
        Op::Broadcast { buffer, root } => {
            collective!(ncclBroadcast(buffer, buffer, count_of: buffer, root as c_int))
        }
        Op::AllGather { input, output, parts: Parts::Even(_) } => {
            collective!(ncclAllGather(input, output, count_of: input))
        }
        Op::ReduceScatter { input, output, parts: Parts::Even(_), op } => {
            collective!(ncclReduceScatter(input, output, count_of: output, reduction(op, comm)?))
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
        // SAFETY: the caller keeps the transfers' buffers valid until the stream is done with them.
        Op::Transfers(transfers) => unsafe { enqueue_transfers(comm, transfers, stream) },
        _ => Err(Error::unsupported(launch.op.kind())),
    }
}

/// Queues `transfers` as one NCCL group, so that they progress together.
///
/// # Safety
/// The stream is live, and the buffers stay valid until it is done with them.
unsafe fn enqueue_transfers(
    comm: &Entered<'_>,
    transfers: &[Transfer],
    stream: cudaStream_t,
) -> Result<()> {
    // SAFETY: this takes no arguments, and the group that it opens is closed below.
    comm.library().check("ncclGroupStart", unsafe { comm.api().ncclGroupStart() })?;
    // An error must not return before `ncclGroupEnd`. The group would stay open, and this thread's
    // later calls, on any communicator, would report success without being launched.
    // SAFETY: the caller promises a live stream and valid buffers.
    let added = unsafe { add_to_group(comm, transfers, stream) };
    // SAFETY: this closes the group that this thread opened above.
    let end_status = unsafe { comm.api().ncclGroupEnd() };
    added?;
    // Before NCCL 2.24 this can report success while still in progress, so it is polled in any case.
    comm.confirm("ncclGroupEnd", end_status)
}

/// Calls `ncclSend` or `ncclRecv` for each transfer, within an open NCCL group.
///
/// # Safety
/// The stream is live, and the buffers stay valid until it is done with them.
#[inline]
unsafe fn add_to_group(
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
        // Nothing progresses before `ncclGroupEnd`, so polling for an unfinished call would never end.
        if status != ncclResult_t::ncclInProgress {
            comm.settle(call, status)?;
        }
    }
    Ok(())
}

/// The address of `buffer`, or that of `fallback` if it is empty. A buffer that only the root uses is
/// empty on the other ranks, where NCCL should still get an address in device memory.
#[inline]
fn address_or(buffer: RawBuffer, fallback: RawBuffer) -> *mut c_void {
    if buffer.is_empty() { fallback.ptr().cast() } else { buffer.ptr().cast() }
}

#[inline]
fn data_type(dtype: DType) -> Result<ncclDataType_t> {
    Ok(match dtype {
        DType::I8 => ncclDataType_t::ncclInt8,
        DType::U8 => ncclDataType_t::ncclUint8,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::U32 => ncclDataType_t::ncclUint32,
        DType::I64 => ncclDataType_t::ncclInt64,
        DType::U64 => ncclDataType_t::ncclUint64,
        DType::F16 => ncclDataType_t::ncclFloat16,
        DType::BF16 => ncclDataType_t::ncclBfloat16,
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F64 => ncclDataType_t::ncclFloat64,
        _ => return Err(Error::unsupported(dtype)),
    })
}

#[inline]
fn reduction(op: ReduceOp, comm: &Entered<'_>) -> Result<ncclRedOp_t> {
    Ok(match op {
        ReduceOp::Sum => ncclRedOp_t::ncclSum,
        ReduceOp::Prod => ncclRedOp_t::ncclProd,
        ReduceOp::Min => ncclRedOp_t::ncclMin,
        ReduceOp::Max => ncclRedOp_t::ncclMax,
        // Before 2.29.7, a one-rank average can leave the last elements unwritten (NVIDIA/nccl issue
        // 1950). With one rank, the sum is the same.
        ReduceOp::Avg if comm.size() == 1 => ncclRedOp_t::ncclSum,
        ReduceOp::Avg => ncclRedOp_t::ncclAvg,
        _ => return Err(Error::unsupported(op)),
    })
}
