//! Cases that run every operation in every form, type, reduction, size and root.

use rankwise::{BackendInfo, DType, DeviceBuffer, ReduceOp, Work};

use super::case::Case;
use super::checks::{check_buffer, check_trial, run_and_check};
use crate::context::Context;
use crate::failure::{CaseResult, ensure};
use crate::timeouts::LATE_RANK_DELAY;
use crate::workload::{Form, Operation, Workload};

/// Backends switch algorithms by size. This is above the last threshold that any is likely to have.
const LARGE_BYTES: usize = 9 << 20;

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &operation in Operation::ALL.iter().filter(|&&operation| operation != Operation::Barrier) {
        let mut add = |aspect, min_ranks, run: fn(&Context, Operation) -> CaseResult| {
            let name = format!("{}/{aspect}", operation.name());
            cases.push(Case::new(name, min_ranks, move |context| run(context, operation)));
        };
        add("types", 1, types);
        add("sizes", 1, sizes);
        add("started", 1, started);
        if operation.divides() {
            add("uneven", 1, uneven);
        }
        if operation.has_root() {
            add("roots", 2, roots);
        }
    }
    cases.push(Case::new("barrier/waits", 1, barrier_waits));
    cases.push(Case::new("order/started_then_borrowed", 1, started_then_borrowed));
    cases
}

fn types(context: &Context, operation: Operation) -> CaseResult {
    let group = context.group()?;
    let reductions = if operation.reduces() { ReduceOp::ALL } else { &[ReduceOp::Sum] };
    for &dtype in DType::ALL {
        for &reduction in reductions.iter().filter(|reduction| reduction.supports(dtype)) {
            for &form in operation.forms() {
                run_and_check(
                    &group,
                    Workload { reduction, ..context.workload(operation, form, dtype, 333) },
                )?;
            }
        }
    }
    Ok(())
}

fn sizes(context: &Context, operation: Operation) -> CaseResult {
    let group = context.group()?;
    let parts = if operation.divides() { group.size() } else { 1 };
    // The count has 3 added, so that it is unlikely to be a whole number of chunks.
    let large = LARGE_BYTES / 4 / parts + 3;
    let floats = [0, 1, 2, 13, 1024, 4099, 70_001, large].map(|count| (DType::F32, count));
    let bytes = [1, 48, 49, 65_537].map(|count| (DType::U8, count));
    for (dtype, count) in floats.into_iter().chain(bytes) {
        for &form in operation.forms().iter().filter(|&&form| form != Form::Uneven) {
            run_and_check(&group, context.workload(operation, form, dtype, count))?;
        }
    }
    Ok(())
}

fn uneven(context: &Context, operation: Operation) -> CaseResult {
    let group = context.group()?;
    for (seed, count) in [0, 1, 1, 1, 9, 9, 5000, 5000, 150_000].into_iter().enumerate() {
        let workload = context.workload(operation, Form::Uneven, DType::I32, count);
        run_and_check(&group, Workload { seed, root: seed % group.size(), ..workload })?;
    }
    Ok(())
}

fn roots(context: &Context, operation: Operation) -> CaseResult {
    let group = context.group()?;
    for root in 0..group.size() {
        for &form in operation.forms() {
            for count in [5, 40_003] {
                run_and_check(
                    &group,
                    Workload { root, ..context.workload(operation, form, DType::I64, count) },
                )?;
            }
        }
    }
    Ok(())
}

/// Runs the operation through `start`, which is `async_op=True`, and then waits for it.
fn started(context: &Context, operation: Operation) -> CaseResult {
    let group = context.group()?;
    for &form in operation.forms() {
        let root = group.size() - 1;
        let reduction = ReduceOp::Max;
        let workload =
            Workload { root, reduction, ..context.workload(operation, form, DType::F64, 20_011) };
        let workload = or_sum_of_floats(workload, group.backend_info());
        let trial = workload.prepare(&group)?.start_and_wait(&group)?;
        check_trial(&group, workload, &trial)?;
    }
    Ok(())
}

/// `workload`, or the sum of floats in its place if the backend lacks its type or reduction.
fn or_sum_of_floats(workload: Workload, backend: &BackendInfo) -> Workload {
    if !workload.is_refused_by(backend) {
        return workload;
    }
    Workload { dtype: DType::F32, reduction: ReduceOp::Sum, ..workload }
}

/// Each rank in turn enters the barrier late, and sets a key just before. All ranks must see that key
/// after the barrier.
fn barrier_waits(context: &Context) -> CaseResult {
    let group = context.group()?;
    let store = &context.info.store;
    for late in 0..group.size().min(8) {
        let key = format!("{}/note {late}", context.name);
        if group.rank() == late {
            std::thread::sleep(LATE_RANK_DELAY);
            store.set(&key, b"1")?;
        }
        if late % 2 == 0 {
            group.barrier()?;
        } else {
            group.start().barrier()?.wait()?;
        }
        ensure!(store.get(&key)?.is_some(), "a barrier ended before rank {late} had begun it");
    }
    Ok(())
}

/// Each rank makes a different mix of blocking and started calls. They can only match up if the group
/// launches both kinds in the order in which they were issued.
fn started_then_borrowed(context: &Context) -> CaseResult {
    enum Issued {
        Blocking(DeviceBuffer),
        Started(Work<DeviceBuffer>),
    }

    let group = context.group()?;
    let mut calls = Vec::new();
    for step in 0..12 {
        let mut buffer = context.upload(&vec![step as u32 + 1; 1000 + step])?;
        if (step + group.rank()) % 3 == 0 {
            group.all_reduce(&mut buffer, ReduceOp::Sum)?;
            calls.push(Issued::Blocking(buffer));
        } else {
            calls.push(Issued::Started(group.start().all_reduce(buffer, ReduceOp::Sum)?));
        }
    }
    for (step, call) in calls.into_iter().enumerate().rev() {
        let buffer = match call {
            Issued::Blocking(buffer) => buffer,
            Issued::Started(work) => work.stream_wait(group.device())?,
        };
        let sum = ((step + 1) * group.size()) as u32;
        check_buffer(&format!("operation {step}"), &buffer, &vec![sum; 1000 + step])?;
    }
    Ok(group.synchronize()?)
}
