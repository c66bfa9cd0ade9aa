//! Tests of the tensor collectives. They run on the CPU, and with the `cuda` feature also on NCCL.

use candle_core::{DType, Device, IndexOp, Module, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer};
use rankwise::ReduceOp::{Avg, Max, Sum};
use rankwise::{ErrorKind, ProcessGroup};
use rankwise_candle::{DataParallel, Error, Result, TensorGroup, group_device};
use rankwise_tests::Ranks;

/// Makes a test on the CPU and a test on NCCL out of each function that is named.
macro_rules! on_each_device {
    ($($name:ident)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn on_the_cpu() {
                Ranks::processes(&[2, 3]).run(|| $name(&TensorGroup::from_env(&Device::Cpu).unwrap()).unwrap());
            }

            #[test]
            #[ignore = "needs a GPU, and the cuda feature"]
            fn on_nccl() {
                Ranks::sharing_a_gpu(&[2]).run(|| $name(&TensorGroup::from_env(&Device::new_cuda(0).unwrap()).unwrap()).unwrap());
            }
        }
    )*};
}

on_each_device! {
    offsets_and_strides_are_honoured
    gradients_are_those_of_the_sum_of_all_losses
    started_work_has_storage_of_its_own
    a_mismatch_names_the_models_line
    training_follows_one_rank
}

/// A tensor whose values differ for each rank.
fn input_for_rank(rank: usize, shape: (usize, usize, usize), device: &Device) -> Result<Tensor> {
    let len = (shape.0 * shape.1 * shape.2) as f32;
    Ok((Tensor::arange(0.0, len, device)?.reshape(shape)? + (100 * rank) as f64)?)
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor) {
    let values = |tensor: &Tensor| tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
    assert_eq!(
        (actual.dims(), values(actual).unwrap()),
        (expected.dims(), values(expected).unwrap())
    );
}

fn offsets_and_strides_are_honoured(group: &TensorGroup) -> Result<()> {
    let rank = group.rank();
    let size = group.size();
    let views: [fn(Tensor) -> candle_core::Result<Tensor>; 4] = [
        |whole| whole.i(6..),
        |whole| whole.i((.., 6..))?.transpose(0, 2),
        |whole| whole.i(3)?.broadcast_left(6),
        |whole| whole.i(..6)?.to_dtype(DType::I64),
    ];
    for view in views {
        let all = (0..size)
            .map(|rank| Ok(view(input_for_rank(rank, (12, 12, 6), group.device())?)?))
            .collect::<Result<Vec<_>>>()?;
        let own = &all[rank];
        let sum = Tensor::stack(&all, 0)?.sum(0)?;
        assert_same(&group.all_reduce(own, Sum)?, &sum);
        assert_same(&group.start_all_reduce(own, Sum)?.wait()?, &sum);
        assert_same(&group.broadcast(own, 1)?, &all[1]);
        for dim in 0..3 {
            assert_same(&group.all_gather(own, dim)?, &Tensor::cat(&all, dim)?);
            assert_same(&group.reduce_scatter(own, dim, Sum)?, &sum.chunk(size, dim)?[rank]);
        }
        let parts: Vec<_> =
            all.iter().map(|tensor| tensor.chunk(size, 0).unwrap()[rank].clone()).collect();
        assert_same(&group.all_to_all(own)?, &Tensor::cat(&parts, 0)?);
        match rank {
            0 => group.send(own, 1)?,
            1 => assert_same(&group.recv(own.shape(), own.dtype(), 0)?, &all[0]),
            _ => {}
        }
    }
    assert!(group.reduce_scatter(&Tensor::zeros(7, DType::F32, group.device())?, 0, Sum).is_err());
    Ok(group.group().destroy()?)
}

