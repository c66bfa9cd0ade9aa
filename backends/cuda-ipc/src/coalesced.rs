//! Coalesced calls, which share a slot so that the ranks meet once for as many as fit.
//!
//! A copy or a kernel for each of many short calls would take longer than that meeting. So one kernel makes
//! many copies, and consecutive reductions of one kind are a single one, whose result is then copied out.
//!
//! ```text
//! | call 1 | call 2: for rank 0, for rank 1 | ... | the results of joined reductions, at their inputs' offsets |
//! |<------------ first half of the slot --------->|<-------------------- second half ------------------------>|
//! ```

use rankwise_backend::{Launch, Op, RawBuffer, ReduceOp, Result};

use crate::collectives;
use crate::driver::{DeviceCopy, VECTOR_BYTES};
use crate::handshake::Handshake;
use crate::plan::{Input, Output, Pattern, Plan};
use crate::staging::Staging;

/// A call and its place, which is the same in every rank's slot.
struct Placed<'a> {
    plan: Plan<'a>,
    offset: usize,
    /// The room for one piece.
    piece_bytes: usize,
}

impl Placed<'_> {
    /// Where the piece for rank `to` is.
    fn offset_for(&self, to: usize) -> usize {
        match self.plan.input {
            Input::Whole(_) => self.offset,
            Input::Scattered(..) => self.offset + to * self.piece_bytes,
        }
    }
}

/// Reductions of one type and operator whose pieces lie back to back.
struct JoinedReduction {
    offset: usize,
    end: usize,
    op: ReduceOp,
    /// Each output, with the offset of its piece.
    outputs: Vec<OutputAt>,
}

struct OutputAt {
    buffer: RawBuffer,
    offset: usize,
}

/// Queues `calls` in the launch's stream. `parity` selects the next slot, and flips with each round.
///
/// # Safety
/// As for [`collectives::enqueue`], and `calls` are those of the launch.
pub unsafe fn enqueue(
    staging: &Staging,
    parity: &mut usize,
    launch: &Launch<'_>,
    calls: &[Op<'_>],
) -> Result<()> {
    let capacity = staging.layout.part_bytes(2);
    let run_round = |parity: &mut usize, placed: &[Placed<'_>]| {
        let handshake = Handshake {
            staging,
            stream: launch.stream,
            pattern: Pattern::AllToAll,
            parity: *parity,
        };
        *parity ^= 1;
        // SAFETY: the stream is live, and the buffers and `staging` last until the work is done. The calls fit
        // the first half of a slot, and the handshake guards the slots.
        unsafe {
            handshake.write_own_slot(|| stage_inputs(&handshake, placed))?;
            handshake.read_slots(|| write_outputs(&handshake, placed))
        }
    };
    let mut placed = Vec::with_capacity(calls.len());
    let mut used_bytes = 0;
    for call in calls {
        let plan = Plan::new(*call)?;
        let piece_bytes = (plan.max_len * plan.element_bytes()).next_multiple_of(VECTOR_BYTES);
        let bytes = match plan.input {
            Input::Whole(_) => piece_bytes,
            Input::Scattered(..) => piece_bytes * staging.layout.ranks,
        };
        if bytes > capacity || call.reduction() == Some(ReduceOp::PreMulSum) {
            let mut alone = *launch;
            alone.op = call;
            // SAFETY: each of the launch's calls is a valid operation.
            unsafe { collectives::enqueue(staging, parity, &alone) }?;
            continue;
        }
        if used_bytes + bytes > capacity {
            run_round(parity, &placed)?;
            placed.clear();
            used_bytes = 0;
        }
        placed.push(Placed { plan, offset: used_bytes, piece_bytes });
        used_bytes += bytes;
    }
    if used_bytes == 0 { Ok(()) } else { run_round(parity, &placed) }
}

/// # Safety
/// The stream is live, and all the memory lasts until the queued work is done. The calls fit this rank's slot,
/// which no peer reads.
unsafe fn stage_inputs(handshake: &Handshake<'_>, calls: &[Placed<'_>]) -> Result<()> {
    let &Staging { gpu, layout, rank, .. } = handshake.staging;
    let mut copies = Vec::with_capacity(calls.len());
    for call in calls {
        let mut stage = |to: usize, piece: RawBuffer| {
            let target = handshake.slot_address(rank).wrapping_add(call.offset_for(to));
            copies.push(DeviceCopy { to: target, from: piece.ptr(), bytes: piece.byte_len() });
        };
        match call.plan.input {
            Input::Whole(input)
                if (0..layout.ranks).any(|to| call.plan.pattern.sends(rank, to)) =>
            {
                stage(rank, input)
            }
            Input::Whole(_) => {}
            Input::Scattered(input, parts) => {
                parts.split(input, layout.ranks).enumerate().for_each(|(to, part)| stage(to, part));
            }
        }
    }
    // SAFETY: each piece lies within an input, and fits its own room in the slot.
    unsafe { gpu.copy_all(handshake.stream, &copies) }
}

