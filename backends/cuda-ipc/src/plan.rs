//! What each rank stages for a collective, and what it does with what the others have staged.

use rankwise_backend::{Error, Op, Parts, RawBuffer, ReduceOp, Result};

/// Which ranks read which ranks' slots.
#[derive(Clone, Copy)]
pub enum Pattern {
    /// Every rank reads every slot, including its own.
    AllToAll,
    /// The root reads every slot, including its own.
    ToRoot(usize),
    /// Every other rank reads the root's slot.
    FromRoot(usize),
}

impl Pattern {
    pub fn sends(self, from: usize, to: usize) -> bool {
        match self {
            Self::AllToAll => true,
            Self::ToRoot(root) => to == root,
            Self::FromRoot(root) => from == root && to != root,
        }
    }
}

/// What a rank stages.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    /// The same data for all readers.
    Whole(RawBuffer),
    /// A part for each reader. The slot is divided likewise.
    Scattered(RawBuffer, Parts<'a>),
}

/// What a rank does with the pieces that are staged for it.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// Reduces them into the buffer.
    Reduced(RawBuffer, ReduceOp),
    /// Copies each rank's piece into that rank's part of the buffer.
    Gathered(RawBuffer, Parts<'a>),
    /// Copies the only one into the buffer.
    Whole(RawBuffer),
}

/// Any collective, as one exchange of slots.
pub struct Plan<'a> {
    pub pattern: Pattern,
    /// The most elements that any rank sends to another. All ranks know it, so they agree on the
    /// number of rounds.
    pub max_len: usize,
    pub input: Input<'a>,
    pub output: Output<'a>,
}

impl<'a> Plan<'a> {
    pub fn new(op: Op<'a>) -> Result<Self> {
        let plan = match op {
            Op::AllReduce { input, output, op } => Self {
                pattern: Pattern::AllToAll,
                max_len: input.len(),
                input: Input::Whole(input),
                output: Output::Reduced(output, op),
            },
            Op::Reduce { input, output, op, root } => Self {
                pattern: Pattern::ToRoot(root),
                max_len: input.len(),
                input: Input::Whole(input),
                output: Output::Reduced(output, op),
            },
            Op::Broadcast { buffer, root } => Self {
                pattern: Pattern::FromRoot(root),
                max_len: buffer.len(),
                input: Input::Whole(buffer),
                output: Output::Whole(buffer),
            },
            Op::AllGather { input, output, parts } => Self {
                pattern: Pattern::AllToAll,
                max_len: parts.longest(),
                input: Input::Whole(input),
                output: Output::Gathered(output, parts),
            },
            Op::ReduceScatter { input, output, parts, op } => Self {
                pattern: Pattern::AllToAll,
                max_len: parts.longest(),
                input: Input::Scattered(input, parts),
                output: Output::Reduced(output, op),
            },
            Op::AllToAll { input, input_parts: parts @ Parts::Even(count), output, .. } => Self {
                pattern: Pattern::AllToAll,
                max_len: count,
                input: Input::Scattered(input, parts),
                output: Output::Gathered(output, parts),
            },
            _ => return Err(Error::unsupported(op.kind())),
        };
        Ok(plan)
    }

    pub fn element_bytes(&self) -> usize {
        let (Input::Whole(buffer) | Input::Scattered(buffer, _)) = self.input;
        buffer.dtype().size()
    }
}
