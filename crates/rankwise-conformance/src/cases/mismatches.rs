//! Cases in which the ranks make different calls.
//!
//! The group's desync check normally finds a mismatch in the background. It is switched off for a
//! backend that sets `compares_calls`, so such a backend has to fail the call itself.

use rankwise::{ErrorKind, ProcessGroup, ReduceOp, Result};

use super::case::Case;
use crate::context::Context;
use crate::failure::{CaseResult, ensure};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("mismatch/collective", 2, collective),
        Case::new("mismatch/coalesced", 2, coalesced),
        Case::new("mismatch/transfer", 2, transfer),
        Case::new("mismatch/call_after_a_peers_destroy", 2, call_after_a_peers_destroy),
    ]
}

// The byte counts agree in all these cases. Otherwise a library that compares nothing, such as NCCL,
// could overrun a buffer.
fn collective(context: &Context) -> CaseResult {
    let group = connected_group(context)?;
    let op = if group.rank() == 0 { ReduceOp::Max } else { ReduceOp::Sum };
    let mut buffer = context.upload(&[1.0_f32; 4])?;
    let result = group.all_reduce(&mut buffer, op);
    check_mismatch_is_reported(&group, result)
}

fn coalesced(context: &Context) -> CaseResult {
    let group = connected_group(context)?;
    let last_op = if group.rank() == 0 { ReduceOp::Max } else { ReduceOp::Sum };
    let mut first = context.upload(&[1.0_f32; 4])?;
    let mut last = context.upload(&[1.0_f32; 4])?;
    let result = group.coalesce(|calls| {
        calls.all_reduce(&mut first, ReduceOp::Sum);
        calls.all_reduce(&mut last, last_op);
    });
    check_mismatch_is_reported(&group, result)
}

fn transfer(context: &Context) -> CaseResult {
    let group = connected_group(context)?;
    let integers = context.upload(&[1_i32; 4])?;
    let mut floats = context.upload(&[0.0_f32; 4])?;
    match group.rank() {
        // A send may complete before its receive begins, so the sender need not get an error.
        0 => drop(group.send(&integers, 1).and_then(|()| group.destroy())),
        1 => check_mismatch_is_reported(&group, group.recv(&mut floats, 0))?,
        _ => drop(group.destroy()),
    }
    abort_everywhere(context, &group)
}

/// The error may come from the call itself, or as late as from `destroy`.
fn check_mismatch_is_reported(group: &ProcessGroup, call: Result<()>) -> CaseResult {
    let result = call.and_then(|()| group.synchronize());
    ensure!(
        result.is_err() || !group.backend_info().compares_calls,
        "calls that disagree succeeded; compare their fingerprints, or do not claim compares_calls"
    );
    let kind = result.and_then(|()| group.destroy()).map_err(|error| error.kind());
    ensure!(kind == Err(ErrorKind::Mismatch), "calls that disagree gave {kind:?}");
    Ok(())
}

fn call_after_a_peers_destroy(context: &Context) -> CaseResult {
    let group = connected_group(context)?;
    let mut buffer = context.upload(&[0_i32; 4])?;
    if group.rank() == 0 {
        let result = group.recv(&mut buffer, 1).and_then(|()| group.synchronize());
        let kind = result.map_err(|error| error.kind());
        ensure!(
            kind == Err(ErrorKind::PeerLost),
            "a receive from a rank that has left gave {kind:?}"
        );
    } else {
        drop(group.destroy());
    }
    abort_everywhere(context, &group)
}

/// A new group that every rank has finished setting up, so that no rank sees the failure too early.
fn connected_group(context: &Context) -> CaseResult<ProcessGroup> {
    let group = context.fresh_group()?;
    group.barrier()?;
    context.store_barrier()?;
    Ok(group)
}

/// A rank that took no part may not have learned of the failure yet. The abort keeps that rank from
/// meeting it while the case's groups are destroyed.
fn abort_everywhere(context: &Context, group: &ProcessGroup) -> CaseResult {
    context.store_barrier()?;
    group.abort("on purpose");
    Ok(())
}
