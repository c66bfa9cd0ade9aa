//! Makes the calls of many trials in one launch.

use rankwise::{Coalesced, CommBackend, Error, ErrorKind, ProcessGroup, Result};

use super::layout::Layout;
use super::operation::Form::{InPlace, Uneven};
use super::operation::Operation::*;
use super::pattern::premul_factor;
use super::trial::Trial;

impl Trial {
    /// Makes the calls of all `trials` through `coalesce`.
    pub fn call_coalesced<B: CommBackend>(
        trials: &mut [Self],
        group: &ProcessGroup<B>,
    ) -> Result<()> {
        handle_for(trials, group)?.coalesce(|calls| add_all(trials, calls))
    }

    /// Like [`call_coalesced`](Self::call_coalesced), through `start`.
    pub fn start_coalesced_and_wait<B: CommBackend>(
        trials: Vec<Self>,
        group: &ProcessGroup<B>,
    ) -> Result<Vec<Self>> {
        handle_for(&trials, group)?
            .start()
            .coalesce(trials, |trials, calls| add_all(trials, calls))?
            .wait()
    }
}

/// The handle to make the calls on, unless one of them cannot be coalesced.
fn handle_for<B: CommBackend>(
    trials: &[Trial],
    group: &ProcessGroup<B>,
) -> Result<ProcessGroup<B>> {
    if let Some(trial) = trials.iter().find(|trial| !trial.workload.operation.can_coalesce()) {
        let message = format!("{} cannot be coalesced", trial.workload.operation.name());
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(group.with_premul_factor(premul_factor(group.rank())))
}

fn add_all<'a>(trials: &'a mut [Trial], calls: &mut Coalesced<'a>) {
    for Trial { input, output, layout, workload, .. } in trials {
        let Layout { send_counts, recv_counts, .. } = layout;
        let op = workload.reduction;
        let root = workload.root;
        match (workload.operation, workload.form) {
            (AllReduce, InPlace) => calls.all_reduce(output, op),
            (AllReduce, _) => calls.all_reduce_into(input, output, op),
            (Reduce, InPlace) => calls.reduce(output, op, root),
            (Reduce, _) => calls.reduce_into(input, output, op, root),
            (Broadcast, _) => calls.broadcast(output, root),
            (AllGather, InPlace) => calls.all_gather_in_place(output),
            (AllGather, Uneven) => calls.all_gather_uneven(input, output, recv_counts),
            (AllGather, _) => calls.all_gather(input, output),
            (ReduceScatter, InPlace) => calls.reduce_scatter_in_place(output, op),
            (ReduceScatter, Uneven) => calls.reduce_scatter_uneven(input, output, send_counts, op),
            (ReduceScatter, _) => calls.reduce_scatter(input, output, op),
            (AllToAll, Uneven) => calls.all_to_all_uneven(input, send_counts, output, recv_counts),
            (AllToAll, _) => calls.all_to_all(input, output),
            (Gather, Uneven) => calls.gather_uneven(input, output, recv_counts, root),
            (Gather, _) => calls.gather(input, output, root),
            (Scatter, Uneven) => calls.scatter_uneven(input, output, send_counts, root),
            (Scatter, _) => calls.scatter(input, output, root),
            // `handle_for` has refused these.
            (SendRecv | Barrier, _) => {}
        }
    }
}
