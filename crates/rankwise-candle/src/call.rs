//! One collective on tensors, from its checked arguments to its result.

use candle_core::Tensor;
use rankwise::{CommBackend, ProcessGroup};

use crate::autograd::{Backward, ForwardCall};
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

    pub fn run(self, group: &ProcessGroup<impl CommBackend>) -> Result<Tensor> {
        let output = self.launch.run(group)?;
        self.finish.apply(output, ForwardCall::Collective { number: group.__issued_collectives() })
    }
}

impl Finish {
    pub fn apply(self, output: Output, call: ForwardCall) -> Result<Tensor> {
        let tensor = match self.backward {
            Some(backward) => backward.attach_to(output, call)?,
            None => output.into_tensor(),
        };
        match self.rearrange {
            Some(rearrange) => Ok(rearrange(tensor)?),
            None => Ok(tensor),
        }
    }
}
