//! Calls that differ between ranks in a way that a buffer's type and length do not show.

use candle_core::{Context, DType, Tensor, Var};
use rankwise::ErrorKind::{InvalidArgument, Mismatch};
use rankwise::ProcessGroup;
use rankwise::ReduceOp::{Avg, Max, Sum};
use rankwise_candle::{
    Checkpoint, ColumnParallelLinear, Result, RowParallelLinear, TensorGroup, find_group_error,
};
use rankwise_tests::assert_error;

use crate::{assert_same, group_result};

on_each_device! { [2, 3]:
    a_mismatch_names_the_models_line
}

on_each_device! { [2]:
    backward_passes_in_one_order_give_the_right_gradients
    backward_passes_that_cross_name_both_lines
    identity_operators_that_cross_are_a_mismatch_too
    layers_in_different_orders_are_a_mismatch
    layers_of_different_checkpoints_are_a_mismatch
    a_bad_argument_names_its_call_and_line
    every_collective_compares_shapes
    dimensions_of_size_one_and_plain_buffers_match
    the_applications_checked_label_still_counts
    the_error_survives_candles_wrappers
}

fn a_mismatch_names_the_models_line(group: &TensorGroup) -> Result<()> {
    let var = Var::ones(4, DType::F32, group.device())?;
    // The call and `line!()` have to be on one line.
    let (gathered, line) = (group.all_gather(&var, 0)?, line!());
    // Rank 0 makes the collective of its backward pass, while the others make a different one.
    if group.rank() == 0 {
        drop(gathered.sum_all()?.backward());
    } else {
        drop(group.all_reduce(&var, Avg));
    }
    let error = assert_error(
        group.group().destroy(),
        Mismatch,
        &format!("tests/tensors/mismatches.rs:{line}"),
    );
    assert!(!error.message().contains("src/"), "{error}");
    Ok(())
}

struct TwoLosses {
    shards: [Var; 2],
    /// With two ranks, their gradients are 2 and 200.
    losses: [Tensor; 2],
    lines: [u32; 2],
}

fn two_losses(group: &TensorGroup) -> Result<TwoLosses> {
    let shards =
        [Var::ones(4, DType::F32, group.device())?, Var::ones(4, DType::F32, group.device())?];
    // The numbers must not start again in a second wrapper of the same group.
    let wrapped_again = TensorGroup::new(group.group().clone(), group.device())?;
    let (a, first_line) = (group.all_gather(&shards[0], 0)?, line!());
    let (b, second_line) = (wrapped_again.all_gather(&shards[1], 0)?, line!());
    let losses = [a.sum_all()?, (b.sum_all()? * 100.0)?];
    Ok(TwoLosses { shards, losses, lines: [first_line, second_line] })
}

fn backward_passes_in_one_order_give_the_right_gradients(group: &TensorGroup) -> Result<()> {
    let TwoLosses { shards, losses: [a, b], .. } = two_losses(group)?;
    for loss in [(&a + &b)?, (&b + &a)?] {
        let gradients = loss.backward()?;
        assert_eq!(gradients.get(&shards[0]).unwrap().to_vec1::<f32>()?, [2.0; 4]);
        assert_eq!(gradients.get(&shards[1]).unwrap().to_vec1::<f32>()?, [200.0; 4]);
    }
    Ok(group.group().destroy()?)
}

/// The group's error after `result`. On a GPU the call itself may succeed, since it only queues work.
#[track_caller]
fn assert_mismatch<T>(group: &TensorGroup, result: Result<T>, text: &str) -> rankwise::Error {
    let result = group_result(result).map(drop);
    assert!(result.is_err() || !group.device().is_cpu(), "the call went through");
    assert_error(result.and(group.group().destroy()), Mismatch, text)
}

fn backward_passes_that_cross_name_both_lines(group: &TensorGroup) -> Result<()> {
    let TwoLosses { losses: [a, b], lines, .. } = two_losses(group)?;
    let loss = if group.rank() == 0 { (a + b)? } else { (b + a)? };
    let error = assert_mismatch(group, loss.backward().map_err(Into::into), "backward of call 2");
    for line in lines {
        assert!(error.message().contains(&format!("mismatches.rs:{line}")), "{error}");
    }
    Ok(())
}

