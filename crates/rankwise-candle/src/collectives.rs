//! What each collective does with tensors: how it arranges them, and what its backward pass is.
//!
//! Every function takes a handle that has the application's source line, and keeps it for the backward pass.

use candle_core::{Shape, Tensor};
use rankwise::{CommBackend, ProcessGroup, ReduceOp};

use crate::autograd::{Backward, ForwardCall};
use crate::call::{Call, Finish};
use crate::error::{Result, invalid_argument};
use crate::label::Label;
use crate::launch::{Collective, Launch, Operation};
use crate::packed::{cannot_rearrange, is_packed, stored_len};
use crate::storage::{Output, contiguous};

/// Whose losses a gradient is that of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Loss {
    /// The sum of all ranks' losses, so the backward pass is a collective too.
    Summed,
    /// One loss that all ranks compute alike, so each has the result's whole gradient already.
    Replicated,
}

pub(crate) fn all_reduce<B: CommBackend>(
    group: &ProcessGroup<B>,
    tensor: &Tensor,
    op: ReduceOp,
    loss: Loss,
) -> Result<Call> {
    check_reducible(tensor)?;
    let label = Label::of_tensor(tensor.dims(), tensor.dtype());
    let backward = Backward::new(group, tensor, move |group, gradient| {
        check_differentiable(group, op)?;
        match loss {
            Loss::Summed => all_reduce(group, gradient, op, loss)?.run(group),
            Loss::Replicated => Ok(gradient.clone()),
        }
    });
    Ok(Call::new(Collective::AllReduce { op }, tensor, Output::like(tensor)?, label)?
        .with_backward(backward))
}

pub(crate) fn all_gather<B: CommBackend>(
    group: &ProcessGroup<B>,
    tensor: &Tensor,
    dim: usize,
) -> Result<Call> {
    let size = group.size();
    let Around { outer, inner } = Around::new(tensor.dims(), dim);
    if is_packed(tensor.dtype()) && outer > 1 {
        return Err(cannot_rearrange(tensor.dtype()).into());
    }
    let mut result_shape = tensor.dims().to_vec();
    result_shape[dim] *= size;
    let label = Label::of_tensor(tensor.dims(), tensor.dtype());

    // The collective stacks the ranks' tensors along a new first dimension.
    let output = Output::new([&[size], tensor.dims()].concat(), tensor.dtype(), tensor.device())?;
    let backward = Backward::new(group, tensor, |group, gradient| {
        Ok(reduce_scatter(group, gradient, 0, ReduceOp::Sum)?.run(group)?.squeeze(0)?)
    });
    let call = Call::new(Collective::AllGather, tensor, output, label)?.with_backward(backward);
    // That dimension is then moved to just before `dim`, and merged with it.
    Ok(call.rearranged(move |stacked| {
        contiguous(&stacked.reshape((size, outer, inner))?.transpose(0, 1)?)?.reshape(result_shape)
    }))
}

pub(crate) fn all_gather_uneven<B: CommBackend>(
    group: &ProcessGroup<B>,
    tensor: &Tensor,
    dim: usize,
    counts: &[usize],
    loss: Loss,
) -> Result<Call> {
    let rank = group.rank();
    let total = checked_total("counts", counts, group.size())?;
    if tensor.dims()[dim] != counts[rank] {
        let dims = tensor.dims();
        return Err(invalid_argument(format!(
            "the counts {counts:?} give rank {rank} {} along dimension {dim}, but its tensor is {dims:?}",
            counts[rank]
        ))
        .into());
    }
    if is_packed(tensor.dtype()) && dim > 0 {
        return Err(cannot_rearrange(tensor.dtype()).into());
    }

    // The collective needs each rank's part to be contiguous, so `dim` becomes the first dimension.
    let rows = tensor.transpose(0, dim)?;
    let output = output_of_rows(&rows, total)?;
    let collective = Collective::AllGatherUneven { counts: stored_counts(&rows, counts)? };
    let counts = counts.to_vec();
    let backward = Backward::new(group, &rows, move |group, gradient| match loss {
        Loss::Summed => sum_own_rows(group, gradient, &counts),
        Loss::Replicated => Ok(gradient.narrow(0, counts[..rank].iter().sum(), counts[rank])?),
    });
    let label = label_of_rows(&rows).along(tensor.dims(), dim);
    let call = Call::new(collective, &rows, output, label)?.with_backward(backward);
    Ok(call.rearranged(move |all_rows| contiguous(&all_rows.transpose(0, dim)?)))
}

/// This rank's rows of the sum of all ranks' `rows`, of which rank `r` has `counts[r]`.
fn sum_own_rows(
    group: &ProcessGroup<impl CommBackend>,
    rows: &Tensor,
    counts: &[usize],
) -> Result<Tensor> {
    let output = output_of_rows(rows, counts[group.rank()])?;
    let counts = stored_counts(rows, counts)?;
    let collective = Collective::ReduceScatterUneven { counts, op: ReduceOp::Sum };
    Call::new(collective, rows, output, label_of_rows(rows))?.run(group)
}

pub(crate) fn reduce_scatter<B: CommBackend>(
    group: &ProcessGroup<B>,
    tensor: &Tensor,
    dim: usize,
    op: ReduceOp,
) -> Result<Call> {
    let size = group.size();
    check_reducible(tensor)?;
    check_divisible(tensor, dim, size)?;
    let mut part_shape = tensor.dims().to_vec();
    part_shape[dim] /= size;
    let Around { outer, inner } = Around::new(&part_shape, dim);
    let output = Output::new(part_shape, tensor.dtype(), tensor.device())?;
    let label = Label::of_tensor(tensor.dims(), tensor.dtype()).along(tensor.dims(), dim);

    // The collective needs each rank's part to be contiguous, so the ranks become the first dimension.
    let by_rank = contiguous(tensor)?.reshape((outer, size, inner))?.transpose(0, 1)?;
    let backward = Backward::new(group, tensor, move |group, gradient| {
        check_differentiable(group, op)?;
        let factor = if op == ReduceOp::Avg { 1.0 / size as f64 } else { 1.0 };
        all_gather(group, &(gradient * factor)?, dim)?.run(group)
    });
    Ok(Call::new(Collective::ReduceScatter { op }, &by_rank, output, label)?
        .with_backward(backward))
}

