//! Collectives that run in the background, such as one that prefetches the next layer's weights.

use std::fmt;

use candle_core::Tensor;
use candle_core::shape::Dim;
use rankwise::{AnyBackend, CommBackend, ProcessGroup, ReduceOp};

use crate::autograd::ForwardCall;
use crate::call::Call;
use crate::coalesce::{Calls, TensorCoalesced, finish_all};
use crate::collectives::{self, Loss};
use crate::error::Result;
use crate::launch::start_coalesced;

/// Starts a collective in the background; from [`TensorGroup::start`](crate::TensorGroup::start).
///
/// Each method is the [`TensorGroup`](crate::TensorGroup) method of the same name, and as differentiable. It
/// works on a copy of its tensor, so a `Var` may be changed meanwhile.
#[derive(Debug)]
#[must_use]
pub struct TensorStart<B: CommBackend = AnyBackend> {
    /// It has the application's source line.
    pub(crate) group: ProcessGroup<B>,
}

impl<B: CommBackend> TensorStart<B> {
    /// Starts [`TensorGroup::all_reduce`](crate::TensorGroup::all_reduce).
    pub fn all_reduce(self, tensor: &Tensor, op: ReduceOp) -> Result<TensorWork> {
        self.launch("all_reduce", |group| collectives::all_reduce(group, tensor, op, Loss::Summed))
    }

    /// Starts [`TensorGroup::all_gather`](crate::TensorGroup::all_gather).
    pub fn all_gather(self, tensor: &Tensor, dim: impl Dim) -> Result<TensorWork> {
        self.launch("all_gather", |group| {
            let dim = dim.to_index(tensor.shape(), "all_gather")?;
            collectives::all_gather(group, tensor, dim)
        })
    }

    /// Starts [`TensorGroup::all_gather_uneven`](crate::TensorGroup::all_gather_uneven).
    pub fn all_gather_uneven(
        self,
        tensor: &Tensor,
        dim: impl Dim,
        counts: &[usize],
    ) -> Result<TensorWork> {
        self.launch("all_gather_uneven", |group| {
            let dim = dim.to_index(tensor.shape(), "all_gather_uneven")?;
            collectives::all_gather_uneven(group, tensor, dim, counts, Loss::Summed)
        })
    }

    /// Starts [`TensorGroup::reduce_scatter`](crate::TensorGroup::reduce_scatter).
    pub fn reduce_scatter(
        self,
        tensor: &Tensor,
        dim: impl Dim,
        op: ReduceOp,
    ) -> Result<TensorWork> {
        self.launch("reduce_scatter", |group| {
            let dim = dim.to_index(tensor.shape(), "reduce_scatter")?;
            collectives::reduce_scatter(group, tensor, dim, op)
        })
    }

    /// Starts [`TensorGroup::all_to_all`](crate::TensorGroup::all_to_all).
    pub fn all_to_all(self, tensor: &Tensor) -> Result<TensorWork> {
        self.launch("all_to_all", |group| collectives::all_to_all(group, tensor))
    }

    /// Starts [`TensorGroup::all_to_all_uneven`](crate::TensorGroup::all_to_all_uneven).
    pub fn all_to_all_uneven(
        self,
        tensor: &Tensor,
        input_counts: &[usize],
        output_counts: &[usize],
    ) -> Result<TensorWork> {
        self.launch("all_to_all_uneven", |group| {
            collectives::all_to_all_uneven(group, tensor, input_counts, output_counts)
        })
    }

    /// Starts [`TensorGroup::broadcast`](crate::TensorGroup::broadcast).
    pub fn broadcast(self, tensor: &Tensor, root: usize) -> Result<TensorWork> {
        self.launch("broadcast", |group| collectives::broadcast(group, tensor, root))
    }

    /// Starts [`TensorGroup::coalesce`](crate::TensorGroup::coalesce).
    pub fn coalesce(
        self,
        add_calls: impl FnOnce(&mut TensorCoalesced<B>),
    ) -> Result<TensorWork<Vec<Tensor>>> {
        let Calls { launches, finishes } = TensorCoalesced::collect(&self.group, add_calls)?;
        let work = start_coalesced(&self.group, launches)?;
        let number = self.group.__issued_collectives();
        let device = self.group.device().clone();
        let wait = move || finish_all(finishes, work.stream_wait(&device)?, number);
        Ok(TensorWork { wait: Box::new(wait) })
    }

    /// Starts the call that `prepare` makes of the application's arguments to `method`.
    fn launch(
        &self,
        method: &str,
        prepare: impl FnOnce(&ProcessGroup<B>) -> Result<Call>,
    ) -> Result<TensorWork> {
        let Call { launch, finish } =
            prepare(&self.group).map_err(|error| error.in_call(&self.group, method))?;
        let work = launch.start(&self.group)?;
        let call = ForwardCall::Collective { number: self.group.__issued_collectives() };
        let device = self.group.device().clone();
        Ok(TensorWork { wait: Box::new(move || finish.apply(work.stream_wait(&device)?, call)) })
    }
}

/// A collective that has been started. Dropping it does not stop it.
#[must_use = "waiting is the only way to get the result"]
pub struct TensorWork<T = Tensor> {
    wait: Box<dyn FnOnce() -> Result<T> + Send>,
}

impl<T> TensorWork<T> {
    /// Returns the result. On the CPU this blocks; on a GPU it makes candle's stream wait instead.
    pub fn wait(self) -> Result<T> {
        (self.wait)()
    }
}

impl<T> fmt::Debug for TensorWork<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorWork").finish_non_exhaustive()
    }
}
