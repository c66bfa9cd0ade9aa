//! Collectives that take a tensor and return a new one.

use candle_core::shape::Dim;
use candle_core::{DType, Device, Shape, Tensor};
use rankwise::{AnyBackend, CommBackend, ProcessGroup, ReduceOp, Work};

use crate::autograd::with_backward;
use crate::device::group_device;
use crate::error::{Result, invalid_argument};
use crate::link::TensorLink;
use crate::storage::{Input, Output};

/// A [`ProcessGroup`] for tensors.
///
/// Operations read a contiguous tensor in place, and write straight into their result. The check that
/// ranks make the same call covers the element type and the number of elements, but not the shape.
///
/// The differentiable operations give the gradient of the sum of all ranks' losses. Their backward
/// passes are collectives too, so all ranks must run `backward` through them.
#[derive(Debug)]
pub struct TensorGroup<B: CommBackend = AnyBackend> {
    group: ProcessGroup<B>,
    device: Device,
}

impl TensorGroup {
    /// Joins the job that the environment describes, for the tensors of `device`.
    pub fn from_env(device: &Device) -> Result<Self> {
        Self::new(ProcessGroup::from_env(group_device(device)?)?, device)
    }
}

impl<B: CommBackend> Clone for TensorGroup<B> {
    fn clone(&self) -> Self {
        Self { group: self.group.clone(), device: self.device.clone() }
    }
}

impl<B: CommBackend> TensorGroup<B> {
    /// Wraps `group`, for the tensors of `device`. The group must be on that device; see
    /// [`group_device`].
    pub fn new(group: ProcessGroup<B>, device: &Device) -> Result<Self> {
        Ok(Self { group: group.with_stream(&group_device(device)?)?, device: device.clone() })
    }

    /// The underlying group, for calls such as `barrier`, `split` and `destroy`.
    pub fn group(&self) -> &ProcessGroup<B> {
        &self.group
    }

    /// The device that this group's tensors are on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// A handle that attributes its calls to the caller's source line. A backward pass keeps one, so
    /// that its errors name the line of the forward pass.
    #[track_caller]
    fn with_caller_location(&self) -> Self {
        Self { group: self.group.with_caller_location(), device: self.device.clone() }
    }

