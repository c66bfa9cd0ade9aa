//! One rank's buffers for a workload, the call on them, and the check of the result.

use rankwise::{CommBackend, DeviceBuffer, ProcessGroup, RecvFrom, ReduceOp, Result, SendTo};

use super::layout::Layout;
use super::operation::Form::{InPlace, Uneven};
use super::operation::Operation::*;
use super::pattern::{Pattern, Segment, premul_factor};
use super::spec::Workload;

/// A [`Workload`] with one rank's buffers.
#[derive(Debug)]
pub struct Trial {
    pub(super) workload: Workload,
    pattern: Pattern,
    pub(super) layout: Layout,
    pub(super) input: DeviceBuffer,
    pub(super) output: DeviceBuffer,
}

impl Workload {
    /// Allocates and fills this rank's buffers.
    pub fn prepare<B: CommBackend>(&self, group: &ProcessGroup<B>) -> Result<Trial> {
        Trial::new(*self, group)
    }
}

impl Trial {
    fn new<B: CommBackend>(workload: Workload, group: &ProcessGroup<B>) -> Result<Self> {
        let size = group.size();
        let reduction = workload.operation.reduces().then_some(workload.reduction);
        let Workload { dtype, seed, tolerance, .. } = workload;
        let pattern = Pattern { dtype, reduction, ranks: size, seed, tolerance };
        let layout = Layout::new(&workload, group.rank(), size);
        let Workload { operation, form, is_registered, .. } = workload;
        let registers = is_registered && form != Uneven;
        let only_root_has_input = operation == Scatter;
        let only_root_has_output = matches!(operation, Reduce | Gather) && form != InPlace;
        let input =
            filled_buffer(group, registers && !only_root_has_input, &pattern, &layout.input)?;
        let output = filled_buffer(
            group,
            registers && !only_root_has_output,
            &pattern,
            &layout.output_before,
        )?;
        Ok(Self { workload, pattern, layout, input, output })
    }

    /// The handle to make the call on, if it needs another than `group`.
    #[inline]
    fn handle_with_factor<B: CommBackend>(
        &self,
        group: &ProcessGroup<B>,
    ) -> Option<ProcessGroup<B>> {
        let needs_factor = self.workload.reduction == ReduceOp::PreMulSum;
        needs_factor.then(|| group.with_premul_factor(premul_factor(group.rank())))
    }

    /// Makes the blocking form of the call.
    #[inline]
    pub fn call<B: CommBackend>(&mut self, group: &ProcessGroup<B>) -> Result<()> {
        self.call_with_root(group, self.workload.root)
    }

    /// Makes the call with another root. Only a broadcast's buffers are the same for every root.
    pub fn call_with_root<B: CommBackend>(
        &mut self,
        group: &ProcessGroup<B>,
        root: usize,
    ) -> Result<()> {
        let with_factor = self.handle_with_factor(group);
        let group = with_factor.as_ref().unwrap_or(group);
        let Self { input, output, layout, workload, .. } = self;
        let Layout { send_counts, recv_counts, .. } = layout;
        let op = workload.reduction;
        match (workload.operation, workload.form) {
            (AllReduce, InPlace) => group.all_reduce(output, op),
            (AllReduce, _) => group.all_reduce_into(input, output, op),
            (Reduce, InPlace) => group.reduce(output, op, root),
            (Reduce, _) => group.reduce_into(input, output, op, root),
            (Broadcast, _) => group.broadcast(output, root),
            (AllGather, InPlace) => group.all_gather_in_place(output),
            (AllGather, Uneven) => group.all_gather_uneven(input, output, recv_counts),
            (AllGather, _) => group.all_gather(input, output),
            (ReduceScatter, InPlace) => group.reduce_scatter_in_place(output, op),
            (ReduceScatter, Uneven) => group.reduce_scatter_uneven(input, output, send_counts, op),
            (ReduceScatter, _) => group.reduce_scatter(input, output, op),
            (AllToAll, Uneven) => group.all_to_all_uneven(input, send_counts, output, recv_counts),
            (AllToAll, _) => group.all_to_all(input, output),
            (Gather, Uneven) => group.gather_uneven(input, output, recv_counts, root),
            (Gather, _) => group.gather(input, output, root),
            (Scatter, Uneven) => group.scatter_uneven(input, output, send_counts, root),
            (Scatter, _) => group.scatter(input, output, root),
            (SendRecv, _) => group
                .batch((SendTo(input, next_rank(group)), RecvFrom(output, previous_rank(group)))),
            (Barrier, _) => group.barrier(),
        }
    }

