//! One rank's part in a case where the last rank fails amid traffic.
//!
//! 1. All ranks make and check a few calls.
//! 2. They pass a barrier, and go on making calls. Halfway through its first, the last rank fails.
//! 3. Every call that succeeds must have the right result, and each rank must get an error in the end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise::{DType, ProcessGroup};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::failure::{CaseResult, Failure};
use crate::pausable_store::PausableStore;
use crate::timeouts::{
    FAULT_NEWS_DELAY, FROZEN_PEER_TIMEOUT, LOST_PEER_TIMEOUT, RESULT_CHECK_TIMEOUT,
};
use crate::workload::{Form, Operation, Trial, Workload};

/// Each call moves about 4 MiB, so that a backend is likely to be between two chunks at the fault.
const COUNT: usize = (1 << 20) + 3;

/// What happens to the last rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// It aborts the group.
    Abort,
    /// Its process gets SIGKILL.
    Kill,
    /// Its process gets SIGSTOP.
    Freeze,
}

impl Fault {
    fn inflict(self, group: &ProcessGroup) {
        let signal = match self {
            Self::Abort => return group.abort("on purpose"),
            Self::Kill => Signal::KILL,
            Self::Freeze => Signal::STOP,
        };
        // A process may always signal itself.
        let _ = kill_process(getpid(), signal);
    }

    fn past_tense(self) -> &'static str {
        match self {
            Self::Abort => "aborted",
            Self::Kill => "was killed",
            Self::Freeze => "froze",
        }
    }
}

/// A call that can be repeated.
struct Call {
    workload: Workload,
    trial: Trial,
}

impl Call {
    /// Makes the call, and returns how long it took.
    fn make(&mut self, group: &ProcessGroup) -> CaseResult<Duration> {
        let start = Instant::now();
        self.trial.call(group)?;
        if !group.device().is_host() {
            // Only this tells an application that the result is valid.
            group.synchronize()?;
        }
        Ok(start.elapsed())
    }

    /// The call has succeeded, so a later failure of the group does not excuse a wrong result.
    fn check_and_reset(&mut self) -> CaseResult {
        let wrong = self.trial.wrong_outputs()?;
        if let Some(&index) = wrong.first() {
            return Err(Failure::Assertion(format!(
                "{}: {} elements are wrong; index {index} holds {}",
                self.workload,
                wrong.len(),
                self.trial.describe_mismatch(index)?
            )));
        }
        Ok(self.trial.reset()?)
    }
}

pub struct Traffic {
    group: ProcessGroup,
    store: Arc<PausableStore>,
    /// The calls take turns, and their data differs. So what one leaves in the backend's own buffers
    /// is wrong for the next.
    calls: Vec<Call>,
    shortest_call_time: Duration,
}

impl Traffic {
    /// Forms a group.
    pub fn connect(context: &Context) -> CaseResult<Self> {
        let store = Arc::new(PausableStore::new(Arc::clone(&context.info.store)));
        let group = context.fresh_group_on(context.info.backend.clone(), store.clone())?;
        // A backend may connect only at its first call.
        group.barrier()?;
        Ok(Self { group, store, calls: Vec::new(), shortest_call_time: Duration::MAX })
    }

    /// Takes step 1.
    pub fn warm_up(
        &mut self,
        context: &Context,
        operation: Operation,
        is_registered: bool,
    ) -> CaseResult {
        let group = &self.group;
        let count = if operation.divides() { COUNT / group.size() } else { COUNT };
        let workload = context.workload(operation, Form::OutOfPlace, DType::F32, count);
        for seed in 0..2 {
            let workload = Workload { seed, is_registered, ..workload };
            self.calls.push(Call { workload, trial: workload.prepare(group)? });
        }
        for call in &mut self.calls {
            self.shortest_call_time = self.shortest_call_time.min(call.make(group)?);
            call.check_and_reset()?;
        }
        Ok(())
    }

    /// Takes steps 2 and 3.
    pub fn run_into(mut self, context: &Context, fault: Fault) -> CaseResult {
        let timeout = if fault == Fault::Freeze { FROZEN_PEER_TIMEOUT } else { LOST_PEER_TIMEOUT };
        // On a slow transport, a call must not time out before the fault.
        let group = self.group.with_timeout(timeout.max(4 * self.shortest_call_time));
        let victim = group.size() - 1;
        let delay = self.shortest_call_time / 2;
        context.store_barrier()?;
        // On one machine the monitor would fail the group so soon that it could hide a wrong result. On
        // several it may take a minute, and the backend has to be right by itself until then.
        self.store.pause(FAULT_NEWS_DELAY);
        // The fault must not come before the slowest rank has paused its store. The wait for that rank
        // uses up some of the pause, so it is renewed.
        context.store_barrier()?;
        self.store.pause(FAULT_NEWS_DELAY);
        let failure = std::thread::scope(|scope| {
            if group.rank() == victim {
                scope.spawn(|| {
                    std::thread::sleep(delay);
                    fault.inflict(&group);
                });
            }
            loop {
                if let Err(failure) = self.make_each_call(&group) {
                    self.store.pause(Duration::ZERO);
                    return failure;
                }
            }
        });
        if !matches!(failure, Failure::Error(_)) {
            return Err(Failure::Assertion(format!(
                "when rank {victim} {}, a call succeeded with a wrong result: {failure}",
                fault.past_tense()
            )));
        }
        for call in &self.calls {
            // This copies the output, and so hangs if the failed operation still blocks the stream.
            call.trial.wrong_outputs()?;
        }
        Ok(())
    }

    fn make_each_call(&mut self, group: &ProcessGroup) -> CaseResult {
        // On the host, the news gets through only to a call that is stuck, however slow the machine is.
        // On a device, aborts wait for all ranks' monitors, so no pause may last longer than another.
        let extend_pause = |duration| {
            if group.device().is_host() {
                self.store.pause(duration);
            }
        };
        for call in &mut self.calls {
            extend_pause(FAULT_NEWS_DELAY);
            call.make(group)?;
            extend_pause(RESULT_CHECK_TIMEOUT);
            call.check_and_reset()?;
        }
        Ok(())
    }
}
