//! Cases with buffers from `alloc`.

use rankwise::{DType, DeviceBuffer, ErrorKind, ProcessGroup, ReduceOp};

use super::case::Case;
use super::checks::{check_buffer, check_trial, run_and_check};
use crate::context::Context;
use crate::failure::{CaseResult, ensure};
use crate::workload::{Form, Operation, Trial, Workload};

/// Long enough for a backend to take its special path, and no whole number of pages.
const COUNT: usize = 100_003;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("registered/every_operation", 1, every_operation),
        Case::new("registered/started_and_coalesced", 1, started_and_coalesced),
        Case::new("registered/dropped_at_different_times", 1, dropped_at_different_times),
        Case::new("registered/outlives_its_group", 1, outlives_its_group),
        Case::new("registered/on_one_rank_only", 2, on_one_rank_only),
    ]
}

fn registered(context: &Context, operation: Operation, form: Form, count: usize) -> Workload {
    let workload = context.workload(operation, form, DType::F32, count);
    Workload { is_registered: true, root: context.info.size - 1, ..workload }
}

fn every_operation(context: &Context) -> CaseResult {
    let group = context.group()?;
    for &operation in Operation::ALL.iter().filter(|&&operation| operation != Operation::Barrier) {
        for &form in operation.forms().iter().filter(|&&form| form != Form::Uneven) {
            for count in [3, COUNT] {
                run_and_check(&group, registered(context, operation, form, count))?;
            }
        }
    }
    Ok(())
}

fn started_and_coalesced(context: &Context) -> CaseResult {
    let group = context.group()?;
    let long = registered(context, Operation::AllReduce, Form::InPlace, COUNT);
    let short = registered(context, Operation::AllGather, Form::InPlace, 5);
    let trials = vec![long.prepare(&group)?, short.prepare(&group)?];
    let trials = Trial::start_coalesced_and_wait(trials, &group)?;
    check_trial(&group, long, &trials[0])?;
    check_trial(&group, short, &trials[1])
}

/// A new buffer, which must have held zeros, with `value` in each element.
fn alloc_filled(group: &ProcessGroup, value: f32) -> CaseResult<DeviceBuffer> {
    let mut buffer = group.alloc::<f32>(COUNT)?;
    check_buffer("a new buffer", &buffer, &vec![0.0_f32; COUNT])?;
    buffer.write_bytes(&value.to_ne_bytes().repeat(COUNT))?;
    Ok(buffer)
}

/// Each rank keeps one buffer that the others drop at once, and later allocations must leave it alone.
fn dropped_at_different_times(context: &Context) -> CaseResult {
    let group = context.group()?;
    let own_step = group.rank() % 3;
    let mut kept = Vec::new();
    for step in 0..4 {
        let mut buffer = alloc_filled(&group, step as f32)?;
        group.all_reduce(&mut buffer, ReduceOp::Sum)?;
        if step == own_step {
            kept.push(buffer);
        }
    }
    check_buffer("a buffer that was kept", &kept[0], &vec![(own_step * group.size()) as f32; COUNT])
}

fn outlives_its_group(context: &Context) -> CaseResult {
    let first_group = context.fresh_group()?;
    let mut buffer = alloc_filled(&first_group, 2.0)?;
    first_group.destroy()?;
    let group = context.group()?;
    group.all_reduce(&mut buffer, ReduceOp::Sum)?;
    check_buffer("a buffer of a destroyed group", &buffer, &vec![2.0 * group.size() as f32; COUNT])
}

/// The result must be right, unless the group reports a mismatch because the backend cannot see one.
fn on_one_rank_only(context: &Context) -> CaseResult {
    let group = context.fresh_group()?;
    // The others keep theirs until the end, since a backend may use it before the mismatch is found.
    let mut registered = alloc_filled(&group, 1.0)?;
    let mut ordinary = context.upload(&vec![1.0_f32; COUNT])?;
    let buffer = if group.rank() == 0 { &mut registered } else { &mut ordinary };
    group.barrier()?;
    context.store_barrier()?;
    match group.all_reduce(buffer, ReduceOp::Sum).and_then(|()| group.destroy()) {
        Ok(()) => check_buffer("a mix of buffers", buffer, &vec![group.size() as f32; COUNT]),
        Err(error) => {
            let is_allowed =
                error.kind() == ErrorKind::Mismatch && !group.backend_info().compares_calls;
            ensure!(is_allowed, "a mix of registered and ordinary buffers gave {error:?}");
            Ok(())
        }
    }
}