    /// The reduction of all ranks' tensors. A sum or an average is differentiable.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        let this = self.with_caller_location();
        let mut output = Output::like(tensor)?;
        this.group.all_reduce_into(&Input::new(tensor)?, &mut output, op)?;
        with_backward(tensor, output, move |gradient| {
            check_differentiable(op)?;
            this.all_reduce(gradient, op)
        })
    }

    /// Starts an all-reduce of a copy of `tensor`, so the tensor may be changed meanwhile. It is not
    /// differentiable.
    #[track_caller]
    pub fn start_all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Work<Tensor>> {
        let work = self.group.start().all_reduce(Output::copy_of(tensor)?, op)?;
        Ok(work.map(Output::into_tensor))
    }

    /// All ranks' tensors, concatenated along `dim` in rank order. It is differentiable.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let this = self.with_caller_location();
        let dim = dim.to_index(tensor.shape(), "all_gather")?;

        // The collective stacks the ranks' tensors along a new first dimension.
        let stacked_shape = [&[self.size()], tensor.dims()].concat();
        let mut output = Output::new(stacked_shape, tensor.dtype(), tensor.device())?;
        this.group.all_gather(&Input::new(tensor)?, &mut output)?;
        let stacked = with_backward(tensor, output, move |gradient| {
            Ok(this.reduce_scatter(gradient, 0, ReduceOp::Sum)?.squeeze(0)?)
        })?;

        // That dimension is then moved to just before `dim`, and merged with it.
        let (outer, inner) = outer_and_inner_len(tensor.dims(), dim);
        let mut result_shape = tensor.dims().to_vec();
        result_shape[dim] *= self.size();
        Ok(stacked.reshape((self.size(), outer, inner))?.transpose(0, 1)?.reshape(result_shape)?)
    }

    /// This rank's part, along `dim`, of the reduction of all ranks' tensors. A sum or an average is
    /// differentiable.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, dim: impl Dim, op: ReduceOp) -> Result<Tensor> {
        let this = self.with_caller_location();
        let size = self.size();
        let dim = dim.to_index(tensor.shape(), "reduce_scatter")?;
        check_divisible(tensor, dim, size)?;
        let mut part_shape = tensor.dims().to_vec();
        part_shape[dim] /= size;
        let (outer, inner) = outer_and_inner_len(&part_shape, dim);
        let mut output = Output::new(part_shape, tensor.dtype(), tensor.device())?;

        // The collective needs each rank's part to be contiguous, so the ranks become the first
        // dimension.
        let by_rank = tensor.reshape((outer, size, inner))?.transpose(0, 1)?;
        this.group.reduce_scatter(&Input::new(&by_rank)?, &mut output, op)?;
        with_backward(tensor, output, move |gradient| {
            check_differentiable(op)?;
            let factor = if op == ReduceOp::Avg { 1.0 / size as f64 } else { 1.0 };
            this.all_gather(&(gradient * factor)?, dim)
        })
    }

    /// Sends part `r` of the first dimension to rank `r`, and returns the parts from each rank. It is
    /// differentiable.
    #[track_caller]
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor> {
        // `to_index` fails for a scalar, which has no first dimension.
        let dim = 0.to_index(tensor.shape(), "all_to_all")?;
        check_divisible(tensor, dim, self.size())?;
        let this = self.with_caller_location();
        let mut output = Output::like(tensor)?;
        this.group.all_to_all(&Input::new(tensor)?, &mut output)?;
        with_backward(tensor, output, move |gradient| this.all_to_all(gradient))
    }

    /// The root's tensor. On the other ranks, `tensor` gives only the shape and the element type.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        let mut output =
            if self.rank() == root { Output::copy_of(tensor)? } else { Output::like(tensor)? };
        self.group.broadcast(&mut output, root)?;
        Ok(output.into_tensor())
    }

    /// Sends `tensor` to rank `to`. This may block until it is received.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        Ok(self.group.send(&Input::new(tensor)?, to)?)
    }

    /// Receives the next tensor that rank `from` sends.
    #[track_caller]
    pub fn recv(&self, shape: impl Into<Shape>, dtype: DType, from: usize) -> Result<Tensor> {
        let mut output = Output::new(shape, dtype, &self.device)?;
        self.group.recv(&mut output, from)?;
        Ok(output.into_tensor())
    }

    /// A [link](ProcessGroup::link) with `peer`, whose sends never block.
    #[track_caller]
    pub fn link(&self, peer: usize) -> Result<TensorLink<B>> {
        Ok(TensorLink { link: self.group.link(peer)?, device: self.device.clone() })
    }
}

/// The number of elements in the dimensions before `dim`, and in those from `dim` on.
fn outer_and_inner_len(dims: &[usize], dim: usize) -> (usize, usize) {
    let (outer, inner) = dims.split_at(dim);
    (outer.iter().product(), inner.iter().product())
}

fn check_divisible(tensor: &Tensor, dim: usize, ranks: usize) -> Result<()> {
    let dims = tensor.dims();
    if dims[dim].is_multiple_of(ranks) {
        return Ok(());
    }
    let message =
        format!("dimension {dim} of {dims:?} does not divide among {ranks} ranks; pad it");
    Err(invalid_argument(message).into())
}

fn check_differentiable(op: ReduceOp) -> Result<()> {
    if matches!(op, ReduceOp::Sum | ReduceOp::Avg) {
        return Ok(());
    }
    let message = format!("a reduction by {op} is not differentiable; detach its result");
    Err(invalid_argument(message).into())
}