fn identity_operators_that_cross_are_a_mismatch_too(group: &TensorGroup) -> Result<()> {
    let var = Var::ones(4, DType::F32, group.device())?;
    let a = group.all_reduce_backward(&var)?.sum_all()?;
    let b = group.all_reduce_backward(&var)?.sum_all()?;
    let loss = if group.rank() == 0 { (a + b)? } else { (b + a)? };
    assert_mismatch(
        group,
        loss.backward().map_err(Into::into),
        "backward of identity 2 after call 0",
    );
    Ok(())
}

fn layers_in_different_orders_are_a_mismatch(group: &TensorGroup) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let weight = Tensor::ones((2, 2), DType::F32, group.device())?;
    candle_core::safetensors::save(
        &[("q.weight", weight.clone()), ("k.weight", weight)].into(),
        file.path(),
    )?;
    let checkpoint = Checkpoint::open(&[file.path()], DType::F32, group.device())?;
    let mut losses = Vec::new();
    for name in [["q", "k"], ["k", "q"]][group.rank()] {
        let layer = ColumnParallelLinear::load(group, &checkpoint, name, 1)?;
        losses.push(Var::ones((1, 2), DType::F32, group.device())?.apply(&layer)?.sum_all()?);
    }
    let result = (&losses[0] + &losses[1])?.backward();
    assert_mismatch(group, result.map_err(Into::into), "q [2, 2], backward of identity");
    Ok(())
}

fn layers_of_different_checkpoints_are_a_mismatch(group: &TensorGroup) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let own_inputs = [2, 3][group.rank()];
    let weight = Tensor::ones((2, 2 * own_inputs), DType::F32, group.device())?;
    weight.save_safetensors("down.weight", file.path())?;
    let checkpoint = Checkpoint::open(&[file.path()], DType::F32, group.device())?;
    let layer = RowParallelLinear::load(group, &checkpoint, "down", 1)?;
    let result = Tensor::ones((1, own_inputs), DType::F32, group.device())?.apply(&layer);
    assert_mismatch(group, result.map_err(Into::into), "down [2, 6]");
    Ok(())
}

fn a_bad_argument_names_its_call_and_line(group: &TensorGroup) -> Result<()> {
    let x = Var::ones((3, 2), DType::F32, group.device())?;
    let coalesced = group.coalesce(|calls| {
        calls.all_reduce(&x, Sum);
        calls.all_to_all(&x);
        calls.reduce_scatter(&x, 0, Sum);
    });
    let backward = group.all_reduce(&x, Max)?.sum_all()?.backward();
    let cases = [
        (group.reduce_scatter(&x, 0, Sum).map(drop), "reduce_scatter"),
        (group.start().all_to_all(&x).map(drop), "all_to_all"),
        (coalesced.map(drop), "call 2 of coalesce"),
        (backward.map(drop).map_err(Into::into), "backward of the call"),
    ];
    for (result, method) in cases {
        assert_error(group_result(result), InvalidArgument, &format!("{method} at {}:", file!()));
    }
    Ok(group.group().destroy()?)
}

/// Another group of the same ranks, which can fail by itself.
fn fresh(group: &TensorGroup) -> Result<TensorGroup> {
    TensorGroup::new(ProcessGroup::from_env(group.group().device().clone())?, group.device())
}