    /// Makes the call through `start`, which takes the buffers, and waits to get them back.
    pub fn start_and_wait<B: CommBackend>(self, group: &ProcessGroup<B>) -> Result<Self> {
        let with_factor = self.handle_with_factor(group);
        let group = with_factor.as_ref().unwrap_or(group);
        let Self { input, output, .. } = self;
        let Layout { send_counts, recv_counts, .. } = &self.layout;
        let Workload { operation, form, reduction: op, root, .. } = self.workload;
        let start = group.start();
        let (input, output) = match (operation, form) {
            (AllReduce, InPlace) => (input, start.all_reduce(output, op)?.wait()?),
            (AllReduce, _) => start.all_reduce_into(input, output, op)?.wait()?,
            (Reduce, InPlace) => (input, start.reduce(output, op, root)?.wait()?),
            (Reduce, _) => start.reduce_into(input, output, op, root)?.wait()?,
            (Broadcast, _) => (input, start.broadcast(output, root)?.wait()?),
            (AllGather, InPlace) => (input, start.all_gather_in_place(output)?.wait()?),
            (AllGather, Uneven) => start.all_gather_uneven(input, output, recv_counts)?.wait()?,
            (AllGather, _) => start.all_gather(input, output)?.wait()?,
            (ReduceScatter, InPlace) => (input, start.reduce_scatter_in_place(output, op)?.wait()?),
            (ReduceScatter, Uneven) => {
                start.reduce_scatter_uneven(input, output, send_counts, op)?.wait()?
            }
            (ReduceScatter, _) => start.reduce_scatter(input, output, op)?.wait()?,
            (AllToAll, Uneven) => {
                start.all_to_all_uneven(input, send_counts, output, recv_counts)?.wait()?
            }
            (AllToAll, _) => start.all_to_all(input, output)?.wait()?,
            (Gather, Uneven) => start.gather_uneven(input, output, recv_counts, root)?.wait()?,
            (Gather, _) => start.gather(input, output, root)?.wait()?,
            (Scatter, Uneven) => start.scatter_uneven(input, output, send_counts, root)?.wait()?,
            (Scatter, _) => start.scatter(input, output, root)?.wait()?,
            (SendRecv, _) => {
                let (send, recv) = start
                    .batch((
                        SendTo(input, next_rank(group)),
                        RecvFrom(output, previous_rank(group)),
                    ))?
                    .wait()?;
                (send.0, recv.0)
            }
            (Barrier, _) => {
                start.barrier()?.wait()?;
                (input, output)
            }
        };
        Ok(Self { input, output, ..self })
    }

    /// Checks the buffers after one call. Returns the indices of the wrong elements of the output, and
    /// then the indices of the elements of the input that have changed.
    pub fn wrong<B: CommBackend>(&self, group: &ProcessGroup<B>) -> Result<[Vec<usize>; 2]> {
        // There is no `synchronize` here on purpose. The stream alone must order these copies after
        // the operation.
        let output = self.output.to_vec()?;
        let input = self.input.to_vec()?;
        group.check()?;
        Ok([
            self.pattern.differences(&self.layout.output_after, &output),
            self.pattern.differences(&self.layout.input, &input),
        ])
    }

    /// The indices of the wrong elements of the output, whatever has happened to the group since.
    pub(crate) fn wrong_outputs(&self) -> Result<Vec<usize>> {
        Ok(self.pattern.differences(&self.layout.output_after, &self.output.to_vec()?))
    }

    /// Says what the output holds at `index`, and what it should hold.
    pub(crate) fn describe_mismatch(&self, index: usize) -> Result<String> {
        let actual = self.pattern.format_element(&self.output.to_vec()?, index);
        let expected_bytes = self.pattern.bytes(&self.layout.output_after);
        let expected = self.pattern.format_element(&expected_bytes, index);
        Ok(format!("{actual}, not {expected}"))
    }

    /// Zeroes the output, so that repeating a reduction in place stays finite.
    pub fn zero_output(&mut self) -> Result<()> {
        self.output.write_bytes(&vec![0; self.output.len() * self.output.dtype().size()])
    }

    /// Puts the output back as it was prepared.
    pub fn reset(&mut self) -> Result<()> {
        self.output.write_bytes(&self.pattern.bytes(&self.layout.output_before))
    }
}

fn filled_buffer<B: CommBackend>(
    group: &ProcessGroup<B>,
    is_registered: bool,
    pattern: &Pattern,
    segments: &[Segment],
) -> Result<DeviceBuffer> {
    // The sum saturates and the buffer is allocated first, so that an absurd size gives an error.
    let len = segments.iter().map(|segment| segment.len).fold(0, usize::saturating_add);
    let mut buffer = if is_registered {
        group.alloc_dtype(pattern.dtype, len)?
    } else {
        DeviceBuffer::zeroed(group.device(), pattern.dtype, len)?
    };
    buffer.write_bytes(&pattern.bytes(segments))?;
    Ok(buffer)
}

fn next_rank<B: CommBackend>(group: &ProcessGroup<B>) -> usize {
    if group.rank() + 1 == group.size() { 0 } else { group.rank() + 1 }
}

fn previous_rank<B: CommBackend>(group: &ProcessGroup<B>) -> usize {
    if group.rank() == 0 { group.size() - 1 } else { group.rank() - 1 }
}
