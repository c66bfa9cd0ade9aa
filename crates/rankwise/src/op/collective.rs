//! The rules that each collective's lengths, counts, root and reduction must keep.

use std::borrow::Cow;

use rankwise_backend::{DType, Error, Op, Parts, RawBuffer, ReduceOp, Result};

use super::{OwnedExtensionCall, RankInfo};
use crate::util::error::invalid_argument;

/// The number of elements for each rank. `None` divides a buffer evenly.
pub(crate) type Counts<'a> = Option<Cow<'a, [usize]>>;

/// Counts for a call that is launched after its caller has returned.
pub(crate) fn owned_counts(counts: &[usize]) -> Counts<'static> {
    Some(counts.to_vec().into())
}

/// A collective's arguments, apart from its buffers.
pub(crate) enum Collective<'a> {
    AllReduce { op: ReduceOp },
    Reduce { op: ReduceOp, root: usize },
    Broadcast { root: usize },
    AllGather { counts: Counts<'a> },
    ReduceScatter { op: ReduceOp, counts: Counts<'a> },
    AllToAll { input_counts: Counts<'a>, output_counts: Counts<'a> },
    Gather { root: usize, counts: Counts<'a> },
    Scatter { root: usize, counts: Counts<'a> },
    Extension(Box<OwnedExtensionCall>),
}

/// A buffer's length, and what errors call the buffer.
#[derive(Clone, Copy)]
struct Named {
    name: &'static str,
    len: usize,
}

impl Collective<'_> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::AllReduce { .. } => "all_reduce",
            Self::Reduce { .. } => "reduce",
            Self::Broadcast { .. } => "broadcast",
            Self::AllGather { .. } => "all_gather",
            Self::ReduceScatter { .. } => "reduce_scatter",
            Self::AllToAll { .. } => "all_to_all",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Extension(_) => "call_extension",
        }
    }

    /// Like [`op`](Self::op), with both the input and the output inside `buffer`.
    #[inline(always)]
    pub(super) fn in_place_op(&self, group: &RankInfo, buffer: RawBuffer) -> Result<Op<'_>> {
        let whole = Named { name: "buffer", len: buffer.len() };
        match self {
            Self::AllGather { counts } => {
                let own_part = divide(group, whole, counts)?.of(buffer, group.rank);
                self.op(group, own_part, buffer)
            }
            Self::ReduceScatter { counts, .. } => {
                let own_part = divide(group, whole, counts)?.of(buffer, group.rank);
                self.op(group, buffer, own_part)
            }
            _ => self.op(group, buffer, buffer),
        }
    }

    /// Checks the arguments against the buffers, and builds the operation for the backend.
    // Without inlining, the large result is copied through memory twice in every call.
    #[inline(always)]
    pub(super) fn op(
        &self,
        group: &RankInfo,
        input: RawBuffer,
        output: RawBuffer,
    ) -> Result<Op<'_>> {
        let named_input = Named { name: "input", len: input.len() };
        let named_output = Named { name: "output", len: output.len() };
        match *self {
            Self::AllReduce { op } => {
                check_len(named_output, input.len(), "the input has")?;
                check_reduction(op, input.dtype())?;
                Ok(Op::AllReduce { input, output, op })
            }
            Self::Reduce { op, root } => {
                group.check_rank("root", root)?;
                if root == group.rank {
                    check_len(named_output, input.len(), "the input has")?;
                }
                check_reduction(op, input.dtype())?;
                let output = if root == group.rank { output } else { unused(output) };
                Ok(Op::Reduce { input, output, op, root })
            }
            Self::Broadcast { root } => {
                group.check_rank("root", root)?;
                Ok(Op::Broadcast { buffer: output, root })
            }
            Self::AllGather { ref counts } => {
                let parts = divide_to_match(group, named_output, named_input, counts)?;
                Ok(Op::AllGather { input, output, parts })
            }
            Self::ReduceScatter { op, ref counts } => {
                let parts = divide_to_match(group, named_input, named_output, counts)?;
                check_reduction(op, input.dtype())?;
                Ok(Op::ReduceScatter { input, output, parts, op })
            }
            Self::AllToAll { ref input_counts, ref output_counts } => {
                let input_parts = divide(group, named_input, input_counts)?;
                if output_counts.is_none() {
                    check_len(named_output, input.len(), "the input has")?;
                    return Ok(Op::AllToAll {
                        input,
                        input_parts,
                        output,
                        output_parts: input_parts,
                    });
                }
                let output_parts = divide(group, named_output, output_counts)?;
                let own_part =
                    Named { name: "output's own part", len: output_parts.count(group.rank) };
                check_len(own_part, input_parts.count(group.rank), "the input's has")?;
                Ok(Op::AllToAll { input, input_parts, output, output_parts })
            }
            Self::Gather { root, ref counts } => {
                group.check_rank("root", root)?;
                if root != group.rank {
                    let parts = parts_off_root(input, counts);
                    return Ok(Op::Gather { input, output: unused(output), parts, root });
                }
                let parts = divide_to_match(group, named_output, named_input, counts)?;
                Ok(Op::Gather { input, output, parts, root })
            }
            Self::Scatter { root, ref counts } => {
                group.check_rank("root", root)?;
                if root != group.rank {
                    let parts = parts_off_root(output, counts);
                    return Ok(Op::Scatter { input: unused(input), output, parts, root });
                }
                let parts = divide_to_match(group, named_input, named_output, counts)?;
                Ok(Op::Scatter { input, output, parts, root })
            }
            Self::Extension(ref call) => Ok(Op::Extension { call: call.borrow(), input, output }),
        }
    }
}