fn every_collective_compares_shapes(group: &TensorGroup) -> Result<()> {
    type Call = fn(&TensorGroup, &Tensor) -> Result<()>;
    let calls: [Call; 7] = [
        |group, x| group.all_reduce(x, Sum).map(drop),
        |group, x| group.all_gather(x, 0).map(drop),
        |group, x| group.reduce_scatter(x, 0, Sum).map(drop),
        |group, x| group.all_to_all(x).map(drop),
        |group, x| group.broadcast(x, 0).map(drop),
        |group, x| Ok(group.start_all_reduce(x, Sum)?.wait().map(drop)?),
        |group, x| group.coalesce(|calls| calls.all_reduce(x, Sum)).map(drop),
    ];
    let x = Tensor::ones([(2, 4), (4, 2)][group.rank()], DType::F32, group.device())?;
    for call in calls {
        let group = fresh(group)?;
        assert_mismatch(&group, call(&group, &x), "shape [4, 2]");
    }

    let other = fresh(group)?;
    let half = [x.dim(0)? / 2; 2];
    let error =
        assert_mismatch(&other, other.all_to_all_uneven(&x, &half, &half), "rows of shape [2]");
    assert!(!error.message().contains("list of counts"), "{error}");
    let other = fresh(group)?;
    let square = Tensor::ones((2, 2), DType::F32, group.device())?;
    assert_mismatch(&other, other.reduce_scatter(&square, group.rank(), Sum), "along dimension 1");
    let other = fresh(group)?;
    assert_mismatch(
        &other,
        other.all_gather_uneven(&square, group.rank(), &[2, 2]),
        "along dimension 1",
    );

    // A receiver chooses its shape.
    if group.rank() == 0 {
        group.send(&x, 1)?;
    } else {
        assert_same(&group.recv(8, DType::F32, 0)?, &x.flatten_all()?);
    }
    Ok(group.group().destroy()?)
}

fn dimensions_of_size_one_and_plain_buffers_match(group: &TensorGroup) -> Result<()> {
    let x = Tensor::ones([(1, 2, 3), (2, 3, 1)][group.rank()], DType::F32, group.device())?;
    assert_same(&group.all_reduce(&x, Sum)?, &(&x * 2.0)?);
    if group.rank() == 0 {
        group.all_reduce(&x.flatten_all()?, Sum)?;
    } else {
        let mut plain = rankwise::DeviceBuffer::from_slice(group.group().device(), &[1.0_f32; 6])?;
        group.group().all_reduce(&mut plain, Sum)?;
    }
    // The ranks still agree on the numbers of later calls.
    let var = Var::ones(2, DType::F32, group.device())?;
    let gradients =
        group.all_reduce(&group.all_reduce_backward(&var)?, Sum)?.sum_all()?.backward()?;
    assert_eq!(gradients.get(&var).unwrap().to_vec1::<f32>()?, [4.0; 2]);
    Ok(group.group().destroy()?)
}

fn the_applications_checked_label_still_counts(group: &TensorGroup) -> Result<()> {
    let labelled = group.group().with_checked_label(["loss", "norm"][group.rank()]);
    let x = Tensor::ones((2, 3), DType::F32, group.device())?;
    let result = TensorGroup::new(labelled, group.device())?.all_reduce(&x, Sum);
    assert_mismatch(group, result, "norm, shape [2, 3]");
    Ok(())
}

fn the_error_survives_candles_wrappers(group: &TensorGroup) -> Result<()> {
    let x = Tensor::ones(2, DType::F32, group.device())?;
    let in_candle = || -> candle_core::Result<Tensor> { Ok(group.broadcast(&x, 9)?) };
    assert!(in_candle().unwrap_err().to_string().contains("root 9 is out of range"));
    let errors: [Box<dyn std::error::Error>; 5] = [
        in_candle().unwrap_err().into(),
        in_candle().unwrap_err().context("layer 3").with_path("model").into(),
        in_candle().context("layer 3").unwrap_err().into(),
        group.broadcast(&x, 9).context("layer 3").unwrap_err().into(),
        rankwise_candle::Error::from(in_candle().unwrap_err().context("layer 3")).into(),
    ];
    for error in errors {
        assert_eq!(
            find_group_error(&*error).map(rankwise::Error::kind),
            Some(InvalidArgument),
            "{error}"
        );
    }
    assert!(find_group_error(&x.squeeze(7).unwrap_err()).is_none());
    Ok(group.group().destroy()?)
}
