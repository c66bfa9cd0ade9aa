//! Sending tensors between two ranks, over a link.

use candle_core::{DType, Device, Shape, Tensor};
use rankwise::{AnyBackend, CommBackend, Link};

use crate::error::Result;
use crate::storage::Output;

/// A [`Link`] for tensors, from [`TensorGroup::link`](crate::TensorGroup::link).
#[derive(Debug)]
pub struct TensorLink<B: CommBackend = AnyBackend> {
    pub(crate) link: Link<B>,
    pub(crate) device: Device,
}

impl<B: CommBackend> TensorLink<B> {
    /// Copies `tensor`, and sends the copy in the background. A later call reports any failure.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor) -> Result<()> {
        let work = self.link.start().send(Output::copy_of(tensor)?)?;
        // Dropping the work does not cancel the send.
        drop(work);
        Ok(())
    }

    /// Receives the peer's next tensor.
    #[track_caller]
    pub fn recv(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let mut output = Output::new(shape, dtype, &self.device)?;
        self.link.recv(&mut output)?;
        Ok(output.into_tensor())
    }
}
