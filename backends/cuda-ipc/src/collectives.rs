//! The collectives, as rounds in which each rank stages a piece of its input and reads its peers'.
//!
//! Each round costs a switch between the ranks' CUDA contexts, which takes longer than the GPU needs
//! to process 64 MiB. So each rank reduces the whole of a piece by itself, where a ring algorithm would
//! do less arithmetic but synchronise many times.

use std::ops::Range;

use rankwise_backend::{Error, Launch, Op, Parts, RawBuffer, ReduceOp, Result, Stream};

use crate::layout::{Slot, SlotKind};
use crate::staging::Staging;
use crate::sync_flags::SlotState;

/// Which ranks read which ranks' slots.
#[derive(Clone, Copy)]
enum Pattern {
    /// Every rank reads every slot, including its own.
    AllToAll,
    /// The root reads every slot, including its own.
    ToRoot(usize),
    /// Every other rank reads the root's slot.
    FromRoot(usize),
}

impl Pattern {
    fn sends(self, from: usize, to: usize) -> bool {
        match self {
            Self::AllToAll => true,
            Self::ToRoot(root) => to == root,
            Self::FromRoot(root) => from == root && to != root,
        }
    }
}

/// What a rank stages.
#[derive(Clone, Copy)]
enum Input<'a> {
    /// The same data for all readers.
    Whole(RawBuffer),
    /// A part for each reader. The slot is divided likewise.
    Scattered(RawBuffer, Parts<'a>),
}

/// What a rank does with the pieces that are staged for it.
#[derive(Clone, Copy)]
enum Output<'a> {
    /// Reduces them into the buffer.
    Reduced(RawBuffer, ReduceOp),
    /// Copies each rank's piece into that rank's part of the buffer.
    Gathered(RawBuffer, Parts<'a>),
    /// Copies the only one into the buffer.
    Whole(RawBuffer),
}

/// Any collective, in the terms of this module.
struct Plan<'a> {
    pattern: Pattern,
    /// The most elements that any rank sends to another. All ranks know it, so they agree on the
    /// number of rounds.
    max_len: usize,
    input: Input<'a>,
    output: Output<'a>,
}

impl<'a> Plan<'a> {
    fn new(op: Op<'a>) -> Result<Self> {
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

    fn element_bytes(&self) -> usize {
        let (Input::Whole(buffer) | Input::Scattered(buffer, _)) = self.input;
        buffer.dtype().size()
    }
}

/// Queues a collective in the launch's stream. `parity` selects the next slot, and flips with each round.
///
/// # Safety
/// The operation keeps the rules of [`Op`]. The stream is live, and is ordered after the communicator's previous
/// launch. The buffers are on this GPU, and they and `staging` last until the queued work is done.
pub unsafe fn enqueue(staging: &Staging, parity: &mut usize, launch: &Launch<'_>) -> Result<()> {
    let plan = Plan::new(*launch.op)?;
    let stream = launch.stream;
    let is_scaled = launch.op.reduction() == Some(ReduceOp::PreMulSum);
    let factor = if is_scaled { Some(launch.factor()?) } else { None };
    let piece_bytes = match plan.input {
        Input::Whole(_) => staging.layout.part_bytes(1),
        Input::Scattered(..) => staging.layout.part_bytes(staging.layout.ranks),
    };
    let piece_len = piece_bytes / plan.element_bytes();
    for start in (0..plan.max_len).step_by(piece_len) {
        let range = start..start + piece_len;
        let round =
            Round { staging, stream, plan: &plan, factor, parity: *parity, piece_bytes, range };
        // SAFETY: the stream is live, and the buffers and `staging` last until the work is done.
        // `range` covers at most `piece_bytes`.
        unsafe {
            round.write_own_slot()?;
            round.read_slots()?;
        }
        *parity ^= 1;
    }
    Ok(())
}

/// One round of a collective, which moves the elements in `range` of the whole input or of each part.
struct Round<'a> {
    staging: &'a Staging,
    stream: Stream,
    plan: &'a Plan<'a>,
    /// What this rank's input is multiplied by as it is staged.
    factor: Option<f64>,
    parity: usize,
    /// The room for one piece in a slot.
    piece_bytes: usize,
    range: Range<usize>,
}

