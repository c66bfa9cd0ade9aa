//! Collectives that take a tensor and return a new one.

use candle_core::shape::Dim;
use candle_core::{DType, Device, Shape, Tensor};
use rankwise::{AnyBackend, CommBackend, ProcessGroup, ReduceOp, Work};

use crate::call::Call;
use crate::coalesce::{Calls, TensorCoalesced, finish_all};
use crate::collectives::{self, Loss};
use crate::device::group_device;
use crate::error::Result;
use crate::label::Label;
use crate::launch::run_coalesced;
use crate::link::TensorLink;
use crate::start::TensorStart;
use crate::storage::{Input, Output};

/// A [`ProcessGroup`] for tensors.
///
/// Operations read a contiguous tensor in place, and write straight into their result. The check that
/// ranks make the same collective covers the element type and the shape, apart from dimensions of size 1.
///
/// The differentiable operations give the gradient of the sum of all ranks' losses. Their backward
/// passes are collectives too, so all ranks must run `backward` through them, and in one order. If
/// they do not, the error is a [`Mismatch`](rankwise::ErrorKind::Mismatch) with the forward calls' lines.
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

    /// A handle whose calls are compared on `detail` too, and show it in errors.
    pub(crate) fn with_checked_detail(&self, detail: &str) -> Self {
        Self { group: self.group.__with_checked_detail(detail), device: self.device.clone() }
    }

    /// Runs the call that `prepare` makes of the application's arguments to `method`.
    #[track_caller]
    fn run(
        &self,
        method: &str,
        prepare: impl FnOnce(&ProcessGroup<B>) -> Result<Call>,
    ) -> Result<Tensor> {
        let group = self.group.with_caller_location();
        prepare(&group).map_err(|error| error.in_call(&group, method))?.run(&group)
    }

    /// The reduction of all ranks' tensors. A sum or an average is differentiable.
    #[track_caller]
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.run("all_reduce", |group| collectives::all_reduce(group, tensor, op, Loss::Summed))
    }

    /// Starts an all-reduce of a copy of `tensor`, as a [`Work`] that can be chained and awaited. Unlike
    /// that of [`start`](Self::start), its result is not differentiable.
    #[track_caller]
    pub fn start_all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Work<Tensor>> {
        if let Err(error) = collectives::check_reducible(tensor) {
            return Err(error.in_call(&self.group, "start_all_reduce"));
        }
        let group = Label::of_tensor(tensor.dims(), tensor.dtype()).on_group(&self.group);
        let work = group.start().all_reduce(Output::copy_of(tensor)?, op)?;
        Ok(work.map(Output::into_tensor))
    }

    /// All ranks' tensors, concatenated along `dim` in rank order. It is differentiable.
    #[track_caller]
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        self.run("all_gather", |group| {
            collectives::all_gather(group, tensor, dim.to_index(tensor.shape(), "all_gather")?)
        })
    }

    /// [`all_gather`](Self::all_gather) in which rank `r`'s tensor has the size `counts[r]` along `dim`.
    #[track_caller]
    pub fn all_gather_uneven(
        &self,
        tensor: &Tensor,
        dim: impl Dim,
        counts: &[usize],
    ) -> Result<Tensor> {
        self.run("all_gather_uneven", |group| {
            let dim = dim.to_index(tensor.shape(), "all_gather_uneven")?;
            collectives::all_gather_uneven(group, tensor, dim, counts, Loss::Summed)
        })
    }

    /// This rank's part, along `dim`, of the reduction of all ranks' tensors. A sum or an average is
    /// differentiable.
    #[track_caller]
    pub fn reduce_scatter(&self, tensor: &Tensor, dim: impl Dim, op: ReduceOp) -> Result<Tensor> {
        self.run("reduce_scatter", |group| {
            let dim = dim.to_index(tensor.shape(), "reduce_scatter")?;
            collectives::reduce_scatter(group, tensor, dim, op)
        })
    }

    /// Sends part `r` of the first dimension to rank `r`, and returns the parts from each rank. It is
    /// differentiable.
    #[track_caller]
    pub fn all_to_all(&self, tensor: &Tensor) -> Result<Tensor> {
        self.run("all_to_all", |group| collectives::all_to_all(group, tensor))
    }

    /// [`all_to_all`](Self::all_to_all) that sends `input_counts[r]` rows of the first dimension to rank `r`,
    /// and gets `output_counts[r]` from it.
    #[track_caller]
    pub fn all_to_all_uneven(
        &self,
        tensor: &Tensor,
        input_counts: &[usize],
        output_counts: &[usize],
    ) -> Result<Tensor> {
        self.run("all_to_all_uneven", |group| {
            collectives::all_to_all_uneven(group, tensor, input_counts, output_counts)
        })
    }

    /// The root's tensor. On the other ranks, `tensor` gives only the shape and the element type.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        self.run("broadcast", |group| collectives::broadcast(group, tensor, root))
    }

    /// Runs the collectives that `add_calls` adds, on tensors of any types and sizes, in
    /// [one launch](ProcessGroup::coalesce). It returns their results in order.
    #[track_caller]
    pub fn coalesce(&self, add_calls: impl FnOnce(&mut TensorCoalesced<B>)) -> Result<Vec<Tensor>> {
        let group = self.group.with_caller_location();
        let Calls { launches, finishes } = TensorCoalesced::collect(&group, add_calls)?;
        let outputs = run_coalesced(&group, launches)?;
        finish_all(finishes, outputs, group.__issued_collectives())
    }

    /// The same collectives, but running in the background.
    #[track_caller]
    #[doc(alias = "async_op", alias = "prefetch")]
    pub fn start(&self) -> TensorStart<B> {
        TensorStart { group: self.group.with_caller_location() }
    }

    /// Sends `tensor` to rank `to`. This may block until it is received.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        Ok(self.group.send(&Input::new(tensor)?, to)?)
    }

    /// Receives the next tensor that rank `from` sends, in any `shape` that has as many elements.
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

