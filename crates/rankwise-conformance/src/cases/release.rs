//! Cases in which `abort` alone, or the deadline alone, must release a stuck call.
//!
//! Rank 0 makes a call that no other rank matches. The other ranks' aborts are withheld meanwhile, since
//! one of those could release the call too, as by closing a socket.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise::{AnyBackend, DeviceBuffer, ProcessGroup, RecvFrom, ReduceOp, Result, SendTo};

use super::case::Case;
use super::lifecycle::{join_stuck_call, wait_until_stuck};
use crate::context::Context;
use crate::failure::{CaseResult, ensure};
use crate::timeouts::{DUMP_POLL_INTERVAL, RELEASE_TIMEOUT, STUCK_CALL_TIMEOUT};
use crate::withholding::{Withheld, Withholding};

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let tests: [(&str, Test); 2] = [("abort", abort_alone), ("deadline", deadline_alone)];
    for (prefix, test) in tests {
        for (name, call) in [("collective", Call::Collective), ("transfer", Call::Transfer)] {
            let name = format!("{prefix}/alone_in_a_{name}");
            cases.push(Case::new(name, 2, move |context| run(context, call, test)));
        }
    }
    cases
}

/// Rank 0's part in a case.
type Test = fn(&Setup, &mut Buffers) -> CaseResult;

struct Setup {
    group: ProcessGroup,
    backend: Withholding,
    call: Call,
    release_timeout: Duration,
}

struct Buffers {
    input: DeviceBuffer,
    output: DeviceBuffer,
}

#[derive(Clone, Copy)]
enum Call {
    Collective,
    Transfer,
}

impl Call {
    /// Makes the call, and returns only once the stream has drained, also after an error.
    fn make(self, group: &ProcessGroup, buffers: &mut Buffers) -> Result<()> {
        let Buffers { input, output } = buffers;
        let launched = match (self, group.rank()) {
            (Self::Collective, _) => group.all_reduce_into(&*input, &mut *output, ReduceOp::Sum),
            (Self::Transfer, rank @ (0 | 1)) => {
                group.batch((SendTo(&*input, 1 - rank), RecvFrom(&mut *output, 1 - rank)))
            }
            (Self::Transfer, _) => Ok(()),
        };
        if group.device().is_host() {
            // The call's own result counts here. `synchronize` would fail even if that had succeeded.
            return launched;
        }
        let result = launched.and_then(|()| group.synchronize());
        output.to_vec::<f32>()?;
        result
    }
}

fn run(context: &Context, call: Call, test: Test) -> CaseResult {
    let backend = Withholding::new(context.info.backend.clone());
    let store = Arc::clone(&context.info.store);
    let group = context.fresh_group_on(AnyBackend::new(backend.clone()), store)?;
    let values = [1.0_f32; 1000];
    let mut buffers = Buffers { input: context.upload(&values)?, output: context.upload(&values)? };
    // A library may connect at a first call, and the `abort/stuck_*` cases are the ones that test that.
    call.make(&group, &mut buffers)?;
    let is_idle = group.rank() != 0;
    let _withholding = is_idle.then(|| backend.withhold(Withheld::Abort));
    context.store_barrier()?;
    if !is_idle {
        // The case should fail with its own reason before the runner reports a hang.
        let release_timeout = RELEASE_TIMEOUT.min(context.timeout / 2);
        let setup = Setup { group: group.clone(), backend: backend.clone(), call, release_timeout };
        test(&setup, &mut buffers)?;
    }
    context.store_barrier()?;
    group.abort("on purpose");
    Ok(())
}

fn abort_alone(setup: &Setup, buffers: &mut Buffers) -> CaseResult {
    let Setup { group, backend, call, release_timeout } = setup;
    let calls_before = group.dump().operations.len();
    let result = std::thread::scope(|scope| {
        let _withholding = backend.withhold(Withheld::Deadline);
        let stuck = scope.spawn(|| call.make(group, buffers));
        wait_until_stuck(group, calls_before, &stuck)?;
        group.abort("on purpose");
        ensure!(
            becomes_true(*release_timeout, || stuck.is_finished()),
            "a call was still stuck {release_timeout:?} after `abort`, which must release it without \
             help from the deadline or from other ranks"
        );
        join_stuck_call(stuck)
    })?;
    ensure!(result.is_err(), "a call that no other rank matched succeeded after `abort`");
    Ok(())
}

/// On a device a launch only queues its work, and nothing but `abort` can drain the stream. So there
/// this demands only that `launch` returns, and that the timeout then ends the call.
fn deadline_alone(setup: &Setup, buffers: &mut Buffers) -> CaseResult {
    let Setup { group, backend, call, release_timeout } = setup;
    let group = group.with_timeout(STUCK_CALL_TIMEOUT);
    let result = std::thread::scope(|scope| {
        let withholding = backend.withhold(Withheld::Abort);
        let stuck = scope.spawn(|| call.make(&group, buffers));
        let has_left_backend =
            || stuck.is_finished() || (backend.has_pending_abort() && !backend.is_launching());
        ensure!(
            becomes_true(*release_timeout, has_left_backend),
            "a call with a timeout of {STUCK_CALL_TIMEOUT:?} was still stuck after \
             {release_timeout:?}; `launch` must call `deadline.check()` while it waits, and not rely \
             on `abort`"
        );
        drop(withholding);
        join_stuck_call(stuck)
    })?;
    ensure!(result.is_err(), "a call that no other rank matched succeeded at its deadline");
    Ok(())
}

fn becomes_true(timeout: Duration, condition: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() >= timeout {
            return false;
        }
        std::thread::sleep(DUMP_POLL_INTERVAL);
    }
    true
}
