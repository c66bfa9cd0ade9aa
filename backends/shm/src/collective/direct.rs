//! Collectives on registered memory, in which the ranks use each other's buffers and nothing is staged.
//!
//! 1. A swap tells all ranks where the others' buffers are. Unless all are in the same windows, the
//!    collective is staged after all.
//! 2. Each rank reads its pieces from the peers' inputs. In an all-reduce it reduces one shard, and writes that
//!    to every rank's output.
//! 3. A second swap tells each rank that its peers have finished with its buffers.
//!
//! A rank that fails has to return without that news, while a slow peer may still be in step 2. So it
//! [detaches](Window::detach) an output that peers write, and marks the collective as abandoned. A peer that
//! has read an input which its owner has changed since sees that mark, and fails too.

use std::sync::Arc;

use rankwise_backend::reduce::Reducer;
use rankwise_backend::{Op, Parts, RawBuffer, ReduceOp, Result};

use super::chunks::elements_in;
use super::plan::{Pieces, Plan};
use super::reduction::{PerRank, reduce_operands};
use crate::copy::Copier;
use crate::lanes::Exchange;
use crate::windows::{Window, Windows};

/// Shorter pieces are staged, since that takes only one swap.
const MIN_PIECE_BYTES: usize = 16 << 10;

/// The message of the first swap. Windows count from 1, so 0 stands for none.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Placement {
    input_window: u64,
    input_offset: usize,
    /// The window that peers may write. Only an all-reduce whose output is a whole buffer has one.
    output_window: u64,
}

/// Runs `op` if all ranks have its buffers in the same windows, and returns whether it did.
///
/// # Safety
/// `op` keeps the rules of [`Op`], and its buffers are valid host memory that is left alone until this returns.
#[inline(never)]
pub unsafe fn try_run(exchange: &Exchange<'_>, windows: &Windows, op: &Op<'_>) -> Result<bool> {
    // With a root that has all the work to do, staging is faster, since the other ranks do half the copying.
    if matches!(op, Op::Reduce { .. } | Op::Gather { .. } | Op::Scatter { .. }) {
        return Ok(false);
    }
    let rank = exchange.peers.rank();
    let Some(plan) = Plan::new(op, rank).filter(|plan| plan.piece_bytes >= MIN_PIECE_BYTES) else {
        return Ok(false);
    };
    let input_window = windows.find(op.input());
    let output_window = match *op {
        Op::AllReduce { output, .. } => {
            windows.find(output).filter(|window| window.is_whole(output))
        }
        _ => None,
    };
    let own = Placement {
        input_window: input_window.as_ref().map_or(0, |window| window.number),
        input_offset: input_window.as_ref().map_or(0, |window| window.offset_of(op.input())),
        output_window: output_window.as_ref().map_or(0, |window| window.number),
    };

    // A peer may begin as soon as it has this rank's placement, even if the swap then fails here.
    let mut guard =
        AbandonOnDrop { exchange, output_window: output_window.clone(), is_armed: true };
    for peer in exchange.peers.iter() {
        // SAFETY: this rank holds the lane, whose payload is aligned and has room for the message.
        unsafe { exchange.message_in_lane::<Placement>(peer).write(own) };
    }
    // If two ranks differ, every rank differs from one of them, and none begins.
    exchange.swap().inspect_err(|_| guard.is_armed = !exchange.has_peer_in_another_call())?;
    // SAFETY: until the next swap, this rank holds the lane in which `peer` wrote a `Placement`.
    let placement_of = |peer| unsafe { exchange.message_in_lane::<Placement>(peer).read() };
    let all_agree = exchange.peers.iter().map(placement_of).all(|theirs| {
        theirs.input_window == own.input_window && theirs.output_window == own.output_window
    });

    match (*op, input_window, output_window) {
        (Op::AllReduce { input, output, op }, Some(inputs), Some(outputs)) if all_agree => {
            let input_of =
                |peer| inputs.address(peer, placement_of(peer).input_offset).cast_const();
            // SAFETY: each rank's input and output lie in these windows and are as long as this rank's, as the
            // fingerprint has shown. Their owners leave them alone until the second swap.
            unsafe { reduce_own_shard(exchange, input, output, op, input_of, &outputs) }?;
        }
        (op, Some(inputs), _) if all_agree && !matches!(op, Op::AllReduce { .. }) => {
            // A divided input is divided alike on all ranks.
            let piece_offset = match plan.sent {
                Pieces::Divided { buffer: input, .. } => {
                    plan.sent.of(rank).ptr().addr() - input.ptr().addr()
                }
                _ => 0,
            };
            let piece_from = |peer| {
                inputs.address(peer, placement_of(peer).input_offset + piece_offset).cast_const()
            };
            // SAFETY: each peer's input lies in this window, and holds its piece for this rank at that offset.
            // In place, a peer writes only other pieces of it.
            unsafe { plan.write_output(exchange, piece_from, Copier::for_output(op.output())) }?;
        }
        _ => {
            guard.is_armed = false;
            return Ok(false);
        }
    }
    exchange.swap()?;
    guard.is_armed = false;
    exchange.peers.check_not_abandoned(exchange.deadline)?;
    Ok(true)
}

/// Reduces this rank's shard of all inputs, and writes it to the same shard of all outputs.
///
/// # Safety
/// `input` and `output` are equal or disjoint. Each peer has an input as long at `input_of(peer)`, and an output
/// at the start of its part of `outputs`. No other rank touches this rank's shard of any of those.
unsafe fn reduce_own_shard(
    exchange: &Exchange<'_>,
    input: RawBuffer,
    output: RawBuffer,
    op: ReduceOp,
    input_of: impl Fn(usize) -> *const u8,
    outputs: &Window,
) -> Result<()> {
    let peers = exchange.peers;
    // Shards are whole cache lines, so that no two ranks write the same one.
    let shard_bytes = input.byte_len().div_ceil(peers.size()).next_multiple_of(128);
    let shard = Parts::Even(elements_in(shard_bytes, input.dtype())).of(input, peers.rank());
    let offset = shard.ptr().addr() - input.ptr().addr();
    let mut targets = PerRank::new();
    targets.push(output.ptr().wrapping_add(offset));
    targets.extend(peers.iter().map(|peer| outputs.address(peer, offset)));
    let reducer = Reducer::new(input.dtype(), op)?;
    // SAFETY: the shard lies within every input and output, and a rank's two are equal or disjoint.
    unsafe {
        reduce_operands(
            exchange,
            reducer,
            shard,
            |peer| input_of(peer).wrapping_add(offset),
            &targets,
        )
    };
    Ok(())
}

/// Takes this rank's buffers away from its peers after an error or a panic.
struct AbandonOnDrop<'a> {
    exchange: &'a Exchange<'a>,
    output_window: Option<Arc<Window>>,
    is_armed: bool,
}

impl Drop for AbandonOnDrop<'_> {
    fn drop(&mut self) {
        if !self.is_armed {
            return;
        }
        self.exchange.peers.mark_abandoned();
        if let Some(window) = &self.output_window {
            // SAFETY: the whole buffer is the output of the launch that is failing.
            unsafe { window.detach() };
        }
    }
}
