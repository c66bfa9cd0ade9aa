//! Cases in which a rank aborts, is killed or freezes amid [traffic](super::traffic).
//!
//! A launcher would end the job if one of its ranks died. So for a kill or a freeze each rank starts a
//! child process, and the children form the group:
//!
//! 1. Each child connects, and sets its *connected* key. If one cannot, the case is skipped, since a
//!    backend may work only in a launcher's own processes, or only in one process for each device.
//! 2. Each checks a few calls, and sets its *ready* key.
//! 3. The children run into the fault. Each survivor sets its *result* key, and exits.
//! 4. The ranks wait for those keys, pass a barrier, and kill any child that is left.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise::{AnyBackend, Device, Error, ErrorKind, Result, Store};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::case::Case;
use super::traffic::{Fault, Traffic};
use crate::child::{ChildCommand, ChildProcess, ParentStore};
use crate::context::{Context, RankInfo};
use crate::failure::{CaseResult, Failure};
use crate::timeouts::{CASE_POLL_INTERVAL, CHILD_EXIT_TIMEOUT};
use crate::workload::Operation::{self, AllGather, AllReduce, SendRecv};

pub fn cases(child_command: Option<&ChildCommand>) -> Vec<Case> {
    let mut cases = vec![Case::new("abort/amid_traffic", 2, |context| {
        let mut traffic = Traffic::connect(context)?;
        traffic.warm_up(context, AllReduce, false)?;
        traffic.run_into(context, Fault::Abort)?;
        context.store_barrier()
    })];
    for (name, fault, operation) in [
        ("kill/all_reduce", Fault::Kill, AllReduce),
        ("kill/all_gather", Fault::Kill, AllGather),
        ("kill/sendrecv", Fault::Kill, SendRecv),
        ("kill/registered", Fault::Kill, AllReduce),
        ("freeze/all_reduce", Fault::Freeze, AllReduce),
        ("freeze/sendrecv", Fault::Freeze, SendRecv),
    ] {
        let is_registered = name.ends_with("/registered");
        cases.push(match child_command.cloned() {
            Some(command) => Case::new(name, 2, move |context| {
                supervise(context, &command, fault, operation, is_registered)
            }),
            None => Case::skipped(name, "it needs processes to signal; run `rankwise check`"),
        });
    }
    cases
}

/// What a rank tells its child.
#[derive(Serialize, Deserialize)]
struct Plan {
    /// It prefixes the children's keys and groups.
    name: String,
    rank: usize,
    size: usize,
    device_ordinal: usize,
    timeout: Duration,
    tolerance: f64,
    hints: Vec<(String, String)>,
    fault: Fault,
    operation: String,
    is_registered: bool,
}

impl Plan {
    fn connected_key(&self) -> String {
        format!("{}/connected/{}", self.name, self.rank)
    }

    fn ready_key(&self) -> String {
        format!("{}/ready/{}", self.name, self.rank)
    }

    fn result_key(&self) -> String {
        format!("{}/result/{}", self.name, self.rank)
    }
}

/// Whether a child's step has succeeded, or else why not.
type Outcome = Result<(), String>;

/// A rank's part in a kill or a freeze.
fn supervise(
    context: &Context,
    command: &ChildCommand,
    fault: Fault,
    operation: Operation,
    is_registered: bool,
) -> CaseResult {
    let info = &context.info;
    let plan = Plan {
        name: format!("{}/children", context.name),
        rank: info.rank,
        size: info.size,
        device_ordinal: info.device.id().ordinal(),
        timeout: context.timeout,
        tolerance: info.tolerance,
        hints: info.hints.clone(),
        fault,
        operation: operation.name().into(),
        is_registered,
    };
    let mut child = ChildProcess::start(command, &plan, Arc::clone(&info.store))?;
    if let Err(reason) =
        wait_for_step(context, &mut child, &plan.connected_key(), context.timeout / 2)?
    {
        let reason = format!("it needs child processes, which could not connect: {reason}");
        return Err(Failure::Skip(reason));
    }
    wait_for_step(context, &mut child, &plan.ready_key(), Duration::MAX)?
        .map_err(Failure::Assertion)?;
    let is_victim = info.rank == info.size - 1;
    if !is_victim {
        wait_for_step(context, &mut child, &plan.result_key(), Duration::MAX)?
            .map_err(Failure::Assertion)?;
    }
    context.store_barrier()?;
    if !is_victim {
        // A library that is killed may leave files behind, so a survivor gets time to end by itself.
        child.wait_for_exit(CHILD_EXIT_TIMEOUT);
    }
    Ok(())
}

/// Waits until the child sets `key`, or will not do so any more.
fn wait_for_step(
    context: &Context,
    child: &mut ChildProcess,
    key: &str,
    timeout: Duration,
) -> CaseResult<Outcome> {
    let start = Instant::now();
    loop {
        // The status is read first, because a child sets its key before it exits.
        let status = child.exit_status();
        if let Some(json) = context.info.store.wait(key, CASE_POLL_INTERVAL)? {
            let outcome = serde_json::from_slice(&json);
            return Ok(outcome.map_err(|cause| Error::system("read a child's result", cause))?);
        }
        if let Some(status) = status {
            let reason = format!("the process ended ({status}) without an error from its call");
            return Ok(Err(reason));
        }
        if start.elapsed() >= timeout {
            return Ok(Err(format!("it took more than {timeout:?}")));
        }
        context.check_not_cancelled()?;
    }
}

/// The `main` of a process that [`Suite::child_command`](crate::Suite::child_command) has started.
/// `open_backend` opens the suite's backend.
pub fn run_child(open_backend: impl FnOnce() -> Result<AnyBackend>) -> Result<()> {
    let store = Arc::new(ParentStore::connect()?);
    let plan: Plan = store.plan()?;
    let report = |key: String, result: CaseResult| {
        let outcome: Outcome = result.map_err(|failure| failure.to_string());
        store.set(&key, json!(outcome).to_string().as_bytes())
    };
    // The context keeps the group open until the report is made. Otherwise the peers' errors at its
    // end could be reported first.
    let context = match child_context(&plan, store.clone(), open_backend) {
        Ok(context) => context,
        Err(failure) => return report(plan.connected_key(), Err(failure)),
    };
    let mut traffic = match Traffic::connect(&context) {
        Ok(traffic) => traffic,
        Err(failure) => return report(plan.connected_key(), Err(failure)),
    };
    report(plan.connected_key(), Ok(()))?;
    if let Err(failure) =
        traffic.warm_up(&context, operation_named(&plan.operation)?, plan.is_registered)
    {
        return report(plan.ready_key(), Err(failure));
    }
    report(plan.ready_key(), Ok(()))?;
    report(plan.result_key(), traffic.run_into(&context, plan.fault))
}

fn child_context(
    plan: &Plan,
    store: Arc<dyn Store>,
    open_backend: impl FnOnce() -> Result<AnyBackend>,
) -> CaseResult<Context> {
    let backend = open_backend()?;
    let info = RankInfo {
        device: Device::for_backend(&backend, plan.device_ordinal)?,
        backend,
        store,
        rank: plan.rank,
        size: plan.size,
        tolerance: plan.tolerance,
        hints: plan.hints.clone(),
    };
    Ok(Context::new(Arc::new(info), plan.name.clone(), plan.timeout, None))
}

fn operation_named(name: &str) -> Result<Operation> {
    let operation = Operation::ALL.iter().copied().find(|operation| operation.name() == name);
    operation.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, format!("no operation {name}")))
}
