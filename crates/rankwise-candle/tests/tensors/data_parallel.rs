//! Data-parallel training of `Var`s.

use candle_core::{DType, Module, Tensor, Var};
use candle_nn::{AdamW, Init, Linear, Optimizer, VarMap};
use rankwise::ErrorKind::{InvalidArgument, Mismatch};
use rankwise::ReduceOp::Avg;
use rankwise_candle::{DataParallel, Result, TensorGroup};
use rankwise_tests::assert_error;

use crate::{alone, group_result, synthetic};

on_each_device! { [2, 3]:
    training_follows_one_rank
    vars_are_matched_by_name
    other_names_or_shapes_are_a_mismatch
    an_empty_var_map_is_refused
    a_list_in_another_order_is_refused_if_its_values_show_that
}

fn constant(
    vars: &VarMap,
    name: &str,
    value: usize,
    dtype: DType,
    group: &TensorGroup,
) -> Result<Tensor> {
    Ok(vars.get((2, 2), name, Init::Const(value as f64), dtype, group.device())?)
}

fn first_value(tensor: &Tensor) -> Result<f32> {
    Ok(tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?[0])
}

fn vars_are_matched_by_name(group: &TensorGroup) -> Result<()> {
    let vars = VarMap::new();
    let mut weights = Vec::new();
    for index in 0..20 {
        let dtype = [DType::F32, DType::BF16, DType::F16, DType::F64][index % 4];
        weights.push(constant(
            &vars,
            &format!("w{index}"),
            index + 50 * group.rank(),
            dtype,
            group,
        )?);
    }
    let mut parallel = DataParallel::from_var_map(group, &vars)?;

    let mut terms = Vec::new();
    for (index, weight) in weights.iter().enumerate() {
        terms.push((weight.to_dtype(DType::F32)? * (index + 2 * group.rank()) as f64)?.sum_all()?);
    }
    let mut gradients = Tensor::stack(&terms, 0)?.sum_all()?.backward()?;
    parallel.average(&mut gradients)?;
    for (index, weight) in weights.iter().enumerate() {
        let gradient = gradients.get(weight).unwrap();
        assert_eq!(first_value(weight)?, index as f32);
        assert_eq!(gradient.dtype(), weight.dtype());
        assert!((first_value(gradient)? - (index + group.size() - 1) as f32).abs() < 1e-5);
    }
    Ok(group.group().destroy()?)
}

fn an_empty_var_map_is_refused(group: &TensorGroup) -> Result<()> {
    let result = group_result(DataParallel::from_var_map(group, &VarMap::new()));
    assert_error(result, InvalidArgument, "build the model first");
    Ok(group.group().destroy()?)
}

fn other_names_or_shapes_are_a_mismatch(group: &TensorGroup) -> Result<()> {
    let vars = VarMap::new();
    constant(&vars, "shared", 0, DType::F32, group)?;
    constant(&vars, if group.rank() == 1 { "odd" } else { "usual" }, 0, DType::F32, group)?;
    let result = group_result(DataParallel::from_var_map(group, &vars));
    assert_error(result, Mismatch, "rank 1 has odd [2, 2], and lacks usual [2, 2]");
    Ok(group.group().destroy()?)
}

#[expect(deprecated)]
fn a_list_in_another_order_is_refused_if_its_values_show_that(group: &TensorGroup) -> Result<()> {
    let mut vars =
        vec![Var::new(&[1_f32, 2.0], group.device())?, Var::new(&[3_f32, 4.0], group.device())?];
    DataParallel::new(group, vars.clone())?;
    if group.rank() == 1 {
        vars.reverse();
    }
    assert_error(group_result(DataParallel::new(group, vars.clone())), Mismatch, "from_var_map");
    assert_eq!(first_value(&vars[0])?, if group.rank() == 1 { 3.0 } else { 1.0 });

    let var = Var::new(&[group.rank() as f32], group.device())?;
    DataParallel::with_options(group, vec![var.clone()], |builder| builder.bucket_bytes(4))?;
    assert_eq!(first_value(&var)?, 0.0);
    Ok(group.group().destroy()?)
}

/// Trains a small regression, and returns the loss of each step. The ranks share one global batch, and
/// each accumulates the gradients of two halves of its part.
fn losses(group: &TensorGroup, seed: usize) -> Result<Vec<f32>> {
    let device = group.device();
    let var_map = VarMap::new();
    let mut vars = Vec::new();
    for (name, rows, columns) in [("hidden", 16, 8), ("output", 1, 16), ("unused", 3, 3)] {
        let var =
            Var::from_tensor(&(synthetic(rows, columns, 0.37 + seed as f64, device)? * 0.3)?)?;
        var_map.data().lock().unwrap().insert(name.into(), var.clone());
        vars.push(var);
    }
    let mut parallel = DataParallel::from_var_map_with_options(group, &var_map, |builder| {
        builder.bucket_bytes(64)
    })?;
    let [hidden, output] = [0, 1].map(|index| Linear::new(vars[index].as_tensor().clone(), None));
    let mut optimizer = AdamW::new_lr(vars, 0.02)?;

    let halves =
        synthetic(96, 8, 0.11, device)?.chunk(group.size(), 0)?[group.rank()].chunk(2, 0)?;
    let loss = |inputs: &Tensor| {
        (output.forward(&hidden.forward(inputs)?.tanh()?)? - inputs.sum_keepdim(1)?.sin()?)?
            .sqr()?
            .mean_all()?
            / 2.0
    };
    let step = |_| {
        let (first, second) = (loss(&halves[0])?, loss(&halves[1])?);
        parallel.accumulate(&first.backward()?)?;
        let mut gradients = second.backward()?;
        parallel.average(&mut gradients)?;
        optimizer.step(&gradients)?;
        Ok(group.all_reduce(&(first + second)?, Avg)?.to_scalar()?)
    };
    (0..60).map(step).collect()
}

fn training_follows_one_rank(group: &TensorGroup) -> Result<()> {
    // Each rank starts from other weights, until it gets those of rank 0.
    let together = losses(group, group.rank())?;
    let alone = losses(&alone(group.device())?, 0)?;
    let gap = together.iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    eprintln!(
        "the loss fell from {} to {}, within {gap:e} of one rank's",
        together[0], together[59]
    );
    assert!(gap < 1e-4 && together[59] < together[0] / 2.0);
    Ok(group.group().destroy()?)
}
