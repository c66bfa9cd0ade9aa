//! Cases with many collectives in one launch.

use rankwise::{DType, ProcessGroup, ReduceOp, Result};

use super::case::Case;
use super::checks::check_trial;
use crate::context::Context;
use crate::failure::CaseResult;
use crate::workload::{Form, Operation, Trial, Workload};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("coalesce/every_collective", 1, |context| borrowed(context, every_collective)),
        Case::new("coalesce/every_reduction", 1, |context| borrowed(context, every_reduction)),
        Case::new("coalesce/many_tensors", 1, |context| borrowed(context, many_tensors)),
        Case::new("coalesce/no_calls", 1, |context| borrowed(context, |_| Vec::new())),
        Case::new("coalesce/started", 1, started),
    ]
}

/// Every form, at sizes that a backend is likely to pack together and at one that it is not.
fn every_collective(context: &Context) -> Vec<Workload> {
    let mut workloads = Vec::new();
    for (dtype, count) in [(DType::F32, 5), (DType::U8, 0), (DType::F32, 70_001), (DType::U8, 333)]
    {
        for &operation in Operation::ALL.iter().filter(|operation| operation.can_coalesce()) {
            for &form in operation.forms() {
                let root = workloads.len() % context.info.size;
                workloads
                    .push(Workload { root, ..context.workload(operation, form, dtype, count) });
            }
        }
    }
    workloads
}

/// Neighbours differ in only their type or their reduction, so that a backend cannot treat them as one.
fn every_reduction(context: &Context) -> Vec<Workload> {
    let mut workloads = Vec::new();
    for &dtype in DType::ALL {
        for &reduction in ReduceOp::ALL.iter().filter(|reduction| reduction.supports(dtype)) {
            let workload = context.workload(Operation::AllReduce, Form::InPlace, dtype, 16);
            workloads.push(Workload { reduction, ..workload });
        }
    }
    workloads
}

fn many_tensors(context: &Context) -> Vec<Workload> {
    let tensor = |count| context.workload(Operation::AllReduce, Form::InPlace, DType::F32, count);
    (900..1200).map(tensor).collect()
}

/// Gives each workload data of its own, and leaves out those that the backend refuses.
fn runnable(group: &ProcessGroup, mut workloads: Vec<Workload>) -> Vec<Workload> {
    workloads.retain(|workload| !workload.is_refused_by(group.backend_info()));
    for (seed, workload) in workloads.iter_mut().enumerate() {
        workload.seed = seed;
    }
    workloads
}

fn prepare_all(group: &ProcessGroup, workloads: &[Workload]) -> Result<Vec<Trial>> {
    workloads.iter().map(|workload| workload.prepare(group)).collect()
}

fn check_all(group: &ProcessGroup, workloads: &[Workload], trials: &[Trial]) -> CaseResult {
    workloads
        .iter()
        .zip(trials)
        .try_for_each(|(&workload, trial)| check_trial(group, workload, trial))
}

fn borrowed(context: &Context, workloads: fn(&Context) -> Vec<Workload>) -> CaseResult {
    let group = context.group()?;
    let workloads = runnable(&group, workloads(context));
    let mut trials = prepare_all(&group, &workloads)?;
    Trial::call_coalesced(&mut trials, &group)?;
    check_all(&group, &workloads, &trials)
}

fn started(context: &Context) -> CaseResult {
    let group = context.group()?;
    let workloads = runnable(&group, every_collective(context));
    let trials = Trial::start_coalesced_and_wait(prepare_all(&group, &workloads)?, &group)?;
    check_all(&group, &workloads, &trials)
}
