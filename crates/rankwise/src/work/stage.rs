//! How far the host has got with a piece of work, and the steps that it has yet to take.

use std::collections::VecDeque;
use std::sync::Arc;

use rankwise_backend::{DeviceId, Result};

use super::continuation::{self, Continued, EarlierWork};
use super::launched::Launched;
use super::output::{AnyValue, Conversion, Output};
use super::slot::{Outcome, Slot, Wait};
use crate::engine::Ticket;
use crate::memory::Device;
use crate::state::{CallError, CallResult};
use crate::util::error::invalid_argument;

/// The closure of a `then` or an `and_then`.
pub(super) type Continuation = Box<dyn FnOnce(AnyValue, &Device) -> Result<Stage> + Send>;

/// A stage is *pending* while a worker thread has yet to launch it, or it has steps left.
pub(super) struct Stage {
    progress: Progress,
    /// What to do once it is launched, first to last.
    steps: VecDeque<Step>,
}

enum Progress {
    /// The operation is in its group's host queue.
    Queued {
        slot: Arc<Slot>,
        ticket: Ticket,
    },
    /// Some parts of a `Work::all` are pending. `launched` has those before the first of them.
    Joining {
        launched: Vec<Launched>,
        rest: VecDeque<Stage>,
    },
    Launched(Launched),
    Failed(CallError),
    /// The output has been handed over.
    Taken,
}

pub(super) enum Step {
    Convert(Conversion),
    Continue(Continuation),
    /// Makes the work that a continuation returned wait for what came before it.
    Attach(EarlierWork),
}

impl Stage {
    fn new(progress: Progress) -> Self {
        Self { progress, steps: VecDeque::new() }
    }

    pub fn ready(value: AnyValue) -> Self {
        Self::new(Progress::Launched(Launched::new(Output::value(value))))
    }

    pub fn queued(slot: Arc<Slot>, ticket: Ticket) -> Self {
        Self::new(Progress::Queued { slot, ticket })
    }

    pub fn after_launch(outcome: Outcome) -> Self {
        Self::new(Progress::after_launch(outcome))
    }

    /// Joins `stages` without advancing any, so no continuation runs here.
    pub fn all(stages: Vec<Self>) -> Self {
        Self::new(Progress::join(Vec::new(), stages.into(), None))
    }

    pub fn is_pending(&self) -> bool {
        !self.steps.is_empty() || self.progress.awaits_launch()
    }

    /// Takes `step` now, unless the stage is pending.
    pub fn add_step(&mut self, step: Step) {
        if self.is_pending() { self.defer_step(step) } else { self.take_step(step) }
    }

    /// Leaves `step` to the next [`advance`](Self::advance), however far the work has got.
    pub fn defer_step(&mut self, step: Step) {
        self.steps.push_back(step);
    }

    /// Takes all steps. The stage is still pending afterwards only if `wait` gave up.
    pub fn advance(&mut self, wait: Wait<'_>) {
        loop {
            self.progress = self.take_progress().wait_for_launch(wait);
            if self.progress.awaits_launch() {
                return;
            }
            let Some(step) = self.steps.pop_front() else { return };
            self.take_step(step);
        }
    }

    /// Returns `None` while the stage is pending.
    pub fn launched(&self) -> CallResult<Option<&Launched>> {
        match &self.progress {
            Progress::Launched(launched) if self.steps.is_empty() => Ok(Some(launched)),
            Progress::Failed(error) => Err(error.clone()),
            Progress::Taken => Err(already_taken()),
            _ => Ok(None),
        }
    }

    /// Blocks until all of the work is launched, and takes it out of the stage.
    pub fn take_launched(&mut self) -> CallResult<Launched> {
        self.advance(Wait::Until(None));
        match self.take_progress() {
            Progress::Launched(launched) => Ok(launched),
            Progress::Failed(error) => Err(error),
            _ => Err(already_taken()),
        }
    }

    fn take_progress(&mut self) -> Progress {
        std::mem::replace(&mut self.progress, Progress::Taken)
    }

    fn take_step(&mut self, step: Step) {
        let mut launched = match self.take_progress() {
            Progress::Launched(launched) => launched,
            // A failure passes through every step.
            other => return self.progress = other,
        };
        match step {
            Step::Convert(conversion) => launched.add_conversion(conversion),
            Step::Attach(earlier) => earlier.attach_to(&mut launched),
            Step::Continue(next) => return self.run_continuation(launched, next),
        }
        self.progress = Progress::Launched(launched);
    }

    fn run_continuation(&mut self, launched: Launched, next: Continuation) {
        match continuation::run(launched, next) {
            Ok(Continued { result: mut inner, earlier }) => {
                // The work that the continuation returned takes this one's place, with its steps first.
                inner.add_step(Step::Attach(earlier));
                while let Some(step) = inner.steps.pop_back() {
                    self.steps.push_front(step);
                }
                self.progress = inner.progress;
            }
            Err(error) => self.progress = Progress::Failed(error),
        }
    }
}

impl Progress {
    fn after_launch(outcome: Outcome) -> Self {
        match outcome.result {
            Ok(()) => Self::Launched(outcome.launched),
            Err(error) => Self::Failed(error),
        }
    }

    fn awaits_launch(&self) -> bool {
        matches!(self, Self::Queued { .. } | Self::Joining { .. })
    }

    fn wait_for_launch(self, wait: Wait<'_>) -> Self {
        match self {
            Self::Queued { slot, ticket } => {
                if let Err(error) = slot.group.check_not_inherited() {
                    return Self::Failed(error.into());
                }
                match wait {
                    Wait::Until(None) if slot.group.info.device == DeviceId::HOST => {
                        ticket.run_if_next()
                    }
                    _ => ticket.leave_to_worker(),
                }
                match slot.take(wait) {
                    Some(outcome) => Self::after_launch(outcome),
                    None => Self::Queued { slot, ticket },
                }
            }
            Self::Joining { launched, rest } => Self::join(launched, rest, Some(wait)),
            other => other,
        }
    }

    /// Moves stages from `rest` to `launched`, up to the first that is pending or has failed.
    fn join(
        mut launched: Vec<Launched>,
        mut rest: VecDeque<Stage>,
        wait: Option<Wait<'_>>,
    ) -> Self {
        while let Some(mut stage) = rest.pop_front() {
            if let Some(wait) = wait {
                stage.advance(wait);
            }
            if stage.is_pending() {
                rest.push_front(stage);
                return Self::Joining { launched, rest };
            }
            match stage.take_launched() {
                Ok(part) => launched.push(part),
                Err(error) => return Self::Failed(error),
            }
        }
        Self::Launched(Launched::all(launched))
    }
}

fn already_taken() -> CallError {
    invalid_argument("the work has already given its result").into()
}
