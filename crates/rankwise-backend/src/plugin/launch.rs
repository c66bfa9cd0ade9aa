//! Carries a [`Launch`] from the host to the plugin.
//!
//! This is on the path of every operation, so it allocates only for a long list of transfers, and for
//! coalesced calls.

use std::ptr;

use smallvec::SmallVec;

use super::abi::*;
use super::data::{read_sized, slice_or_empty};
use super::deadline::{export_deadline, with_imported_deadline};
use super::extension::{
    export_extension_call, export_native_call, import_extension_call, run_native_call,
};
use crate::operands::Operands;
use crate::{
    CallSite, DType, Direction, Error, ErrorKind, Launch, NativeCall, Op, OpKind, Parts, RawBuffer,
    ReduceOp, Result, Stream, Transfer,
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

/// Runs `call` with the C form of `launch`.
#[inline]
pub(super) fn with_exported_launch<R>(
    launch: &Launch<'_>,
    call: impl FnOnce(&RankwiseLaunch) -> R,
) -> R {
    let deadline = export_deadline(launch.deadline);
    let mut raw_transfers = SmallVec::<[RankwiseTransfer; MAX_INLINE_TRANSFERS]>::new();
    let mut extension_call = None;
    let mut native_call = None;
    let mut calls = ExportedCalls::default();
    match *launch.op {
        Op::Coalesced(ops) => calls = ExportedCalls::new(launch, ops, deadline.as_ptr()),
        Op::Transfers(transfers) => raw_transfers.extend(transfers.iter().map(export_transfer)),
        Op::Extension { call, .. } => extension_call = Some(export_extension_call(call)),
        Op::Native(call) => native_call = Some(export_native_call(call)),
        _ => {}
    }
    call(&RankwiseLaunch {
        transfers: raw_transfers.as_ptr(),
        transfer_count: raw_transfers.len(),
        extension_call: extension_call.as_ref().map_or(ptr::null(), ptr::from_ref),
        native_call: native_call.as_ref().map_or(ptr::null(), |call| call.as_ptr()),
        calls: calls.pointers.as_ptr(),
        call_count: calls.pointers.len(),
        ..export_collective(launch, launch.op, deadline.as_ptr())
    })
}

/// The C form of `launch` with `op` in place of its own, but without the fields that no collective uses.
#[inline(always)]
fn export_collective(
    launch: &Launch<'_>,
    op: &Op<'_>,
    deadline: *const RankwiseDeadline,
) -> RankwiseLaunch {
    let operands = Operands::of(op);
    RankwiseLaunch {
        size: size_of::<RankwiseLaunch>(),
        op: op.kind() as u32,
        reduction: operands.reduction as u32,
        root: operands.root,
        input: operands.input.into(),
        output: operands.output.into(),
        input_parts: operands.input_parts.into(),
        output_parts: operands.output_parts.into(),
        transfers: ptr::null(),
        transfer_count: 0,
        sequence: launch.sequence,
        fingerprint: launch.fingerprint,
        deadline,
        stream: launch.stream.0,
        premul_factor: launch.premul_factor.as_ref().map_or(ptr::null(), ptr::from_ref),
        extension_call: ptr::null(),
        native_call: ptr::null(),
        file: RankwiseBytes::borrowed(launch.site.file),
        line: launch.site.line as usize,
        label: launch.site.label.map_or(RankwiseBytes::NULL, RankwiseBytes::borrowed),
        calls: ptr::null(),
        call_count: 0,
    }
}

/// Coalesced calls cross as a list of pointers, since the struct may be longer on one side.
#[derive(Default)]
struct ExportedCalls {
    pointers: Vec<*const RankwiseLaunch>,
    _launches: Vec<RankwiseLaunch>,
}

impl ExportedCalls {
    fn new(launch: &Launch<'_>, ops: &[Op<'_>], deadline: *const RankwiseDeadline) -> Self {
        let launches: Vec<_> =
            ops.iter().map(|op| export_collective(launch, op, deadline)).collect();
        Self { pointers: launches.iter().map(ptr::from_ref).collect(), _launches: launches }
    }
}

