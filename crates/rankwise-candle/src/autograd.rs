//! Puts a collective's result into candle's autograd graph, without copying it.
//!
//! candle adds a node to the graph only by running an op. So the collective runs first, and the forward
//! pass of a custom op then returns its finished result.

use std::sync::Mutex;

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Shape, Storage, Tensor, bail};

use crate::error::Result;
use crate::storage::Output;

/// Makes `output` a tensor that depends on `input`. `backward` computes the gradient of `input` from
/// the gradient of `output`.
pub(crate) fn with_backward(
    input: &Tensor,
    output: Output,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    Ok(input.apply_op1(FinishedCollective { output: Mutex::new(Some(output)), backward })?)
}

struct FinishedCollective<F> {
    /// The forward pass takes this out, through a shared reference.
    output: Mutex<Option<Output>>,
    backward: F,
}

impl<F> FinishedCollective<F> {
    fn take_output(&self) -> Option<Output> {
        self.output.lock().ok()?.take()
    }
}

impl<F: Fn(&Tensor) -> Result<Tensor>> CustomOp1 for FinishedCollective<F> {
    fn name(&self) -> &'static str {
        "collective"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        let Some(Output { storage: Storage::Cpu(storage), shape }) = self.take_output() else {
            bail!("the collective has no result on the CPU")
        };
        Ok((storage, shape))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> candle_core::Result<(CudaStorage, Shape)> {
        let Some(Output { storage: Storage::Cuda(storage), shape }) = self.take_output() else {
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
        Ok(Some((self.backward)(gradient)?))
    }
}
