//! The arguments of any operation in one flat form, for code that treats all operations alike.

use crate::{DType, Op, OpKind, Parts, RawBuffer, ReduceOp};

#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub input: RawBuffer,
    pub input_parts: Parts<'a>,
    pub output: RawBuffer,
    pub output_parts: Parts<'a>,
    pub reduction: ReduceOp,
    pub root: usize,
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

    #[inline(always)]
    pub fn of(op: &Op<'a>) -> Self {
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
            Op::Extension { input, output, .. } => Self { input, output, ..unused },
            Op::Barrier | Op::Transfers(_) | Op::Native(_) | Op::Coalesced(_) => unused,
        }
    }

    /// The operation of `kind` on these operands, or `None` if that kind needs more than operands.
    #[inline(always)]
    pub fn to_op(self, kind: OpKind) -> Option<Op<'a>> {
        let Self { input, input_parts, output, output_parts, reduction: op, root } = self;
        Some(match kind {
            OpKind::AllReduce => Op::AllReduce { input, output, op },
            OpKind::Reduce => Op::Reduce { input, output, op, root },
            OpKind::Broadcast => Op::Broadcast { buffer: output, root },
            OpKind::AllGather | OpKind::AllGatherUneven => {
                Op::AllGather { input, output, parts: output_parts }
            }
            OpKind::ReduceScatter | OpKind::ReduceScatterUneven => {
                Op::ReduceScatter { input, output, parts: input_parts, op }
            }
            OpKind::AllToAll | OpKind::AllToAllUneven => {
                Op::AllToAll { input, input_parts, output, output_parts }
            }
            OpKind::Gather | OpKind::GatherUneven => {
                Op::Gather { input, output, parts: output_parts, root }
            }
            OpKind::Scatter | OpKind::ScatterUneven => {
                Op::Scatter { input, output, parts: input_parts, root }
            }
            OpKind::Barrier => Op::Barrier,
            OpKind::Transfers | OpKind::Extension | OpKind::Native | OpKind::Coalesced => {
                return None;
            }
        })
    }
}

impl Op<'_> {
    /// The operation's input, or a broadcast's buffer. It is empty if there is none, and for transfers and
    /// coalesced calls, each of which has its own.
    #[inline]
    pub fn input(&self) -> RawBuffer {
        Operands::of(self).input
    }

    /// Like [`input`](Self::input), for the output.
    #[inline]
    pub fn output(&self) -> RawBuffer {
        Operands::of(self).output
    }

    /// How the operation combines elements, if it does.
    #[inline]
    pub fn reduction(&self) -> Option<ReduceOp> {
        self.kind().reduces().then_some(Operands::of(self).reduction)
    }
}