/// What the backend gets in place of a buffer that only the root uses.
#[inline]
fn unused(buffer: RawBuffer) -> RawBuffer {
    RawBuffer::empty(buffer.dtype())
}

/// Only the root knows uneven counts, so the other ranks pass an empty list.
#[inline]
fn parts_off_root(own_part: RawBuffer, counts: &Counts<'_>) -> Parts<'static> {
    if counts.is_some() { Parts::Uneven(&[]) } else { Parts::Even(own_part.len()) }
}

#[inline]
fn check_reduction(op: ReduceOp, dtype: DType) -> Result<()> {
    if op.supports(dtype) { Ok(()) } else { Err(undefined_reduction(op, dtype)) }
}

#[cold]
fn undefined_reduction(op: ReduceOp, dtype: DType) -> Error {
    invalid_argument(match op {
        ReduceOp::Avg => {
            format!("{op} needs a floating-point type, not {dtype}; use sum and divide")
        }
        _ if dtype.is_float() => format!("{op} needs an integer type or bool, not {dtype}"),
        _ => format!("{op} needs a floating-point type, not {dtype}; multiply first, and use sum"),
    })
}

/// Fails unless the buffer has `len` elements. `reason` says in the error where `len` comes from.
#[inline]
fn check_len(named: Named, len: usize, reason: &str) -> Result<()> {
    if named.len == len { Ok(()) } else { Err(wrong_len(named, len, reason)) }
}

#[cold]
fn wrong_len(named: Named, len: usize, reason: &str) -> Error {
    invalid_argument(format!("the {} has {} elements, but {reason} {len}", named.name, named.len))
}

/// Divides `whole` into one part for each rank.
#[inline]
fn divide<'a>(group: &RankInfo, whole: Named, counts: &'a Counts<'_>) -> Result<Parts<'a>> {
    let name = whole.name;
    let len = whole.len;
    let size = group.size;
    match counts.as_deref() {
        None if len.is_multiple_of(size) => Ok(Parts::Even(len / size)),
        None => Err(invalid_argument(format!(
            "the {name}'s {len} elements do not divide among {size} ranks; pad it, or use the \
             uneven form"
        ))),
        Some(counts) if counts.len() != size => Err(invalid_argument(format!(
            "there are {} counts for the {name}, but {size} ranks; give one for each",
            counts.len()
        ))),
        Some(counts) => {
            let total = counts.iter().copied().fold(0, usize::saturating_add);
            check_len(whole, total, "its counts add up to")?;
            Ok(Parts::Uneven(counts))
        }
    }
}

/// Divides `whole` into one part for each rank, and checks that `own` is as long as this rank's part.
#[inline]
fn divide_to_match<'a>(
    group: &RankInfo,
    whole: Named,
    own: Named,
    counts: &'a Counts<'_>,
) -> Result<Parts<'a>> {
    if counts.is_some() {
        let parts = divide(group, whole, counts)?;
        check_len(own, parts.count(group.rank), "this rank's count is")?;
        return Ok(parts);
    }
    if own.len.checked_mul(group.size) == Some(whole.len) {
        return Ok(Parts::Even(own.len));
    }
    Err(invalid_argument(format!(
        "the {} has {} elements, but needs the {}'s {} for each of {} ranks",
        whole.name, whole.len, own.name, own.len, group.size
    )))
}