pub(crate) fn all_to_all<B: CommBackend>(group: &ProcessGroup<B>, tensor: &Tensor) -> Result<Call> {
    // This fails for a scalar, which has no first dimension.
    tensor.dim(0)?;
    check_divisible(tensor, 0, group.size())?;
    let label = Label::of_tensor(tensor.dims(), tensor.dtype());
    let backward =
        Backward::new(group, tensor, |group, gradient| all_to_all(group, gradient)?.run(group));
    Ok(Call::new(Collective::AllToAll, tensor, Output::like(tensor)?, label)?
        .with_backward(backward))
}

pub(crate) fn all_to_all_uneven<B: CommBackend>(
    group: &ProcessGroup<B>,
    rows: &Tensor,
    input_counts: &[usize],
    output_counts: &[usize],
) -> Result<Call> {
    let row_count = rows.dim(0)?;
    if checked_total("input counts", input_counts, group.size())? != row_count {
        return Err(invalid_argument(format!(
            "the input counts {input_counts:?} do not add up to the tensor's {row_count} rows"
        ))
        .into());
    }
    let output =
        output_of_rows(rows, checked_total("output counts", output_counts, group.size())?)?;
    let collective = Collective::AllToAllUneven {
        input_counts: stored_counts(rows, input_counts)?,
        output_counts: stored_counts(rows, output_counts)?,
    };
    let sent = input_counts.to_vec();
    let received = output_counts.to_vec();
    let backward = Backward::new(group, rows, move |group, gradient| {
        all_to_all_uneven(group, gradient, &received, &sent)?.run(group)
    });
    Ok(Call::new(collective, rows, output, label_of_rows(rows))?.with_backward(backward))
}

pub(crate) fn broadcast(
    group: &ProcessGroup<impl CommBackend>,
    tensor: &Tensor,
    root: usize,
) -> Result<Call> {
    let output =
        if group.rank() == root { Output::copy_of(tensor)? } else { Output::like(tensor)? };
    let label = Label::of_tensor(tensor.dims(), tensor.dtype());
    let launch = Launch { operation: Operation::Broadcast { root }, output, label };
    Ok(Call { launch, finish: Finish::default() })
}

/// Returns `tensor` as it is. Its gradient is summed over the ranks.
pub(crate) fn all_reduce_backward<B: CommBackend>(
    group: &ProcessGroup<B>,
    tensor: &Tensor,
) -> Result<Tensor> {
    let backward = Backward::new(group, tensor, |group, gradient| {
        all_reduce(group, gradient, ReduceOp::Sum, Loss::Summed)?.run(group)
    });
    let call = ForwardCall::Identity {
        after: group.__issued_collectives(),
        step: group.__next_local_step(),
    };
    // candle gives each node of its graph a storage of its own, which inference can do without.
    if !tensor.track_op() {
        return Ok(tensor.clone());
    }
    backward.attach_to(Output::copy_of(tensor)?, call)
}

/// The numbers of elements on either side of the start of a dimension.
struct Around {
    outer: usize,
    /// It includes the dimension itself.
    inner: usize,
}

impl Around {
    fn new(dims: &[usize], dim: usize) -> Self {
        Self { outer: dims[..dim].iter().product(), inner: dims[dim..].iter().product() }
    }
}

/// An output for `count` rows like those of `rows`.
fn output_of_rows(rows: &Tensor, count: usize) -> Result<Output> {
    let shape = Shape::from([&[count], &rows.dims()[1..]].concat());
    Output::new(shape, rows.dtype(), rows.device())
}

fn label_of_rows(rows: &Tensor) -> Label {
    Label::of_rows(&rows.dims()[1..], rows.dtype())
}

/// Turns counts of rows into counts of a buffer's elements.
fn stored_counts(rows: &Tensor, counts: &[usize]) -> Result<Vec<usize>> {
    let row_len: usize = rows.dims()[1..].iter().product();
    counts.iter().map(|count| stored_len(rows.dtype(), count.saturating_mul(row_len))).collect()
}

/// The sum of `counts`, which must have an entry for each rank.
fn checked_total(name: &str, counts: &[usize], ranks: usize) -> Result<usize> {
    if counts.len() != ranks {
        let message = format!("the {name} {counts:?} need one entry for each of {ranks} ranks");
        return Err(invalid_argument(message).into());
    }
    Ok(counts.iter().copied().fold(0, usize::saturating_add))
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

pub(crate) fn check_reducible(tensor: &Tensor) -> Result<()> {
    if !is_packed(tensor.dtype()) {
        return Ok(());
    }
    let name = tensor.dtype().as_str();
    Err(invalid_argument(format!("a {name} tensor can be moved, but not reduced")).into())
}

fn check_differentiable(group: &ProcessGroup<impl CommBackend>, op: ReduceOp) -> Result<()> {
    if matches!(op, ReduceOp::Sum | ReduceOp::Avg) {
        return Ok(());
    }
    let message = format!("a reduction by {op} is not differentiable; detach its result");
    Err(group.__add_context("backward of the call", invalid_argument(message)).into())
}
