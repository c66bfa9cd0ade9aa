//! Cases for groups that are derived from another: `split`, `subgroup` and `shrink`.

use rankwise::{DType, ProcessGroup};

use super::case::Case;
use super::checks::{check_buffer, run_and_check};
use crate::context::Context;
use crate::failure::{CaseResult, Failure, ensure};
use crate::workload::{Form, Operation, Workload};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("split/tied_keys", 1, tied_keys),
        Case::new("split/reversed_keys", 2, reversed_keys),
        Case::new("split/no_color", 1, no_color),
        Case::new("split/nested", 2, nested),
        Case::new("subgroup/members_only", 2, members_only),
        Case::new("shrink/after_a_departure", 2, |context| shrink(context, false)),
        Case::new("shrink/after_an_abort", 2, |context| shrink(context, true)),
    ]
}

/// Checks that `child` has `members` in this order, and returns it. An all-gather shows that the
/// backend's communicator agrees with what the group reports.
fn check_members(
    context: &Context,
    child: Option<ProcessGroup>,
    members: &[usize],
) -> CaseResult<ProcessGroup> {
    let Some(child) = child else {
        return Err(Failure::Assertion("a member got no group".into()));
    };
    context.track(child.clone());
    ensure!(child.members() == members, "the members are {:?}, not {members:?}", child.members());
    let mut seen = context.upload(&vec![u64::MAX; members.len()])?;
    child.all_gather(&context.upload(&[context.info.rank as u64])?, &mut seen)?;
    let members: Vec<_> = members.iter().map(|&member| member as u64).collect();
    check_buffer("the members that a gather reaches", &seen, &members)?;
    check_all_reduce(&child)?;
    Ok(child)
}

fn check_all_reduce(group: &ProcessGroup) -> CaseResult {
    run_and_check(group, Workload::new(Operation::AllReduce, Form::InPlace, DType::I32, 100))
}

/// Ranks with equal keys keep the order that they have in the parent.
fn tied_keys(context: &Context) -> CaseResult {
    let group = context.group()?;
    let parity = group.rank() % 2;
    let color = if parity == 0 { 0 } else { usize::MAX };
    let members: Vec<_> = (parity..group.size()).step_by(2).collect();
    check_members(context, group.split(Some(color), 7)?, &members)?;
    check_all_reduce(&group)
}

fn reversed_keys(context: &Context) -> CaseResult {
    let group = context.group()?;
    let members: Vec<_> = (0..group.size()).rev().collect();
    check_members(context, group.split(Some(3), group.size() - group.rank())?, &members)?;
    Ok(())
}

fn no_color(context: &Context) -> CaseResult {
    let group = context.group()?;
    let child = group.split((group.rank() > 0).then_some(1), 0)?;
    if group.rank() == 0 {
        ensure!(child.is_none(), "a rank with no colour got a group");
    } else {
        check_members(context, child, &(1..group.size()).collect::<Vec<_>>())?;
    }
    ensure!(group.split(None, 0)?.is_none(), "a split with no colours made a group");
    check_all_reduce(&group)
}

/// A group must stay usable after the group that it was split from is destroyed.
fn nested(context: &Context) -> CaseResult {
    let group = context.group()?;
    let reversed: Vec<_> = (0..group.size()).rev().collect();
    let child =
        check_members(context, group.split(Some(0), group.size() - group.rank())?, &reversed)?;
    let half = child.rank() / 2;
    let members = reversed.chunks(2).nth(half).unwrap_or_default();
    let grandchild = check_members(context, child.split(Some(half), 0)?, members)?;
    child.destroy()?;
    check_all_reduce(&grandchild)
}

/// Only the members call `subgroup`. They do so twice, since each call must give a new group.
fn members_only(context: &Context) -> CaseResult {
    let group = context.group()?;
    let members = [group.size() - 1, 0];
    if members.contains(&group.rank()) {
        for _ in 0..2 {
            check_members(context, Some(group.subgroup(&members)?), &members)?;
        }
    }
    context.store_barrier()
}

/// Rank 0 leaves, and the others shrink the group. If it leaves without an abort, this exercises the
/// backend's own `shrink`, where there is one.
fn shrink(context: &Context, by_abort: bool) -> CaseResult {
    let group = context.fresh_group()?;
    check_all_reduce(&group)?;
    context.store_barrier()?;
    if group.rank() == 0 {
        if by_abort {
            group.abort("on purpose");
        }
        let destroyed = group.destroy();
        ensure!(destroyed.is_err() == by_abort, "the destroy gave {destroyed:?}");
    } else {
        if by_abort {
            let barrier = group.barrier();
            ensure!(barrier.is_err(), "a barrier succeeded without rank 0");
        }
        check_members(context, Some(group.shrink()?), &(1..group.size()).collect::<Vec<_>>())?;
    }
    context.store_barrier()
}