fn gradients_are_those_of_the_sum_of_all_losses(group: &TensorGroup) -> Result<()> {
    let rank = group.rank();
    let size = group.size();
    let device = group.device();
    type Collective = fn(&TensorGroup, &Tensor) -> Result<Tensor>;
    type Reference = fn(&[Tensor], usize) -> candle_core::Result<Tensor>;
    let cases: [(Collective, Reference); 3] = [
        (|group, x| group.all_reduce(x, Sum), |all, _| Tensor::stack(all, 0)?.sum(0)),
        (|group, x| group.all_gather(x, 1), |all, _| Tensor::cat(all, 1)),
        (
            |group, x| group.reduce_scatter(x, 2, Sum),
            |all, rank| Ok(Tensor::stack(all, 0)?.sum(0)?.chunk(all.len(), 2)?[rank].clone()),
        ),
    ];
    let loss = |result: Tensor, rank| {
        Ok::<_, Error>((&result * input_for_rank(rank, result.dims3()?, device)?)?.sum_all()?)
    };
    for (collective, reference) in cases {
        let all = (0..size)
            .map(|rank| {
                Ok(Var::from_tensor(&input_for_rank(rank, (2, 3, 6), device)?)?.into_inner())
            })
            .collect::<Result<Vec<_>>>()?;
        let losses =
            (0..size).map(|rank| loss(reference(&all, rank)?, rank)).collect::<Result<Vec<_>>>()?;
        let expected = Tensor::stack(&losses, 0)?.sum_all()?.backward()?;
        let actual = loss(collective(group, &all[rank])?, rank)?.backward()?;
        assert_same(actual.get(&all[rank]).unwrap(), expected.get(&all[rank]).unwrap());
    }
    let refusal =
        group.all_reduce(Var::new(1.0_f32, device)?.as_tensor(), Max)?.backward().unwrap_err();
    assert!(refusal.to_string().contains("not differentiable"), "{refusal}");
    Ok(group.group().destroy()?)
}

fn started_work_has_storage_of_its_own(group: &TensorGroup) -> Result<()> {
    let var = Var::ones(1 << 20, DType::F32, group.device())?;
    if group.rank() == 1 {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    let work = group.start_all_reduce(&var, Sum)?;
    var.set(&var.zeros_like()?)?;
    let sum = work.stream_wait(group.group().device())?;
    assert_same(&sum.min(0)?, &Tensor::new(group.size() as f32, group.device())?);
    assert_same(&var.max(0)?, &Tensor::new(0_f32, group.device())?);
    Ok(group.group().destroy()?)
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
    let error = rankwise_tests::assert_error(
        group.group().destroy(),
        ErrorKind::Mismatch,
        &format!("tests/tensors.rs:{line}"),
    );
    assert!(!error.message().contains("src/"), "{error}");
    Ok(())
}

/// Trains a small regression, and returns the loss of each step. The ranks share one global batch, and
/// each accumulates the gradients of two halves of its part.
fn losses(group: &TensorGroup, seed: usize) -> Result<Vec<f32>> {
    let device = group.device();
    let synthetic_data = |rows: usize, columns: usize, frequency: f64| {
        (Tensor::arange(0.0, (rows * columns) as f32, device)?.sqr()? * frequency)?
            .sin()?
            .reshape((rows, columns))
    };
    let vars = [(16, 8), (1, 16), (3, 3)].map(|(rows, columns)| {
        Var::from_tensor(&(synthetic_data(rows, columns, 0.37 + seed as f64)? * 0.3)?)
            .map_err(Error::from)
    });
    let vars = vars.into_iter().collect::<Result<Vec<_>>>()?;
    let mut parallel =
        DataParallel::with_options(group, vars.clone(), |builder| builder.bucket_bytes(64))?;
    let [hidden, output] = [0, 1].map(|index| Linear::new(vars[index].as_tensor().clone(), None));
    let mut optimizer = AdamW::new_lr(vars, 0.02)?;

    let halves = synthetic_data(96, 8, 0.11)?.chunk(group.size(), 0)?[group.rank()].chunk(2, 0)?;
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
    let solo = ProcessGroup::builder(group_device(group.device())?).build()?;
    let alone = losses(&TensorGroup::new(solo, group.device())?, 0)?;
    let gap = together.iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    eprintln!(
        "the loss fell from {} to {}, within {gap:e} of one rank's",
        together[0], together[59]
    );
    assert!(gap < 1e-4 && together[59] < together[0] / 2.0);
    Ok(group.group().destroy()?)
}