impl Round<'_> {
    fn slot(&self, from: usize, to: usize) -> Slot {
        Slot { from, to, kind: SlotKind::Collective, parity: self.parity }
    }

    /// Where the piece from one rank to another is staged.
    fn piece_address(&self, from: usize, to: usize) -> *mut u8 {
        let slot_address = self.staging.address(self.slot(from, to));
        match self.plan.input {
            Input::Whole(_) => slot_address,
            Input::Scattered(..) => slot_address.wrapping_add(to * self.piece_bytes),
        }
    }

    /// Waits until this rank's slot is empty, fills it, and marks it full for its readers.
    ///
    /// # Safety
    /// The stream is live, the plan's buffers and the staging memory last until the queued work is
    /// done, and `range` covers at most `piece_bytes`.
    unsafe fn write_own_slot(&self) -> Result<()> {
        let &Staging { gpu, ref flags, layout, rank, .. } = self.staging;
        let pattern = self.plan.pattern;
        if !(0..layout.ranks).any(|to| pattern.sends(rank, to)) {
            return Ok(());
        }
        // This rank needs no flag for itself, since its own stream orders its reads and writes.
        let peers = (0..layout.ranks).filter(|&peer| peer != rank);

        // Any peer may still be reading the slot for an earlier collective, so this waits for all.
        for peer in peers.clone() {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_wait(self.stream, self.slot(rank, peer), SlotState::Empty) }?;
        }

        let stage = |to: usize, part: RawBuffer| {
            let piece = part.slice(self.range.clone());
            let target = self.piece_address(rank, to);
            // SAFETY: the piece lies within the input and fits its room in the slot. After the waits
            // above, no peer reads the slot.
            unsafe { gpu.copy(self.stream, target, piece.ptr(), piece.byte_len()) }?;
            let Some(factor) = self.factor else { return Ok(()) };
            // SAFETY: the layout aligns and pads the piece's room, and no peer reads it yet.
            unsafe {
                gpu.scale(self.stream, RawBuffer::new(target, piece.len(), piece.dtype()), factor)
            }
        };
        match self.plan.input {
            Input::Whole(input) => stage(rank, input)?,
            Input::Scattered(input, parts) => {
                for (to, part) in parts.split(input, layout.ranks).enumerate() {
                    stage(to, part)?;
                }
            }
        }

        for reader in peers.filter(|&peer| pattern.sends(rank, peer)) {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_set(self.stream, self.slot(rank, reader), SlotState::Full) }?;
        }
        Ok(())
    }

    /// Waits until the slots that this rank reads are full, reads them, and marks them empty.
    ///
    /// # Safety
    /// The stream is live, the plan's buffers and the staging memory last until the queued work is
    /// done, and `range` covers at most `piece_bytes`.
    unsafe fn read_slots(&self) -> Result<()> {
        let &Staging { gpu, ref flags, layout, rank, .. } = self.staging;
        let senders = (0..layout.ranks).filter(|&from| self.plan.pattern.sends(from, rank));
        let sending_peers = senders.clone().filter(|&from| from != rank);

        for peer in sending_peers.clone() {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_wait(self.stream, self.slot(peer, rank), SlotState::Full) }?;
        }

        let copy_out = |from: usize, part: RawBuffer| {
            let piece = part.slice(self.range.clone());
            let source = self.piece_address(from, rank);
            // SAFETY: the piece lies within the output, and is no longer than its room in the slot.
            // The sender does not write the slot while it is full.
            unsafe { gpu.copy(self.stream, piece.ptr(), source, piece.byte_len()) }
        };
        match self.plan.output {
            Output::Reduced(output, op) => {
                let piece = output.slice(self.range.clone());
                let sources = senders.map(|from| self.piece_address(from, rank));
                // SAFETY: the layout aligns and pads each source, and its sender does not write it
                // while it is full. A rank that has no senders is not the root, so its output is empty.
                unsafe { gpu.reduce(self.stream, piece, sources, op) }?;
            }
            Output::Gathered(output, parts) => {
                for from in senders {
                    copy_out(from, parts.of(output, from))?;
                }
            }
            Output::Whole(output) => {
                for from in senders {
                    copy_out(from, output)?;
                }
            }
        }

        for peer in sending_peers {
            // SAFETY: the stream is live, and the flags last as long as the staging memory.
            unsafe { flags.stream_set(self.stream, self.slot(peer, rank), SlotState::Empty) }?;
        }
        Ok(())
    }
}