/// # Megatron's operators
///
/// These are for tensor parallelism, where all ranks compute one and the same loss. Each communicates in only
/// one of the two passes. All ranks call them, in the same order as their collectives.
impl<B: CommBackend> TensorGroup<B> {
    /// Returns `tensor`, and sums its gradient over the ranks. Use it where a tensor that is the same on all
    /// ranks enters a computation that differs between them.
    ///
    /// Its forward pass compares nothing, so it cannot notice that ranks pass their tensors in different orders.
    #[track_caller]
    #[doc(alias = "copy_to_tensor_model_parallel_region")]
    pub fn all_reduce_backward(&self, tensor: &Tensor) -> Result<Tensor> {
        collectives::all_reduce_backward(&self.group.with_caller_location(), tensor)
    }

    /// Sums `tensor` over the ranks, and passes its gradient back as it is.
    #[track_caller]
    #[doc(alias = "reduce_from_tensor_model_parallel_region")]
    pub fn all_reduce_forward(&self, tensor: &Tensor) -> Result<Tensor> {
        self.run("all_reduce_forward", |group| {
            collectives::all_reduce(group, tensor, ReduceOp::Sum, Loss::Replicated)
        })
    }

    /// Gathers as [`all_gather_uneven`](Self::all_gather_uneven) does, and passes back this rank's part of
    /// the gradient as it is.
    #[track_caller]
    #[doc(alias = "gather_from_tensor_model_parallel_region")]
    pub fn all_gather_uneven_forward(
        &self,
        tensor: &Tensor,
        dim: impl Dim,
        counts: &[usize],
    ) -> Result<Tensor> {
        self.run("all_gather_uneven_forward", |group| {
            let dim = dim.to_index(tensor.shape(), "all_gather_uneven_forward")?;
            collectives::all_gather_uneven(group, tensor, dim, counts, Loss::Replicated)
        })
    }
}
