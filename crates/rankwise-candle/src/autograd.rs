//! Puts a collective's result into candle's autograd graph, without copying it.
//!
//! candle adds a node to the graph only by running an op. So the collective runs first, and the forward
//! pass of a custom op then returns its finished result.

use std::fmt;
use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Shape, Storage, Tensor, bail};
use rankwise::{CommBackend, ProcessGroup};

use crate::error::Result;
use crate::storage::Output;

/// The backward pass of one call.
///
/// candle runs backward passes in an order that depends on how the loss was written, which may differ
/// between ranks. So their collectives name the forward call in a checked label.
pub(crate) struct Backward {
    input: Tensor,
    /// It takes the label, and the gradient of the call's output.
    compute: Box<GradientFn>,
}

/// Which of a group's calls a backward pass belongs to. It is the same on all ranks.
#[derive(Clone, Copy)]
pub(crate) enum ForwardCall {
    Collective { number: u64 },
    Coalesced { number: u64, part: usize },
    Identity { after: u64, step: u64 },
}

impl fmt::Display for ForwardCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective { number } => write!(f, "call {number}"),
            Self::Coalesced { number, part } => write!(f, "part {part} of call {number}"),
            Self::Identity { after, step } => write!(f, "identity {step} after call {after}"),
        }
    }
}

type GradientFn = dyn Fn(&str, &Tensor) -> Result<Tensor> + Send + Sync;

impl Backward {
    /// `compute` gives the gradient of `input` from that of the call's output.
    pub fn new<B: CommBackend>(
        group: &ProcessGroup<B>,
        input: &Tensor,
        compute: impl Fn(&ProcessGroup<B>, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let group = group.clone();
        let labelled = move |label: &str, gradient: &Tensor| {
            compute(&group.__with_checked_detail(label), gradient)
        };
        Self { input: input.clone(), compute: Box::new(labelled) }
    }

    /// Makes `output` a tensor that depends on the call's input.
    pub fn attach_to(self, output: Output, call: ForwardCall) -> Result<Tensor> {
        let Self { input, compute } = self;
        if !input.track_op() {
            return Ok(output.into_tensor());
        }
        Ok(input.apply_op1(FinishedCollective {
            output: Mutex::new(Some(output)),
            compute,
            call,
        })?)
    }
}

struct FinishedCollective {
    /// The forward pass takes this out, through a shared reference.
    output: Mutex<Option<Output>>,
    compute: Box<GradientFn>,
    call: ForwardCall,
}

impl FinishedCollective {
    fn take_output(&self) -> Option<(Storage, Shape)> {
        Some(self.output.lock().ok()?.take()?.into_storage())
    }
}

impl CustomOp1 for FinishedCollective {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take_output() else {
            bail!("the collective has no result on the CPU")
        };
        Ok((storage, shape))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take_output() else {
            bail!("the collective has no result on the GPU")
        };
        Ok((storage, shape))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        Ok(Some((self.compute)(&format!("backward of {}", self.call), gradient)?))
    }
}
