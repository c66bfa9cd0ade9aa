//! Each collective's result and gradient, in its blocking, started and coalesced forms.

use candle_core::{DType, IndexOp, Tensor, Var};
use rankwise::ErrorKind::InvalidArgument;
use rankwise::ReduceOp::{Avg, Max, Sum};
use rankwise_candle::{Result, TensorGroup};
use rankwise_tests::assert_error;

use crate::{assert_same, group_result, input_for_rank};

on_each_device! { [2, 3]:
    offsets_and_strides_are_honoured
    gradients_are_those_of_the_sum_of_all_losses
    started_work_has_storage_of_its_own
    many_tensors_go_in_one_launch
    bad_arguments_change_nothing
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

/// Rank `r` keeps this many of a dimension's 6 indices in an uneven gather. The last rank of three has none.
const KEPT: [usize; 3] = [5, 2, 0];

/// In an uneven all-to-all, how many rows one rank sends to another.
fn routed(from: usize, to: usize) -> usize {
    (2 * from + to + 1) % 3
}

fn routed_counts(group: &TensorGroup) -> [Vec<usize>; 2] {
    let peers = 0..group.size();
    [
        peers.clone().map(|to| routed(group.rank(), to)).collect(),
        peers.map(|from| routed(from, group.rank())).collect(),
    ]
}

fn routed_rows(group: &TensorGroup, x: &Tensor) -> Result<Tensor> {
    Ok(x.narrow(0, 0, routed_counts(group)[0].iter().sum())?)
}

type Collective = fn(&TensorGroup, &Tensor) -> Result<Tensor>;

struct Case {
    blocking: Collective,
    started: Collective,
    coalesced: Collective,
    /// What a rank should get from all ranks' inputs.
    reference: fn(&[Tensor], usize) -> candle_core::Result<Tensor>,
}

/// The three forms of one method. The arguments may use `$group` and the input `$x`.
macro_rules! case {
    (|$group:ident, $x:ident| $method:ident($input:expr $(, $argument:expr)*), $reference:expr) => {
        Case {
            blocking: |$group, $x| $group.$method($input $(, $argument)*),
            started: |$group, $x| $group.start().$method($input $(, $argument)*)?.wait(),
            coalesced: |$group, $x| {
                let input = Tensor::clone($input);
                Ok($group.coalesce(|calls| calls.$method(&input $(, $argument)*))?.remove(0))
            },
            reference: $reference,
        }
    };
}

fn cases() -> [Case; 7] {
    fn sum(all: &[Tensor]) -> candle_core::Result<Tensor> {
        Tensor::stack(all, 0)?.sum(0)
    }
    fn gathered_unevenly(all: &[Tensor], dim: usize) -> candle_core::Result<Tensor> {
        let kept =
            all.iter().zip(KEPT).filter(|&(_, len)| len > 0).map(|(x, len)| x.narrow(dim, 0, len));
        Tensor::cat(&kept.collect::<candle_core::Result<Vec<_>>>()?, dim)
    }
    [
        case!(|group, x| all_reduce(x, Sum), |all, _| sum(all)),
        case!(|group, x| all_gather(x, 1), |all, _| Tensor::cat(all, 1)),
        case!(|group, x| reduce_scatter(x, 2, Sum), |all, rank| Ok(sum(all)?
            .chunk(all.len(), 2)?
            .remove(rank))),
        case!(|group, x| all_to_all(x), |all, rank| {
            let parts: Vec<_> =
                all.iter().map(|x| x.chunk(all.len(), 0).unwrap().remove(rank)).collect();
            Tensor::cat(&parts, 0)
        }),
        case!(
            |group, x| all_gather_uneven(
                &x.narrow(0, 0, KEPT[group.rank()])?,
                0,
                &KEPT[..group.size()]
            ),
            |all, _| gathered_unevenly(all, 0)
        ),
        case!(
            |group, x| all_gather_uneven(
                &x.narrow(2, 0, KEPT[group.rank()])?,
                2,
                &KEPT[..group.size()]
            ),
            |all, _| gathered_unevenly(all, 2)
        ),
        case!(
            |group, x| all_to_all_uneven(
                &routed_rows(group, x)?,
                &routed_counts(group)[0],
                &routed_counts(group)[1]
            ),
            |all, rank| {
                let mut parts = Vec::new();
                for (from, x) in all.iter().enumerate().filter(|&(from, _)| routed(from, rank) > 0)
                {
                    parts.push(x.narrow(
                        0,
                        (0..rank).map(|to| routed(from, to)).sum(),
                        routed(from, rank),
                    )?);
                }
                Tensor::cat(&parts, 0)
            }
        ),
    ]
}

fn gradients_are_those_of_the_sum_of_all_losses(group: &TensorGroup) -> Result<()> {
    let rank = group.rank();
    let device = group.device();
    let loss = |result: Tensor, rank| -> Result<Tensor> {
        Ok((&result * input_for_rank(rank, result.dims3()?, device)?)?.sum_all()?)
    };
    let mut all = Vec::new();
    for rank in 0..group.size() {
        all.push(Var::from_tensor(&input_for_rank(rank, (6, 3, 6), device)?)?.into_inner());
    }
    let own = &all[rank];
    for Case { blocking, started, coalesced, reference } in cases() {
        let mut losses = Vec::new();
        for rank in 0..group.size() {
            losses.push(loss(reference(&all, rank)?, rank)?);
        }
        let expected = Tensor::stack(&losses, 0)?.sum_all()?.backward()?;
        let expected = expected.get(own).cloned().unwrap_or(own.zeros_like()?);
        for form in [blocking, started, coalesced] {
            let result = form(group, own)?;
            assert_same(&result, &reference(&all, rank)?);
            assert_same(loss(result, rank)?.backward()?.get(own).unwrap(), &expected);
        }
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
    let gather = group.start().all_gather(&var, 0)?;
    var.set(&var.zeros_like()?)?;
    let sum = work.stream_wait(group.group().device())?;
    assert_same(&sum.min(0)?, &Tensor::new(group.size() as f32, group.device())?);
    assert_same(&gather.wait()?.min(0)?, &Tensor::new(1_f32, group.device())?);
    assert_same(&var.max(0)?, &Tensor::new(0_f32, group.device())?);
    Ok(group.group().destroy()?)
}

fn many_tensors_go_in_one_launch(group: &TensorGroup) -> Result<()> {
    let device = group.device();
    let size = group.size();
    let matrix = Tensor::ones((3, 5), DType::BF16, device)?;
    let rank = Tensor::new(&[group.rank() as u32], device)?;
    let add_calls = |calls: &mut rankwise_candle::TensorCoalesced| {
        for _ in 0..100 {
            calls.all_reduce(&matrix, Sum);
        }
        calls.all_gather(&rank, 0);
        calls.broadcast(&rank, 1);
    };
    for results in [group.coalesce(add_calls)?, group.start().coalesce(add_calls)?.wait()?] {
        assert_eq!((results.len(), results[99].dtype()), (102, DType::BF16));
        assert_same(&results[99], &(&matrix * size as f64)?);
        assert_eq!(results[100].to_vec1::<u32>()?, Vec::from_iter(0..size as u32));
        assert_eq!(results[101].to_vec1::<u32>()?, [1]);
    }
    assert_eq!(group.group().dump().operations.len(), 2);
    assert!(group.coalesce(|_| {})?.is_empty());
    Ok(group.group().destroy()?)
}

fn bad_arguments_change_nothing(group: &TensorGroup) -> Result<()> {
    let size = group.size();
    let rows = Var::ones((size, 2), DType::F32, group.device())?;
    let refused = |result: Result<Tensor>, text| {
        assert_error(group_result(result), InvalidArgument, text);
    };
    // Only one rank makes the bad calls, so any trace of them would be a mismatch below.
    if group.rank() == 0 {
        let ones = vec![1; size];
        refused(group.all_gather_uneven(&rows, 0, &[size]), "one entry for each");
        refused(group.all_gather_uneven(&rows, 0, &ones), "give rank 0 1 along dimension 0");
        refused(group.all_to_all_uneven(&rows, &vec![2; size], &ones), "do not add up");
        refused(group.all_to_all_uneven(&rows, &ones, &vec![usize::MAX; size]), "too large");
        if group.device().is_cpu() {
            refused(group.all_to_all_uneven(&rows, &ones, &vec![1 << 50; size]), "too large");
        }
        refused(group.all_reduce(&rows.to_dtype(DType::U32)?, Avg), "avg");
        let coalesced = group.coalesce(|calls| {
            calls.all_reduce(&rows, Sum);
            calls.all_gather_uneven(&rows, 0, &[]);
        });
        assert_error(group_result(coalesced), InvalidArgument, "one entry for each");
    }
    let gradients = group.all_reduce(&rows, Sum)?.sum_all()?.backward()?;
    assert_same(gradients.get(&rows).unwrap(), &(rows.as_tensor() * size as f64)?);
    Ok(group.group().destroy()?)
}
