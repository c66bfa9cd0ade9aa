//! Carries a [`Launch`] from the host to the plugin.
//!
//! This is on the path of every operation, so it allocates only for a long list of transfers.

use std::ptr;

use smallvec::SmallVec;

use super::abi::*;
use super::data::{read_sized, slice_or_empty};
use super::deadline::{export_deadline, with_imported_deadline};
use crate::{
    DType, Direction, Error, Launch, Op, Parts, RawBuffer, ReduceOp, Result, Stream, Transfer,
};

/// A list of up to this many transfers is kept on the stack.
const MAX_INLINE_TRANSFERS: usize = 8;

impl From<RawBuffer> for RankwiseBuffer {
    #[inline]
    fn from(buffer: RawBuffer) -> Self {
        Self { ptr: buffer.ptr().cast(), count: buffer.len(), dtype: buffer.dtype() as u32 }
    }
}

impl From<Parts<'_>> for RankwiseParts {
    #[inline]
    fn from(parts: Parts<'_>) -> Self {
        match parts {
            Parts::Even(count) => Self { counts: ptr::null(), count },
            Parts::Uneven(counts) => Self { counts: counts.as_ptr(), count: counts.len() },
        }
    }
}

/// The arguments of any collective, in the one flat form that `RankwiseLaunch` has.
struct Operands<'a> {
    input: RawBuffer,
    input_parts: Parts<'a>,
    output: RawBuffer,
    output_parts: Parts<'a>,
    reduction: ReduceOp,
    root: usize,
}

impl<'a> Operands<'a> {
    /// The values of the fields that an operation does not use.
    const UNUSED: Self = Self {
        input: RawBuffer::empty(DType::U8),
        input_parts: Parts::Even(0),
        output: RawBuffer::empty(DType::U8),
        output_parts: Parts::Even(0),
        reduction: ReduceOp::Sum,
        root: 0,
    };

    #[inline]
    fn of(op: &Op<'a>) -> Self {
        let unused = Self::UNUSED;
        match *op {
            Op::AllReduce { input, output, op } => Self { input, output, reduction: op, ..unused },
            Op::Reduce { input, output, op, root } => {
                Self { input, output, reduction: op, root, ..unused }
            }
            Op::Broadcast { buffer, root } => {
                Self { input: buffer, output: buffer, root, ..unused }
            }
            Op::AllGather { input, output, parts } => {
                Self { input, output, output_parts: parts, ..unused }
            }
            Op::ReduceScatter { input, output, parts, op } => {
                Self { input, input_parts: parts, output, reduction: op, ..unused }
            }
            Op::AllToAll { input, input_parts, output, output_parts } => {
                Self { input, input_parts, output, output_parts, ..unused }
            }
            Op::Gather { input, output, parts, root } => {
                Self { input, output, output_parts: parts, root, ..unused }
            }
            Op::Scatter { input, output, parts, root } => {
                Self { input, input_parts: parts, output, root, ..unused }
            }
            Op::Barrier | Op::Transfers(_) => unused,
        }
    }
}

/// Runs `call` with the C form of `launch`.
#[inline]
pub(super) fn with_exported_launch<R>(
    launch: &Launch<'_>,
    call: impl FnOnce(&RankwiseLaunch) -> R,
) -> R {
    let deadline = export_deadline(launch.deadline);
    let mut raw_transfers = SmallVec::<[RankwiseTransfer; MAX_INLINE_TRANSFERS]>::new();
    if let Op::Transfers(transfers) = *launch.op {
        for transfer in transfers {
            raw_transfers.push(RankwiseTransfer {
                is_send: transfer.direction == Direction::Send,
                peer: transfer.peer,
                buffer: transfer.buffer.into(),
                fingerprint: transfer.fingerprint,
            });
        }
    }
    let operands = Operands::of(launch.op);
    call(&RankwiseLaunch {
        size: size_of::<RankwiseLaunch>(),
        op: launch.op.kind() as u32,
        reduction: operands.reduction as u32,
        root: operands.root,
        input: operands.input.into(),
        output: operands.output.into(),
        input_parts: operands.input_parts.into(),
        output_parts: operands.output_parts.into(),
        transfers: raw_transfers.as_ptr(),
        transfer_count: raw_transfers.len(),
        sequence: launch.sequence,
        fingerprint: launch.fingerprint,
        deadline: deadline.as_ptr(),
        stream: launch.stream.0,
    })
}

