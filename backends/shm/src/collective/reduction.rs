//! The collectives that compute.
//!
//! Each element is reduced over all ranks at once and in rank order, so the result depends neither on
//! the algorithm nor on the chunk size.

use rankwise_backend::reduce::Reducer;
use rankwise_backend::{Parts, RawBuffer, ReduceOp, Result};
use smallvec::SmallVec;

use super::chunks::{chunk_ranges, elements_in};
use crate::copy::Copier;
use crate::lanes::Exchange;
use crate::layout::MAX_RANKS;

/// While a rank reads no more than this from all its peers together, the one-shot algorithm is the
/// faster: its saved swap outweighs its repeated arithmetic.
pub const MAX_ONE_SHOT_BYTES: usize = 8 << 10;

/// A list with an entry for each rank, which never allocates.
pub type PerRank<T> = SmallVec<[T; MAX_RANKS]>;

/// Reduces into `output` on `root`, or on every rank if there is no root.
///
/// - *One-shot*, for short messages: each rank publishes its input, and reduces all inputs itself.
/// - *Two-shot*, for long ones: each round is a reduce-scatter and then an all-gather. A rank reduces
///   one shard, and sends the result back in the lanes that brought the operands.
///
/// # Safety
/// Both buffers are valid host memory, and are equal or disjoint. `output` is as long as `input` on
/// the ranks that get the result, and empty on the others.
pub unsafe fn reduce(
    exchange: &Exchange<'_>,
    input: RawBuffer,
    output: RawBuffer,
    op: ReduceOp,
    root: Option<usize>,
) -> Result<()> {
    let peers = exchange.peers;
    let dtype = input.dtype();
    let rank = peers.rank();
    let size = peers.size();
    let reducer = Reducer::new(dtype, op)?;
    let gets_result = |rank| root.is_none_or(|root| root == rank);

    let bytes = input.byte_len();
    let is_one_shot = bytes <= exchange.chunk_bytes() && bytes * (size - 1) <= MAX_ONE_SHOT_BYTES;
    if is_one_shot {
        // SAFETY: `input` is readable and no longer than a chunk, which fits a lane.
        unsafe { exchange.publish(input, Copier::Plain) };
        exchange.swap()?;
        if gets_result(rank) {
            let operand_of = |peer| exchange.published(peer, bytes);
            // SAFETY: each peer published `bytes`, which stay readable until the next swap. On this
            // rank `output` is that long too, and is equal to `input` or disjoint from it.
            unsafe { reduce_operands(exchange, reducer, input, operand_of, &[output.ptr()]) };
        }
        return Ok(());
    }

    let shard_bytes = bytes.div_ceil(size).next_multiple_of(64).min(exchange.chunk_bytes());
    let shard_len = elements_in(shard_bytes, dtype);
    let shards = Parts::Even(shard_len);
    let is_in_place = input.ptr() == output.ptr();
    // In place, the output's cache lines were just read, so streaming stores would gain nothing.
    let copy_out = if is_in_place { Copier::Plain } else { Copier::for_output(output) };
    let copy_in = Copier::for_input(input);
    for round in chunk_ranges(input.len(), shard_len * size) {
        let input = input.slice(round.clone());
        let output = output.slice(round);
        let own_shard = shards.of(input, rank);
        let lane = |peer| exchange.lane(peer, own_shard.byte_len());

        // SAFETY: the shards lie within `input` and are no longer than a chunk, which fits a lane.
        unsafe { exchange.scatter_to_lanes(|peer| shards.of(input, peer), copy_in) };
        exchange.swap()?;

        let mut targets = PerRank::new();
        for target in (0..size).filter(|&target| gets_result(target)) {
            targets.push(if target == rank { shards.of(output, rank).ptr() } else { lane(target) });
        }
        // SAFETY: this rank holds the lanes, and each has a peer's operand for `own_shard`. A target
        // is one of those very operands, or this rank's shard of `output`, which is equal to
        // `own_shard` or disjoint from it.
        unsafe { reduce_operands(exchange, reducer, own_shard, |peer| lane(peer), &targets) };
        exchange.swap()?;

        for peer in peers.iter() {
            let shard = shards.of(output, peer);
            // SAFETY: this rank holds the lane, in which the peer left the result for that shard.
            // The shard lies within `output`, and so is empty on a rank that gets no result.
            unsafe { copy_out.fill(shard, exchange.lane(peer, shard.byte_len())) };
        }
    }
    Ok(())
}

/// # Safety
/// Both buffers are valid host memory. `output` is as long as this rank's part of `input`, and either
/// is that part or is disjoint from `input`.
pub unsafe fn reduce_scatter(
    exchange: &Exchange<'_>,
    input: RawBuffer,
    output: RawBuffer,
    parts: Parts<'_>,
    op: ReduceOp,
) -> Result<()> {
    let reducer = Reducer::new(input.dtype(), op)?;
    for range in chunk_ranges(parts.longest(), elements_in(exchange.chunk_bytes(), input.dtype())) {
        let piece_for = |rank| parts.of(input, rank).slice(range.clone());
        let own_piece = piece_for(exchange.peers.rank());
        let operand_of = |peer| exchange.lane(peer, own_piece.byte_len()).cast_const();

        // SAFETY: the pieces lie within `input`, and a chunk fits a lane.
        unsafe { exchange.scatter_to_lanes(piece_for, Copier::for_input(input)) };
        exchange.swap()?;

        let target = output.slice(range.clone()).ptr();
        // SAFETY: this rank holds the lanes, and each has a peer's operand for `own_piece`. The
        // target is as long as `own_piece`, and is equal to it or disjoint from it.
        unsafe { reduce_operands(exchange, reducer, own_piece, operand_of, &[target]) };
    }
    Ok(())
}

/// Reduces `own_operand` with `operand_of(peer)` for every peer, and writes the result to each target.
///
/// # Safety
/// All operands and targets are valid for as many elements as `own_operand` has, and no other rank
/// writes an operand or touches a target meanwhile. A target is equal to an operand or disjoint from it.
#[inline]
pub unsafe fn reduce_operands(
    exchange: &Exchange<'_>,
    reducer: Reducer,
    own_operand: RawBuffer,
    operand_of: impl Fn(usize) -> *const u8,
    targets: &[*mut u8],
) {
    let mut sources = PerRank::new();
    for rank in 0..exchange.peers.size() {
        sources.push(if rank == exchange.peers.rank() {
            own_operand.ptr().cast_const()
        } else {
            operand_of(rank)
        });
    }
    // SAFETY: `Reducer::run` needs sources and targets that are valid for this length, undisturbed,
    // and equal or disjoint. This function requires the same of the operands and the targets.
    unsafe { reducer.run(&sources, targets, own_operand.len()) }
}
