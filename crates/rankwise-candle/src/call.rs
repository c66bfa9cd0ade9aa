//! One collective on tensors, from its checked arguments to its result.

use candle_core::Tensor;
use rankwise::{CommBackend, ProcessGroup, Work};

use crate::autograd::Backward;
use crate::error::Result;
use crate::label::Label;
use crate::launch::{Collective, Launch, Operation};
use crate::storage::{Input, Output};

/// A collective whose arguments have been checked, and which has not been launched yet.
pub(crate) struct Call {
    pub launch: Launch,
    pub finish: Finish,
}

/// Makes the result of a call from its filled output.
#[derive(Default)]
pub(crate) struct Finish {
    backward: Option<Backward>,
    /// Present if the result has another layout than the collective's output.
    rearrange: Option<Box<RearrangeFn>>,
}

type RearrangeFn = dyn FnOnce(Tensor) -> candle_core::Result<Tensor> + Send;

impl Call {
    pub fn new(
        collective: Collective,
        input: &Tensor,
        output: Output,
        label: Label,
    ) -> Result<Self> {
        let operation = Operation::OutOfPlace { collective, input: Input::new(input)? };
        Ok(Self { launch: Launch { operation, output, label }, finish: Finish::default() })
    }

    pub fn with_backward(mut self, backward: Backward) -> Self {
        self.finish.backward = Some(backward);
        self
    }

    pub fn rearranged(
        mut self,
        rearrange: impl FnOnce(Tensor) -> candle_core::Result<Tensor> + Send + 'static,
    ) -> Self {
        self.finish.rearrange = Some(Box::new(rearrange));
        self
    }

    pub fn run(mut self, group: &ProcessGroup<impl CommBackend>) -> Result<Tensor> {
        let output = self.launch.run(group)?;
        self.finish.note_launched(group);
        self.finish.apply(output)
    }

    pub fn start(mut self, group: &ProcessGroup<impl CommBackend>) -> Result<StartedCall> {
        let work = self.launch.start(group)?;
        self.finish.note_launched(group);
        Ok(StartedCall { work, finish: self.finish })
    }
}

pub(crate) struct StartedCall {
    pub work: Work<Output>,
    pub finish: Finish,
}

impl Finish {
    pub fn note_launched(&mut self, group: &ProcessGroup<impl CommBackend>) {
        if let Some(backward) = &mut self.backward {
            backward.take_number(group);
        }
    }

    pub fn apply(self, output: Output) -> Result<Tensor> {
        let tensor = match self.backward {
            Some(backward) => backward.attach_to(output)?,
            None => output.into_tensor(),
        };
        match self.rearrange {
            Some(rearrange) => Ok(rearrange(tensor)?),
            None => Ok(tensor),
        }
    }
}
