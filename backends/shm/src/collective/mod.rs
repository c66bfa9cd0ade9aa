//! The collectives, each written as a sequence of swaps (see `lanes.rs`).
//!
//! Every rank must make the same number of swaps. That number depends only on what the fingerprint
//! covers, and the first swap compares the fingerprints before any rank reads a peer's data.

mod chunks;
mod coalesced;
mod counts;
mod direct;
mod movement;
mod plan;
mod reduction;

use rankwise_backend::{Error, Op, Parts, Result};

use self::plan::Pieces::{Divided, OnlyFor};
use crate::lanes::Exchange;
use crate::windows::Windows;

/// Runs a collective to its end.
///
/// # Safety
/// `op` keeps the rules of [`Op`], and its buffers are valid host memory that is left alone until this
/// returns. No other launch runs on this communicator meanwhile.
pub unsafe fn run(exchange: &Exchange<'_>, windows: &Windows, op: &Op<'_>) -> Result<()> {
    // SAFETY: `try_run` has this function's conditions.
    if windows.has_had_any() && unsafe { direct::try_run(exchange, windows, op) }? {
        return Ok(());
    }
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
                let sent_to = Divided { buffer: input, parts: input_parts };
                let received_from = Divided { buffer: output, parts: output_parts };
                let count = even_count(input_parts);
                movement::all_to_all(exchange, sent_to, received_from, input, output, count)
            }
            // A gather is an all-to-all in which only the root receives.
            Op::Gather { input, output, parts, root } => {
                let sent_to = OnlyFor { rank: root, buffer: input };
                let received_from = Divided { buffer: output, parts };
                let count = even_count(parts);
                movement::all_to_all(exchange, sent_to, received_from, input, output, count)
            }
            // A scatter is an all-to-all in which only the root sends.
            Op::Scatter { input, output, parts, root } => {
                let sent_to = Divided { buffer: input, parts };
                let received_from = OnlyFor { rank: root, buffer: output };
                let count = even_count(parts);
                movement::all_to_all(exchange, sent_to, received_from, input, output, count)
            }
            Op::Coalesced(calls) => {
                coalesced::run(exchange, calls, |call| run(exchange, windows, call))
            }
            Op::Barrier => exchange.swap(),
            _ => Err(Error::unsupported(op.kind())),
        }
    }
}

/// The count of every part, if the parts are even.
fn even_count(parts: Parts<'_>) -> Option<usize> {
    match parts {
        Parts::Even(count) => Some(count),
        _ => None,
    }
}
