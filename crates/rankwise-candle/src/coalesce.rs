//! Collectives on many tensors, in one launch.

use std::fmt;

use candle_core::Tensor;
use candle_core::shape::Dim;
use rankwise::{AnyBackend, CommBackend, ProcessGroup, ReduceOp};

use crate::autograd::ForwardCall;
use crate::call::{Call, Finish};
use crate::collectives::{self, Loss};
use crate::error::{Error, Result};
use crate::launch::Launch;
use crate::storage::Output;

/// The calls of [`TensorGroup::coalesce`](crate::TensorGroup::coalesce).
///
/// Each method adds the [`TensorGroup`](crate::TensorGroup) method of the same name.
pub struct TensorCoalesced<B: CommBackend = AnyBackend> {
    group: ProcessGroup<B>,
    calls: Calls,
    first_error: Option<Error>,
}

/// Each list has one entry for each call.
#[derive(Default)]
pub(crate) struct Calls {
    pub launches: Vec<Launch>,
    pub finishes: Vec<Finish>,
}

impl<B: CommBackend> TensorCoalesced<B> {
    /// Returns the calls that `add_calls` adds, or the error of the first that has a bad argument.
    pub(crate) fn collect(
        group: &ProcessGroup<B>,
        add_calls: impl FnOnce(&mut Self),
    ) -> Result<Calls> {
        let mut this = Self { group: group.clone(), calls: Calls::default(), first_error: None };
        add_calls(&mut this);
        this.first_error.map_or(Ok(this.calls), Err)
    }

    fn add(&mut self, prepare: impl FnOnce(&ProcessGroup<B>) -> Result<Call>) {
        match prepare(&self.group) {
            Ok(Call { launch, finish }) => {
                self.calls.launches.push(launch);
                self.calls.finishes.push(finish);
            }
            Err(error) => {
                let method = format!("call {} of coalesce", self.calls.launches.len() + 1);
                self.first_error.get_or_insert(error.in_call(&self.group, &method));
            }
        }
    }

    /// Adds [`TensorGroup::all_reduce`](crate::TensorGroup::all_reduce).
    pub fn all_reduce(&mut self, tensor: &Tensor, op: ReduceOp) {
        self.add(|group| collectives::all_reduce(group, tensor, op, Loss::Summed));
    }

    /// Adds [`TensorGroup::all_gather`](crate::TensorGroup::all_gather).
    pub fn all_gather(&mut self, tensor: &Tensor, dim: impl Dim) {
        self.add(|group| {
            collectives::all_gather(group, tensor, dim.to_index(tensor.shape(), "all_gather")?)
        });
    }

    /// Adds [`TensorGroup::all_gather_uneven`](crate::TensorGroup::all_gather_uneven).
    pub fn all_gather_uneven(&mut self, tensor: &Tensor, dim: impl Dim, counts: &[usize]) {
        self.add(|group| {
            let dim = dim.to_index(tensor.shape(), "all_gather_uneven")?;
            collectives::all_gather_uneven(group, tensor, dim, counts, Loss::Summed)
        });
    }

    /// Adds [`TensorGroup::reduce_scatter`](crate::TensorGroup::reduce_scatter).
    pub fn reduce_scatter(&mut self, tensor: &Tensor, dim: impl Dim, op: ReduceOp) {
        self.add(|group| {
            collectives::reduce_scatter(
                group,
                tensor,
                dim.to_index(tensor.shape(), "reduce_scatter")?,
                op,
            )
        });
    }

    /// Adds [`TensorGroup::all_to_all`](crate::TensorGroup::all_to_all).
    pub fn all_to_all(&mut self, tensor: &Tensor) {
        self.add(|group| collectives::all_to_all(group, tensor));
    }

    /// Adds [`TensorGroup::all_to_all_uneven`](crate::TensorGroup::all_to_all_uneven).
    pub fn all_to_all_uneven(
        &mut self,
        tensor: &Tensor,
        input_counts: &[usize],
        output_counts: &[usize],
    ) {
        self.add(|group| {
            collectives::all_to_all_uneven(group, tensor, input_counts, output_counts)
        });
    }

    /// Adds [`TensorGroup::broadcast`](crate::TensorGroup::broadcast).
    pub fn broadcast(&mut self, tensor: &Tensor, root: usize) {
        self.add(|group| collectives::broadcast(group, tensor, root));
    }
}

/// Makes each call's result from its output. `number` is that of the launch among its group's collectives.
pub(crate) fn finish_all(
    finishes: Vec<Finish>,
    outputs: Vec<Output>,
    number: u64,
) -> Result<Vec<Tensor>> {
    let mut results = Vec::new();
    for (index, (finish, output)) in finishes.into_iter().zip(outputs).enumerate() {
        results.push(finish.apply(output, ForwardCall::Coalesced { number, part: index + 1 })?);
    }
    Ok(results)
}

impl<B: CommBackend> fmt::Debug for TensorCoalesced<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TensorCoalesced").field("calls", &self.calls.launches.len()).finish()
    }
}
