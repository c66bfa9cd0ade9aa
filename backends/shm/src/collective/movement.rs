//! The collectives that only move data.

use std::time::Instant;

use rankwise_backend::{Parts, RawBuffer, Result};

use super::chunks::{chunk_ranges, elements_in};
use super::counts::agree_on_counts;
use super::plan::Pieces;
use crate::copy::Copier;
use crate::copy_tuner::CopyTuner;
use crate::lanes::Exchange;

/// A broadcast is not cut into smaller chunks than this, since each swap costs a round trip.
const MIN_BROADCAST_CHUNK_BYTES: usize = 16 << 10;

/// # Safety
/// `buffer` is valid host memory, which is writable on every rank but `root`.
pub unsafe fn broadcast(exchange: &Exchange<'_>, buffer: RawBuffer, root: usize) -> Result<()> {
    // The root fills one chunk while its peers read the one before, and two chunks are enough for
    // that overlap. With more ranks than cores nothing overlaps and each swap waits for the
    // scheduler, so the chunks are then as large as possible.
    let preferred_bytes = if exchange.peers.is_oversubscribed() {
        usize::MAX
    } else {
        (buffer.byte_len() / 2).next_multiple_of(64)
    };
    let chunk_bytes = preferred_bytes.max(MIN_BROADCAST_CHUNK_BYTES).min(exchange.lane_capacity());

    let is_root = exchange.peers.rank() == root;
    let tuner = exchange.copy_tuner(buffer.byte_len()).filter(|_| is_root);
    let uses_streaming = tuner.is_some_and(CopyTuner::next_uses_streaming);
    let copy_in = if uses_streaming { Copier::Streaming } else { Copier::for_input(buffer) };
    let copy_out = Copier::for_output(buffer);

    // The timing starts after the first swap, so that it leaves out the wait for late ranks.
    let mut timing_start = None;
    for range in chunk_ranges(buffer.len(), elements_in(chunk_bytes, buffer.dtype())) {
        let piece = buffer.slice(range);
        if is_root {
            // SAFETY: the piece lies within `buffer`, and `chunk_bytes` fits a lane.
            unsafe { exchange.publish(piece, copy_in) };
        }
        exchange.swap()?;
        if !is_root {
            // SAFETY: the piece lies within `buffer`. The root published a piece of the same length,
            // which stays readable until the next swap.
            unsafe { copy_out.fill(piece, exchange.published(root, piece.byte_len())) };
        }
        if timing_start.is_none() && tuner.is_some() {
            timing_start = Some(Instant::now());
        }
    }
    if let (Some(tuner), Some(start)) = (tuner, timing_start) {
        tuner.record(uses_streaming, buffer.byte_len() - chunk_bytes, start.elapsed());
    }
    Ok(())
}

/// # Safety
/// Both buffers are valid host memory. `input` is as long as this rank's part of `output`, and either
/// is that part or is disjoint from `output`.
pub unsafe fn all_gather(
    exchange: &Exchange<'_>,
    input: RawBuffer,
    output: RawBuffer,
    parts: Parts<'_>,
) -> Result<()> {
    let copy_out = Copier::for_output(output);
    let own_part = parts.of(output, exchange.peers.rank());
    for range in chunk_ranges(parts.longest(), elements_in(exchange.chunk_bytes(), input.dtype())) {
        let own_piece = input.slice(range.clone());
        // SAFETY: the piece lies within `input`, and a chunk fits a lane.
        unsafe { exchange.publish(own_piece, Copier::for_input(input)) };
        exchange.swap_overlapping(|| {
            // SAFETY: `input` and `own_part` are equally long, and are equal or disjoint.
            unsafe { copy_out.fill(own_part.slice(range.clone()), own_piece.ptr()) }
        })?;
        for peer in exchange.peers.iter() {
            let piece = parts.of(output, peer).slice(range.clone());
            // SAFETY: the piece lies within `output`. The peer published a piece of the same length,
            // which stays readable until the next swap.
            unsafe { copy_out.fill(piece, exchange.published(peer, piece.byte_len())) };
        }
    }
    Ok(())
}

/// Sends `sent_to.of(rank)` to each rank, and fills `received_from.of(rank)` with what that rank sends.
///
/// `even_count` is the number of elements in every part that is not empty. Without one, the ranks
/// first compare their counts.
///
/// # Safety
/// `sent_to` gives parts of `input` and `received_from` gives parts of `output`, which are valid host
/// memory. This rank's own two parts are equally long, and are equal or disjoint.
pub unsafe fn all_to_all(
    exchange: &Exchange<'_>,
    sent_to: Pieces<'_>,
    received_from: Pieces<'_>,
    input: RawBuffer,
    output: RawBuffer,
    even_count: Option<usize>,
) -> Result<()> {
    let largest_count = match even_count {
        Some(count) => count,
        None => agree_on_counts(exchange, &|to| sent_to.of(to).len(), &|from| {
            received_from.of(from).len()
        })?,
    };
    let rank = exchange.peers.rank();
    let copy_in = Copier::for_input(input);
    let copy_out = Copier::for_output(output);
    for range in chunk_ranges(largest_count, elements_in(exchange.chunk_bytes(), output.dtype())) {
        // SAFETY: the pieces lie within `input`, and a chunk fits a lane.
        unsafe { exchange.scatter_to_lanes(|peer| sent_to.of(peer).slice(range.clone()), copy_in) };
        exchange.swap_overlapping(|| {
            let own_piece = sent_to.of(rank).slice(range.clone());
            // SAFETY: this rank's own two parts are equally long, and are equal or disjoint.
            unsafe { copy_out.fill(received_from.of(rank).slice(range.clone()), own_piece.ptr()) };
        })?;
        for peer in exchange.peers.iter() {
            let piece = received_from.of(peer).slice(range.clone());
            // SAFETY: the piece lies within `output`, and this rank holds the lane. The peer put a
            // piece of the same length there, as the fingerprint or `agree_on_counts` has shown.
            unsafe { copy_out.fill(piece, exchange.lane(peer, piece.byte_len())) };
        }
    }
    Ok(())
}
