//! A collective with its buffers, and the ways to launch it: blocking, started or coalesced.

use rankwise::{Buffer, Coalesced, CommBackend, ProcessGroup, ReduceOp, Work};

use crate::error::Result;
use crate::label::Label;
use crate::storage::{Input, Output};

/// `I` is an [`Input`], or for work in the background the [`Output`] that holds a copy of it.
pub(crate) struct Launch<I = Input> {
    pub operation: Operation<I>,
    pub output: Output,
    pub label: Label,
}

pub(crate) enum Operation<I> {
    /// The root's output holds its tensor already.
    Broadcast {
        root: usize,
    },
    OutOfPlace {
        collective: Collective,
        input: I,
    },
}

/// Counts are those of the buffers, as rankwise takes them.
pub(crate) enum Collective {
    AllReduce { op: ReduceOp },
    AllGather,
    AllGatherUneven { counts: Vec<usize> },
    ReduceScatter { op: ReduceOp },
    ReduceScatterUneven { counts: Vec<usize>, op: ReduceOp },
    AllToAll,
    AllToAllUneven { input_counts: Vec<usize>, output_counts: Vec<usize> },
}

/// Calls the method for `$collective` on `$target`: a `ProcessGroup`, a `Start` or a `Coalesced`. They have
/// the same methods, but no trait in common.
macro_rules! call_method {
    ($target:expr, $collective:expr, $input:expr, $output:expr) => {
        match $collective {
            Collective::AllReduce { op } => $target.all_reduce_into($input, $output, *op),
            Collective::AllGather => $target.all_gather($input, $output),
            Collective::AllGatherUneven { counts } => {
                $target.all_gather_uneven($input, $output, counts)
            }
            Collective::ReduceScatter { op } => $target.reduce_scatter($input, $output, *op),
            Collective::ReduceScatterUneven { counts, op } => {
                $target.reduce_scatter_uneven($input, $output, counts, *op)
            }
            Collective::AllToAll => $target.all_to_all($input, $output),
            Collective::AllToAllUneven { input_counts, output_counts } => {
                $target.all_to_all_uneven($input, input_counts, $output, output_counts)
            }
        }
    };
}

impl Launch {
    pub fn run(mut self, group: &ProcessGroup<impl CommBackend>) -> Result<Output> {
        let group = self.label.on_group(group);
        match &self.operation {
            Operation::Broadcast { root } => group.broadcast(&mut self.output, *root)?,
            Operation::OutOfPlace { collective, input } => {
                call_method!(group, collective, input, &mut self.output)?
            }
        }
        Ok(self.output)
    }

    pub fn start(self, group: &ProcessGroup<impl CommBackend>) -> Result<Work<Output>> {
        let Launch { operation, output, label } = self.with_copied_input()?;
        let group = label.on_group(group);
        Ok(match operation {
            Operation::Broadcast { root } => group.start().broadcast(output, root)?,
            Operation::OutOfPlace { collective, input } => {
                call_method!(group.start(), &collective, input, output)?.map(|(_, output)| output)
            }
        })
    }

    fn with_copied_input(self) -> Result<Launch<Output>> {
        let operation = match self.operation {
            Operation::Broadcast { root } => Operation::Broadcast { root },
            Operation::OutOfPlace { collective, input } => {
                Operation::OutOfPlace { collective, input: input.copy()? }
            }
        };
        Ok(Launch { operation, output: self.output, label: self.label })
    }
}

pub(crate) fn run_coalesced(
    group: &ProcessGroup<impl CommBackend>,
    mut launches: Vec<Launch>,
) -> Result<Vec<Output>> {
    let label = Label::joined(launches.iter().map(|launch| &launch.label));
    label.on_group(group).coalesce(|calls| add_calls(&mut launches, calls))?;
    Ok(into_outputs(launches))
}

pub(crate) fn start_coalesced(
    group: &ProcessGroup<impl CommBackend>,
    launches: Vec<Launch>,
) -> Result<Work<Vec<Output>>> {
    let group = Label::joined(launches.iter().map(|launch| &launch.label)).on_group(group);
    let copies = launches.into_iter().map(Launch::with_copied_input).collect::<Result<Vec<_>>>()?;
    let work = group.start().coalesce(copies, |copies, calls| add_calls(copies, calls))?;
    Ok(work.map(into_outputs))
}

fn add_calls<'a, I: Buffer + Sync>(launches: &'a mut [Launch<I>], calls: &mut Coalesced<'a>) {
    for Launch { operation, output, .. } in launches {
        match &*operation {
            Operation::Broadcast { root } => calls.broadcast(output, *root),
            Operation::OutOfPlace { collective, input } => {
                call_method!(calls, collective, input, output)
            }
        }
    }
}

fn into_outputs<I>(launches: Vec<Launch<I>>) -> Vec<Output> {
    launches.into_iter().map(|launch| launch.output).collect()
}
