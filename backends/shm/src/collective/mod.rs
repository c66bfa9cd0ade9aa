//! The collectives, each written as a sequence of swaps (see `lanes.rs`).
//!
//! Every rank must make the same number of swaps. That number depends only on what the fingerprint
//! covers, and the first swap compares the fingerprints before any rank reads a peer's data.

mod chunks;
mod counts;
mod movement;
mod reduction;

use rankwise_backend::{Error, Op, Parts, RawBuffer, Result};

use crate::lanes::Exchange;

/// Runs a collective to its end.
///
/// # Safety
/// `op` keeps the rules of [`Op`], and its buffers are valid host memory that is left alone until this
/// returns. No other launch runs on this communicator meanwhile.
pub unsafe fn run(exchange: &Exchange<'_>, op: &Op<'_>) -> Result<()> {
    // SAFETY: each function below needs valid buffers with the lengths and the overlap that `Op`
    // prescribes for its collective, and gets the fields of that very variant.
    unsafe {
        match *op {
            Op::AllReduce { input, output, op } => {
                reduction::reduce(exchange, input, output, op, None)
            }
            Op::Reduce { input, output, op, root } => {
                reduction::reduce(exchange, input, output, op, Some(root))
            }
            Op::ReduceScatter { input, output, parts, op } => {
                reduction::reduce_scatter(exchange, input, output, parts, op)
            }
            Op::Broadcast { buffer, root } => movement::broadcast(exchange, buffer, root),
            Op::AllGather { input, output, parts } => {
                movement::all_gather(exchange, input, output, parts)
            }
            Op::AllToAll { input, input_parts, output, output_parts } => {
                let sent_to = part_per_rank(input, input_parts);
                let received_from = part_per_rank(output, output_parts);
                let count = even_count(input_parts);
                movement::all_to_all(exchange, sent_to, received_from, input, output, count)
            }
            // A gather is an all-to-all in which only the root receives.
            Op::Gather { input, output, parts, root } => {
                let sent_to = whole_for_root(input, root);
                let received_from = part_per_rank(output, parts);
                let count = even_count(parts);
                movement::all_to_all(exchange, sent_to, received_from, input, output, count)
            }
            // A scatter is an all-to-all in which only the root sends.
            Op::Scatter { input, output, parts, root } => {
                let sent_to = part_per_rank(input, parts);
                let received_from = whole_for_root(output, root);
                let count = even_count(parts);
                movement::all_to_all(exchange, sent_to, received_from, input, output, count)
            }
            Op::Barrier => exchange.swap(),
            _ => Err(Error::unsupported(op.kind())),
        }
    }
}

/// Maps each rank to its part of `buffer`.
fn part_per_rank(buffer: RawBuffer, parts: Parts<'_>) -> impl Fn(usize) -> RawBuffer {
    move |rank| parts.of(buffer, rank)
}

/// Maps `root` to all of `buffer`, and every other rank to an empty buffer.
fn whole_for_root(buffer: RawBuffer, root: usize) -> impl Fn(usize) -> RawBuffer {
    move |rank| if rank == root { buffer } else { RawBuffer::empty(buffer.dtype()) }
}

/// The count of every part, if the parts are even.
fn even_count(parts: Parts<'_>) -> Option<usize> {
    match parts {
        Parts::Even(count) => Some(count),
        _ => None,
    }
}
