//! Coalesced calls. The short ones share the lanes, so that one swap serves as many of them as fit.

use rankwise_backend::{Op, Result};

use super::plan::Plan;
use super::reduction::MAX_ONE_SHOT_BYTES;
use crate::copy::Copier;
use crate::lanes::Exchange;

/// Each piece starts at a multiple of this in its lane.
const PIECE_ALIGNMENT: usize = 16;

/// Runs the short calls, and has `run_alone` run the others. Those gain little from saving a swap.
///
/// # Safety
/// Each call keeps the rules of [`Op`], and its buffers are valid host memory. No output overlaps a buffer of
/// another call.
pub unsafe fn run(
    exchange: &Exchange<'_>,
    calls: &[Op<'_>],
    run_alone: impl Fn(&Op<'_>) -> Result<()>,
) -> Result<()> {
    let peers = exchange.peers;
    let max_piece_bytes =
        exchange.chunk_bytes().min(MAX_ONE_SHOT_BYTES / (peers.size() - 1).max(1));
    let mut together = Vec::with_capacity(calls.len());
    let mut used_bytes = 0;
    for call in calls {
        match Plan::new(call, peers.rank()) {
            Some(plan) if plan.piece_bytes <= max_piece_bytes => {
                if used_bytes + room_for(&plan) > exchange.chunk_bytes() {
                    // SAFETY: the plans are of valid calls, and their pieces fit a chunk.
                    unsafe { run_together(exchange, &together, used_bytes) }?;
                    together.clear();
                    used_bytes = 0;
                }
                used_bytes += room_for(&plan);
                together.push(plan);
            }
            _ => run_alone(call)?,
        }
    }
    if together.is_empty() {
        return Ok(());
    }
    // SAFETY: the plans are of valid calls, and their pieces fit a chunk.
    unsafe { run_together(exchange, &together, used_bytes) }
}

fn room_for(plan: &Plan<'_>) -> usize {
    plan.piece_bytes.next_multiple_of(PIECE_ALIGNMENT)
}

/// # Safety
/// The plans are of calls that [`run`] was given. Their rooms add up to `bytes`, which fit a lane.
unsafe fn run_together(exchange: &Exchange<'_>, plans: &[Plan<'_>], bytes: usize) -> Result<()> {
    for peer in exchange.peers.iter() {
        let mut target = exchange.lane(peer, bytes);
        for plan in plans {
            let piece = plan.sent.of(peer);
            // SAFETY: the piece lies within an input and fits its room in the lane, which this rank holds.
            unsafe { Copier::Plain.copy(target, piece.ptr(), piece.byte_len()) };
            target = target.wrapping_add(room_for(plan));
        }
    }
    exchange.swap()?;
    let mut offset = 0;
    for plan in plans {
        let piece_from = |peer| exchange.lane(peer, bytes).wrapping_add(offset).cast_const();
        // SAFETY: this rank holds the lanes. The fingerprint has shown that each peer has the same calls, and
        // so has put its piece at the same offset.
        unsafe { plan.write_output(exchange, piece_from, Copier::Plain) }?;
        offset += room_for(plan);
    }
    Ok(())
}
