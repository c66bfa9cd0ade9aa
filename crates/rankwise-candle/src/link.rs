//! Sending tensors between two ranks, over a link.

use candle_core::{DType, Device, Shape, Tensor};
use rankwise::{AnyBackend, CommBackend, Link};

use crate::error::Result;
use crate::label::Label;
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
        let link = Label::of_tensor(tensor.dims(), tensor.dtype()).on_link(&self.link);
        let work = link.start().send(Output::copy_of(tensor)?)?;
        // Dropping the work does not cancel the send.
        drop(work);
        Ok(())
    }

    /// Receives the peer's next tensor.
    #[track_caller]
    pub fn recv(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let shape = shape.into();
        let link = Label::of_tensor(shape.dims(), dtype).on_link(&self.link);
        let mut output = Output::new(shape, dtype, &self.device)?;
        link.recv(&mut output)?;
        Ok(output.into_tensor())
    }
}
