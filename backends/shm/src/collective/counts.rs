//! The check that precedes an uneven all-to-all, gather or scatter.
//!
//! In these, only the two ends of each part know its count, so the fingerprint cannot cover it. Two
//! extra swaps make up for that:
//!
//! 1. Each rank tells each peer how much it will send there, and the size of its largest part.
//! 2. Each rank tells all peers whether a count was not the one that it expects, so that all ranks
//!    fail with the same error.

use rankwise_backend::{Error, ErrorKind, Result};

use crate::lanes::Exchange;

/// The message of the first swap.
#[derive(Clone, Copy)]
#[repr(C)]
struct SendCounts {
    /// The elements that the sender has for the reader of this message.
    to_reader: usize,
    /// The most elements that the sender has for any rank.
    largest: usize,
}

/// The message of the second swap.
#[derive(Clone, Copy)]
#[repr(C)]
struct CheckResult {
    /// A rank that sends another count than expected, or [`NO_RANK`].
    wrong_sender: usize,
    sent: usize,
    expected: usize,
}

const NO_RANK: usize = usize::MAX;

/// Checks that every send count equals the matching receive count, and returns the largest of all.
pub fn agree_on_counts(
    exchange: &Exchange<'_>,
    send_count: &dyn Fn(usize) -> usize,
    receive_count: &dyn Fn(usize) -> usize,
) -> Result<usize> {
    let peers = exchange.peers;

    let mut largest = (0..peers.size()).map(send_count).max().unwrap_or(0);
    for peer in peers.iter() {
        let counts = SendCounts { to_reader: send_count(peer), largest };
        // SAFETY: this rank holds the lane, whose payload is aligned and has room for the message.
        unsafe { exchange.message_in_lane::<SendCounts>(peer).write(counts) };
    }
    exchange.swap()?;

    let mut own_result = CheckResult { wrong_sender: NO_RANK, sent: 0, expected: 0 };
    for peer in peers.iter() {
        // SAFETY: since the swap, this rank holds the lane in which `peer` wrote a `SendCounts`.
        let counts = unsafe { exchange.message_in_lane::<SendCounts>(peer).read() };
        largest = largest.max(counts.largest);
        let expected = receive_count(peer);
        if counts.to_reader != expected {
            own_result = CheckResult { wrong_sender: peer, sent: counts.to_reader, expected };
        }
    }
    for peer in peers.iter() {
        // SAFETY: this rank holds the lane, whose payload is aligned and has room for the message.
        unsafe { exchange.message_in_lane::<CheckResult>(peer).write(own_result) };
    }
    exchange.swap()?;

    for receiver in 0..peers.size() {
        let CheckResult { wrong_sender, sent, expected } = if receiver == peers.rank() {
            own_result
        } else {
            // SAFETY: since the swap, this rank holds the lane in which `receiver` wrote a
            // `CheckResult`.
            unsafe { exchange.message_in_lane::<CheckResult>(receiver).read() }
        };
        if wrong_sender != NO_RANK {
            let message = format!(
                "the ranks disagree about a count: one sends {sent} elements where the other \
                 expects {expected}"
            );
            let error = Error::new(ErrorKind::Mismatch, message);
            return Err(error.with_ranks([wrong_sender, receiver]));
        }
    }
    Ok(largest)
}
