//! A fingerprint is a hash of everything in a call that all ranks must agree on.
//!
//! It leaves out what may differ: source lines, addresses, and counts that only one rank knows.

pub(crate) use rankwise_backend::__private::transfer_fingerprint as of_transfer;
use rankwise_backend::{Op, OpKind, Parts};

use super::PackedSummary;
use crate::util::hash::{mix, of_bytes};

/// The `collective` of a transfer that the application asked for itself.
pub(crate) const NO_COLLECTIVE: u64 = 0;

#[inline]
pub(crate) fn of_op(op: &Op<'_>, summary: PackedSummary, label_hash: Option<u64>) -> u64 {
    let mut hash = mix(0, summary.fields);
    if let Some(label_hash) = label_hash {
        hash = mix(hash, label_hash);
    }
    if let Op::AllGather { parts: Parts::Uneven(counts), .. }
    | Op::ReduceScatter { parts: Parts::Uneven(counts), .. } = op
    {
        return counts.iter().fold(hash, |hash, &count| mix(hash, count as u64));
    }
    if let Op::Extension { call, output, .. } = op {
        let hash = mix(mix(hash, of_bytes(call.arguments)), output.dtype() as u64);
        return if call.is_uneven {
            hash
        } else {
            mix(mix(hash, summary.count), output.len() as u64)
        };
    }
    match op.kind() {
        // Each of their counts is known to two ranks only, which compare it as they would a transfer.
        OpKind::AllToAllUneven | OpKind::GatherUneven | OpKind::ScatterUneven => hash,
        _ => mix(hash, summary.count),
    }
}
