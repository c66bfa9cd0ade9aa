//! The collectives, as rounds in which each rank stages a piece of its input and reads its peers'.
//!
//! Each round costs a switch between the ranks' CUDA contexts, which takes longer than the GPU needs
//! to process 64 MiB. So each rank reduces the whole of a piece by itself, where a ring algorithm would
//! do less arithmetic but synchronise many times.

use std::ops::Range;

use rankwise_backend::{Launch, RawBuffer, ReduceOp, Result};

use crate::handshake::Handshake;
use crate::plan::{Input, Output, Plan};
use crate::staging::Staging;

/// Queues a collective in the launch's stream. `parity` selects the next slot, and flips with each round.
///
/// # Safety
/// The operation keeps the rules of [`Op`](rankwise_backend::Op). The stream is live, and is ordered after the communicator's previous
/// launch. The buffers are on this GPU, and they and `staging` last until the queued work is done.
pub unsafe fn enqueue(staging: &Staging, parity: &mut usize, launch: &Launch<'_>) -> Result<()> {
    let plan = Plan::new(*launch.op)?;
    let stream = launch.stream;
    let is_scaled = launch.op.reduction() == Some(ReduceOp::PreMulSum);
    let factor = if is_scaled { Some(launch.premul_factor()?) } else { None };
    let piece_bytes = match plan.input {
        Input::Whole(_) => staging.layout.part_bytes(1),
        Input::Scattered(..) => staging.layout.part_bytes(staging.layout.ranks),
    };
    let piece_len = piece_bytes / plan.element_bytes();
    for start in (0..plan.max_len).step_by(piece_len) {
        let range = start..start + piece_len;
        let handshake = Handshake { staging, stream, pattern: plan.pattern, parity: *parity };
        let round = Round { handshake, plan: &plan, factor, piece_bytes, range };
        // SAFETY: the stream is live, and the buffers and `staging` last until the work is done.
        // `range` covers at most `piece_bytes`, and the handshake guards the slots.
        unsafe {
            handshake.write_own_slot(|| round.stage_input())?;
            handshake.read_slots(|| round.write_output())?;
        }
        *parity ^= 1;
    }
    Ok(())
}

/// One round of a collective, which moves the elements in `range` of the whole input or of each part.
struct Round<'a> {
    handshake: Handshake<'a>,
    plan: &'a Plan<'a>,
    /// What this rank's input is multiplied by as it is staged.
    factor: Option<f64>,
    /// The room for one piece in a slot.
    piece_bytes: usize,
    range: Range<usize>,
}

impl Round<'_> {
    /// Where the piece from one rank to another is staged.
    fn piece_address(&self, from: usize, to: usize) -> *mut u8 {
        let slot_address = self.handshake.slot_address(from);
        match self.plan.input {
            Input::Whole(_) => slot_address,
            Input::Scattered(..) => slot_address.wrapping_add(to * self.piece_bytes),
        }
    }

    /// # Safety
    /// The stream is live, the plan's buffers and the staging memory last until the queued work is
    /// done, and `range` covers at most `piece_bytes`. No peer reads this rank's slot.
    unsafe fn stage_input(&self) -> Result<()> {
        let Handshake { staging: &Staging { gpu, layout, rank, .. }, stream, .. } = self.handshake;
        let stage = |to: usize, part: RawBuffer| {
            let piece = part.slice(self.range.clone());
            let target = self.piece_address(rank, to);
            // SAFETY: the piece lies within the input and fits its room in the slot. No peer reads the slot.
            unsafe { gpu.copy(stream, target, piece.ptr(), piece.byte_len()) }?;
            let Some(factor) = self.factor else { return Ok(()) };
            // SAFETY: the layout aligns and pads the piece's room, and no peer reads it yet.
            unsafe { gpu.scale(stream, RawBuffer::new(target, piece.len(), piece.dtype()), factor) }
        };
        match self.plan.input {
            Input::Whole(input) => stage(rank, input)?,
            Input::Scattered(input, parts) => {
                for (to, part) in parts.split(input, layout.ranks).enumerate() {
                    stage(to, part)?;
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// The stream is live, the plan's buffers and the staging memory last until the queued work is
    /// done, and `range` covers at most `piece_bytes`. The senders' slots are full.
    unsafe fn write_output(&self) -> Result<()> {
        let Handshake { staging: &Staging { gpu, rank, .. }, stream, .. } = self.handshake;
        let senders = self.handshake.senders();
        let copy_out = |from: usize, part: RawBuffer| {
            let piece = part.slice(self.range.clone());
            let source = self.piece_address(from, rank);
            // SAFETY: the piece lies within the output, and is no longer than its room in the slot.
            // The sender does not write the slot while it is full.
            unsafe { gpu.copy(stream, piece.ptr(), source, piece.byte_len()) }
        };
        match self.plan.output {
            Output::Reduced(output, op) => {
                let piece = output.slice(self.range.clone());
                let sources = senders.map(|from| self.piece_address(from, rank));
                // SAFETY: the layout aligns and pads each source, and its sender does not write it
                // while it is full. A rank that has no senders is not the root, so its output is empty.
                unsafe { gpu.reduce(stream, piece, sources, op) }?;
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
        Ok(())
    }
}
