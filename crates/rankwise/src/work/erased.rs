//! The methods of [`Work`](super::Work), without its types.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rankwise_backend::Result;

use super::completion::Completion;
use super::output::{AnyValue, Conversion};
use super::slot::Wait;
use super::stage::{Continuation, Stage, Step};
use super::waker::{Condition, Registration};
use crate::memory::Device;
use crate::state::{CallError, CallResult};

pub(crate) struct ErasedWork {
    /// It is boxed so that an application's code only moves a pointer, and calls our drop.
    inner: Box<Inner>,
}

struct Inner {
    stage: Stage,
    /// Whether no part of the work runs on the host.
    is_on_device: bool,
    /// Present while the work is awaited, and the waker thread has to wake it.
    registration: Option<Arc<Registration>>,
}

impl ErasedWork {
    pub(super) fn new(stage: Stage, is_on_device: bool) -> Self {
        Self { inner: Box::new(Inner { stage, is_on_device, registration: None }) }
    }

    pub(super) fn ready(value: AnyValue) -> Self {
        Self::new(Stage::ready(value), true)
    }

    /// The output is a `Vec<AnyValue>`.
    pub(super) fn all(works: Vec<Self>) -> Self {
        let is_on_device = works.iter().all(|work| work.inner.is_on_device);
        Self::new(Stage::all(works.into_iter().map(Self::into_stage).collect()), is_on_device)
    }

    pub(super) fn into_stage(self) -> Stage {
        self.inner.stage
    }

    pub(super) fn map(mut self, conversion: Conversion) -> Self {
        self.inner.stage.add_step(Step::Convert(conversion));
        self
    }

    pub(super) fn then(mut self, next: Continuation) -> Self {
        self.inner.stage.add_step(Step::Continue(next));
        self
    }

    /// `next` starts a collective, so it must run at the same point of the program on every rank. How
    /// far the work has got differs between ranks, and therefore must not decide when it runs.
    pub(super) fn and_then(mut self, next: Continuation) -> Self {
        let Inner { stage, is_on_device, .. } = &mut *self.inner;
        if *is_on_device {
            stage.advance(Wait::Until(None));
            stage.add_step(Step::Continue(next));
            *is_on_device = !stage.is_pending();
        } else {
            stage.defer_step(Step::Continue(next));
        }
        self
    }

    pub(super) fn wait(mut self) -> Result<AnyValue> {
        self.inner.wait().map_err(CallError::explain)
    }

    pub(super) fn stream_wait(mut self, device: &Device) -> Result<AnyValue> {
        let launched = self.inner.stage.take_launched().map_err(CallError::explain)?;
        launched.into_value_on(device).map_err(CallError::explain)
    }

    pub(super) fn into_completion(mut self, device: &Device) -> Result<Completion> {
        let launched = self.inner.stage.take_launched().map_err(CallError::explain)?;
        let completion = Completion(launched.without_output());
        launched.into_value_on(device).map_err(CallError::explain)?;
        Ok(completion)
    }

    pub(super) fn wait_for(&mut self, timeout: Duration) -> Result<bool> {
        let deadline = Instant::now().checked_add(timeout);
        self.inner.stage.advance(Wait::Until(deadline));
        match self.inner.is_complete_by(deadline) {
            Ok(is_complete) => Ok(is_complete),
            // Work that has failed counts as unfinished until the root cause is known.
            Err(error) => error.explain_by(deadline).map_or(Ok(false), Err),
        }
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Result<AnyValue>> {
        let inner = &mut *self.inner;
        inner.registration = None;
        inner.stage.advance(Wait::Wake(waker));
        let now = Some(Instant::now());
        let condition = match inner.is_complete_by(now) {
            Ok(true) => return Poll::Ready(inner.wait().map_err(CallError::explain)),
            Ok(false) => match inner.stage.launched() {
                Ok(Some(launched)) => Condition::completion_of(launched),
                // The operation is in a host queue, whose worker thread has the waker now.
                _ => return Poll::Pending,
            },
            Err(CallError::Final(error)) => return Poll::Ready(Err(error)),
            Err(ref error @ CallError::Group(ref failure)) => match error.explain_by(now) {
                Some(root_cause) => return Poll::Ready(Err(root_cause)),
                None => Condition::Diagnosed(failure.clone()),
            },
        };
        inner.registration = Some(Registration::new(condition, waker)?);
        Poll::Pending
    }
}

impl Inner {
    fn wait(&mut self) -> CallResult<AnyValue> {
        let launched = self.stage.take_launched()?;
        launched.wait(None)?;
        Ok(launched.into_value()?)
    }

    fn is_complete_by(&self, deadline: Option<Instant>) -> CallResult<bool> {
        match self.stage.launched()? {
            Some(launched) => launched.wait(deadline),
            None => Ok(false),
        }
    }
}