/// # Safety
/// The stream is live, and all the memory lasts until the queued work is done. All ranks' slots are full, and
/// the calls fit their first halves.
unsafe fn write_outputs(handshake: &Handshake<'_>, calls: &[Placed<'_>]) -> Result<()> {
    let &Staging { gpu, layout, rank, .. } = handshake.staging;
    let address = |from: usize, offset: usize| handshake.slot_address(from).wrapping_add(offset);
    let mut copies = Vec::with_capacity(calls.len());
    let mut copy_out = |output: RawBuffer, from: *mut u8| {
        copies.push(DeviceCopy { to: output.ptr(), from, bytes: output.byte_len() });
    };
    let mut reductions = Vec::new();
    for call in calls {
        let offset = call.offset_for(rank);
        let senders = (0..layout.ranks).filter(|&from| call.plan.pattern.sends(from, rank));
        match call.plan.output {
            Output::Reduced(buffer, op) => join(&mut reductions, OutputAt { buffer, offset }, op),
            Output::Gathered(output, parts) => {
                senders.for_each(|from| copy_out(parts.of(output, from), address(from, offset)));
            }
            Output::Whole(output) => {
                senders.for_each(|from| copy_out(output, address(from, offset)))
            }
        }
    }

    let result_address = |offset: usize| address(rank, layout.part_bytes(2) + offset);
    for JoinedReduction { offset, end, op, outputs } in reductions {
        let mut target = outputs[0].buffer;
        if outputs.len() > 1 {
            target = RawBuffer::new(
                result_address(offset),
                (end - offset) / target.dtype().size(),
                target.dtype(),
            );
            outputs
                .iter()
                .for_each(|output| copy_out(output.buffer, result_address(output.offset)));
        }
        let sources = (0..layout.ranks).map(|from| address(from, offset));
        // SAFETY: each source is aligned and padded, and its sender does not write it while its slot is full. The
        // target is an output, or lies in the second half of this rank's slot, which no other rank uses.
        unsafe { gpu.reduce(handshake.stream, target, sources, op) }?;
    }
    // SAFETY: each target is a part of an output, and its source in a slot is as long. No two outputs overlap.
    unsafe { gpu.copy_all(handshake.stream, &copies) }
}

/// Adds a reduction to the last of `reductions` if it can, and otherwise starts a new one.
fn join(reductions: &mut Vec<JoinedReduction>, output: OutputAt, op: ReduceOp) {
    let OutputAt { buffer, offset } = output;
    if buffer.is_empty() {
        return;
    }
    let end = offset + buffer.byte_len().next_multiple_of(VECTOR_BYTES);
    match reductions.last_mut() {
        Some(last)
            if last.end == offset
                && last.op == op
                && last.outputs[0].buffer.dtype() == buffer.dtype() =>
        {
            last.end = end;
            last.outputs.push(output);
        }
        _ => reductions.push(JoinedReduction { offset, end, op, outputs: vec![output] }),
    }
}