#[inline]
fn export_transfer(transfer: &Transfer) -> RankwiseTransfer {
    RankwiseTransfer {
        is_send: transfer.direction == Direction::Send,
        peer: transfer.peer,
        buffer: transfer.buffer.into(),
        fingerprint: transfer.fingerprint,
    }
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
    let kind = variant_for_code(OpKind::ALL, "operation", raw.op)?;
    // SAFETY: the counts stay valid during the current call (borrow rule).
    let operands = unsafe { import_operands(&raw) }?;
    let calls;
    let mut transfers = SmallVec::<[Transfer; MAX_INLINE_TRANSFERS]>::new();
    // SAFETY: only a native operation has this closure, and its call is valid during the current call
    // (borrow rule). The backend that calls it vouches for the handle.
    let run_native = |handle, stream| unsafe { run_native_call(raw.native_call, handle, stream) };
    let op = match kind {
        OpKind::Transfers => {
            // SAFETY: the array has `transfer_count` elements during the current call (borrow rule).
            for raw_transfer in unsafe { slice_or_empty(raw.transfers, raw.transfer_count) } {
                transfers.push(import_transfer(raw_transfer)?);
            }
            Op::Transfers(&transfers)
        }
        OpKind::Extension => {
            // SAFETY: this operation has such a call, valid during the current call (borrow rule).
            let call = unsafe { import_extension_call(raw.extension_call) };
            Op::Extension { call, input: operands.input, output: operands.output }
        }
        OpKind::Native => Op::Native(NativeCall::new(&run_native)),
        OpKind::Coalesced => {
            // SAFETY: the list and its calls are valid during the current call (borrow rule).
            calls = unsafe { import_calls(&raw) }?;
            Op::Coalesced(&calls)
        }
        _ => operands.to_op(kind).ok_or_else(|| Error::unsupported(kind))?,
    };
    // SAFETY: the strings, the factor and the deadline stay valid during the current call (borrow rule).
    unsafe {
        let site = CallSite {
            file: raw.file.as_str(),
            line: raw.line as u32,
            label: (!raw.label.ptr.is_null()).then(|| raw.label.as_str()),
        };
        with_imported_deadline(raw.deadline, |deadline| {
            work(&Launch {
                op: &op,
                sequence: raw.sequence,
                fingerprint: raw.fingerprint,
                deadline,
                stream: Stream(raw.stream),
                premul_factor: raw.premul_factor.as_ref().copied(),
                site,
            })
        })
    }
}

/// # Safety
/// The counts of both parts stay valid during `'a`.
#[inline(always)]
unsafe fn import_operands<'a>(raw: &RankwiseLaunch) -> Result<Operands<'a>> {
    Ok(Operands {
        input: import_buffer(raw.input)?,
        // SAFETY: the caller promises that the input's counts stay valid.
        input_parts: unsafe { import_parts(raw.input_parts) },
        output: import_buffer(raw.output)?,
        // SAFETY: the caller promises that the output's counts stay valid.
        output_parts: unsafe { import_parts(raw.output_parts) },
        reduction: variant_for_code(ReduceOp::ALL, "reduction", raw.reduction)?,
        root: raw.root,
    })
}

/// # Safety
/// `raw` has `call_count` pointers to launches, whose counts stay valid during `'a`.
unsafe fn import_calls<'a>(raw: &RankwiseLaunch) -> Result<Vec<Op<'a>>> {
    if raw.call_count == 0 {
        let message = "coalesced calls have lost their list; a layer that lists them must pass on all of a launch";
        return Err(Error::new(ErrorKind::Backend, message));
    }
    let mut calls = Vec::with_capacity(raw.call_count);
    // SAFETY: the caller promises that many pointers.
    for &call in unsafe { slice_or_empty(raw.calls, raw.call_count) } {
        // SAFETY: the struct starts with its size, and its fields are numbers and raw pointers.
        let call = unsafe { read_sized(call) };
        let kind = variant_for_code(OpKind::ALL, "operation", call.op)?;
        // SAFETY: the caller promises that the counts stay valid.
        let operands = unsafe { import_operands(&call) }?;
        calls.push(operands.to_op(kind).ok_or_else(|| Error::unsupported(kind))?);
    }
    Ok(calls)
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
