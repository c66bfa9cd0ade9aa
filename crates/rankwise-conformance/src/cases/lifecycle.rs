//! Cases for `destroy`, `abort` and `dump`.

use std::thread::ScopedJoinHandle;
use std::time::Instant;

use rankwise::{DeviceBuffer, ErrorKind, OperationState, ProcessGroup, ReduceOp};

use super::case::Case;
use super::checks::check_buffer;
use crate::context::Context;
use crate::failure::{CaseResult, Failure, ensure};
use crate::timeouts::{DUMP_POLL_INTERVAL, NONBLOCKING_CALL_TIMEOUT, STUCK_CALL_DELAY};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("dump/records", 1, dump_records),
        Case::new("destroy/work_in_flight", 1, work_in_flight),
        Case::new("abort/stuck_collective", 2, |context| {
            abort_while_stuck(context, |group, buffer| group.all_reduce(buffer, ReduceOp::Sum))
        }),
        Case::new("abort/stuck_receive", 2, |context| {
            abort_while_stuck(context, |group, buffer| group.recv(buffer, 1))
        }),
    ]
}

fn dump_records(context: &Context) -> CaseResult {
    let group = context.group()?;
    let mut buffer = context.upload(&[1.0_f32; 3])?;
    let line = line!() + 1;
    group.with_label("probe").all_reduce(&mut buffer, ReduceOp::Min)?;
    group.synchronize()?;
    let dump = group.dump();
    let is_right = dump.operations.last().is_some_and(|last| {
        last.call == "all_reduce(min) f32[3]"
            && last.line == line
            && last.label.as_deref() == Some("probe")
            && last.state == OperationState::Completed
    });
    ensure!(is_right && dump.failure.is_none(), "the dump ends with {:?}", dump.operations.last());
    Ok(())
}

/// `destroy` must let the started operations finish, and must be harmless when it is repeated.
fn work_in_flight(context: &Context) -> CaseResult {
    let group = context.fresh_group()?;
    let mut works = Vec::new();
    for step in 0..4_u32 {
        works.push(group.start().all_reduce(context.upload(&vec![step; 300_000])?, ReduceOp::Sum)?);
    }
    group.destroy()?;
    for (step, work) in works.into_iter().enumerate() {
        check_buffer(
            "work from before the destroy",
            &work.wait()?,
            &vec![(step * group.size()) as u32; 300_000],
        )?;
    }
    group.destroy()?;
    let state = group.dump().operations.last().map(|last| last.state);
    ensure!(state == Some(OperationState::Completed), "the backend's destroy has not returned");
    let later = group.barrier().map_err(|error| error.kind());
    ensure!(later == Err(ErrorKind::Destroyed), "a call after the destroy gave {later:?}");
    ensure!(group.dump().failure.is_none(), "the dump of a destroyed group shows a failure");
    Ok(())
}

/// Rank 0 makes a call that no other rank matches, and dumps and aborts from another thread.
fn abort_while_stuck(
    context: &Context,
    stuck: fn(&ProcessGroup, &mut DeviceBuffer) -> rankwise::Result<()>,
) -> CaseResult {
    let group = context.fresh_group()?;
    group.barrier()?;
    let mut buffer = context.upload(&[1_i32; 1000])?;
    context.store_barrier()?;
    if group.rank() != 0 {
        context.store_barrier()?;
        group.abort("on purpose");
        return Ok(());
    }
    let calls_before = group.dump().operations.len();
    let result = std::thread::scope(|scope| {
        let call = scope.spawn(|| stuck(&group, &mut buffer).and_then(|()| group.synchronize()));
        wait_until_stuck(&group, calls_before, &call)?;
        let start = Instant::now();
        let state = group.dump().operations.last().map(|last| last.state);
        group.abort("on purpose");
        // A second abort must be harmless.
        group.abort("on purpose");
        ensure!(
            start.elapsed() < NONBLOCKING_CALL_TIMEOUT,
            "dump and abort took {:?}",
            start.elapsed()
        );
        let is_pending = matches!(state, Some(OperationState::Running | OperationState::Queued));
        ensure!(is_pending, "the dump shows the stuck call as {state:?}");
        context.store_barrier()?;
        join_stuck_call(call)
    })?;
    for (what, result) in [("the stuck call", result), ("a later call", group.barrier())] {
        let kind = result.map_err(|error| error.kind());
        ensure!(kind == Err(ErrorKind::Aborted), "after the abort, {what} gave {kind:?}");
    }
    ensure!(group.dump().failure.is_some(), "the dump of an aborted group shows no failure");
    // This copy hangs if the aborted operation still blocks the stream.
    buffer.to_vec::<i32>()?;
    Ok(())
}

/// Waits until the thread `call` has had time to block in the backend. `calls_before` is the number of
/// operations that the dump had before that thread began.
pub fn wait_until_stuck<T>(
    group: &ProcessGroup,
    calls_before: usize,
    call: &ScopedJoinHandle<'_, T>,
) -> CaseResult {
    while group.dump().operations.len() == calls_before && !call.is_finished() {
        std::thread::sleep(DUMP_POLL_INTERVAL);
    }
    std::thread::sleep(STUCK_CALL_DELAY);
    ensure!(!call.is_finished(), "a call that no other rank matched came to an end");
    Ok(())
}

pub fn join_stuck_call<T>(call: ScopedJoinHandle<'_, T>) -> CaseResult<T> {
    call.join().map_err(|_| Failure::Assertion("the stuck call panicked".into()))
}