/// Runs `work` with the Rust form of `raw`.
///
/// # Safety
/// The host passed `raw` to the current call, so the borrow rule covers every pointer in it.
#[inline]
pub(super) unsafe fn with_imported_launch(
    raw: *const RankwiseLaunch,
    work: impl FnOnce(&Launch<'_>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the struct starts with its size, and its fields are numbers and raw pointers.
    let raw = unsafe { read_sized(raw) };
    let input = import_buffer(raw.input)?;
    let output = import_buffer(raw.output)?;
    let reduction = variant_for_code(ReduceOp::ALL, "reduction", raw.reduction)?;
    let root = raw.root;
    // SAFETY: the input's counts stay valid during the current call (borrow rule).
    let input_parts = unsafe { import_parts(raw.input_parts) };
    // SAFETY: the output's counts stay valid during the current call (borrow rule).
    let output_parts = unsafe { import_parts(raw.output_parts) };
    let mut transfers = SmallVec::<[Transfer; MAX_INLINE_TRANSFERS]>::new();
    let op = match raw.op {
        RANKWISE_OP_ALL_REDUCE => Op::AllReduce { input, output, op: reduction },
        RANKWISE_OP_REDUCE => Op::Reduce { input, output, op: reduction, root },
        RANKWISE_OP_BROADCAST => Op::Broadcast { buffer: output, root },
        RANKWISE_OP_ALL_GATHER | RANKWISE_OP_ALL_GATHER_UNEVEN => {
            Op::AllGather { input, output, parts: output_parts }
        }
        RANKWISE_OP_REDUCE_SCATTER | RANKWISE_OP_REDUCE_SCATTER_UNEVEN => {
            Op::ReduceScatter { input, output, parts: input_parts, op: reduction }
        }
        RANKWISE_OP_ALL_TO_ALL | RANKWISE_OP_ALL_TO_ALL_UNEVEN => {
            Op::AllToAll { input, input_parts, output, output_parts }
        }
        RANKWISE_OP_GATHER | RANKWISE_OP_GATHER_UNEVEN => {
            Op::Gather { input, output, parts: output_parts, root }
        }
        RANKWISE_OP_SCATTER | RANKWISE_OP_SCATTER_UNEVEN => {
            Op::Scatter { input, output, parts: input_parts, root }
        }
        RANKWISE_OP_BARRIER => Op::Barrier,
        RANKWISE_OP_TRANSFERS => {
            // SAFETY: the array has `transfer_count` elements during the current call (borrow rule).
            for raw_transfer in unsafe { slice_or_empty(raw.transfers, raw.transfer_count) } {
                transfers.push(import_transfer(raw_transfer)?);
            }
            Op::Transfers(&transfers)
        }
        code => return Err(newer_than_plugin("operation", code)),
    };
    // SAFETY: the deadline stays valid during the current call (borrow rule).
    unsafe {
        with_imported_deadline(raw.deadline, |deadline| {
            work(&Launch::new(&op, raw.sequence, raw.fingerprint, deadline, Stream(raw.stream)))
        })
    }
}

#[inline]
fn import_transfer(raw: &RankwiseTransfer) -> Result<Transfer> {
    let direction = if raw.is_send { Direction::Send } else { Direction::Recv };
    Ok(Transfer::new(direction, raw.peer, import_buffer(raw.buffer)?, raw.fingerprint))
}

#[inline]
fn import_buffer(raw: RankwiseBuffer) -> Result<RawBuffer> {
    let dtype = variant_for_code(DType::ALL, "element type", raw.dtype)?;
    Ok(RawBuffer::new(raw.ptr.cast(), raw.count, dtype))
}

/// # Safety
/// `raw.counts` is null, or points to `raw.count` elements that stay valid during `'a`.
#[inline]
unsafe fn import_parts<'a>(raw: RankwiseParts) -> Parts<'a> {
    if raw.counts.is_null() {
        return Parts::Even(raw.count);
    }
    // SAFETY: `counts` is not null, so the caller promises `count` valid elements.
    Parts::Uneven(unsafe { slice_or_empty(raw.counts, raw.count) })
}

/// Looks up an ABI number in an enum's `ALL`. `codes.rs` checks that the numbers agree.
#[inline]
fn variant_for_code<T: Copy>(variants: &[T], what: &str, code: u32) -> Result<T> {
    variants.get(code as usize).copied().ok_or_else(|| newer_than_plugin(what, code))
}

#[cold]
fn newer_than_plugin(what: &str, code: u32) -> Error {
    Error::unsupported(format_args!("{what} number {code}, which is newer than the plugin,"))
}
