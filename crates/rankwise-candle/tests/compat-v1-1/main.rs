//! A candle program that was written against the second release, which every later one must accept.
//!
//! **No file in this folder may be edited.** If a change fails here, the change is what has to give.
//! So this test uses no helper from outside the folder.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::VarMap;
use rankwise::ReduceOp::Sum;
use rankwise::{ErrorKind, ProcessGroup};
use rankwise_candle::{
    Checkpoint, ColumnParallelLinear, DataParallel, Result, RowParallelLinear, TensorGroup,
    TensorWork, VocabParallelEmbedding, find_group_error,
};

const CPU: &Device = &Device::Cpu;

#[test]
fn the_program_runs_on_a_mesh() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let matrix = Tensor::new(&[[1.0_f32, 2.0], [3.0, 4.0]], CPU).unwrap();
    let weights = ["embed.weight", "up.weight", "down.weight"].map(|name| (name, matrix.clone()));
    candle_core::safetensors::save(&HashMap::from(weights), &path).unwrap();

    let run = |world: ProcessGroup| {
        program(&world, &path).unwrap();
        Ok(())
    };
    rankwise::local(4, |_| Ok(rankwise::Device::host()), run).unwrap();
}

fn program(world: &ProcessGroup, weights: &Path) -> Result<()> {
    let mesh = world.mesh(&[("dp", 2), ("tp", 2)])?;
    let dp = TensorGroup::new(mesh.group("dp")?.clone(), CPU)?;
    let tp = TensorGroup::new(mesh.group("tp")?.clone(), CPU)?;
    layers(&dp, &tp, weights)?;
    operators(&tp)?;
    collectives(&tp)?;

    let refused: candle_core::Error = tp.broadcast(&Tensor::new(1_u8, CPU)?, 9).unwrap_err().into();
    let kind = find_group_error(&refused).map(rankwise::Error::kind);
    assert_eq!(kind, Some(ErrorKind::InvalidArgument));
    Ok(mesh.destroy()?)
}

fn layers(dp: &TensorGroup, tp: &TensorGroup, weights: &Path) -> Result<()> {
    let vars = VarMap::new();
    let checkpoint = Checkpoint::open(&[weights], DType::F32, CPU)?.with_var_map(&vars);
    assert!(checkpoint.contains("up.weight") && checkpoint.shape("up.weight")? == [2, 2]);
    let fixed = Checkpoint::open(&[weights], DType::F32, CPU)?;
    assert_eq!(fixed.load("up.weight")?.dims(), [2, 2]);
    assert_eq!(fixed.load_shard("up.weight", 1, 1..2)?.to_vec2::<f32>()?, [[2.0], [4.0]]);
    let embed = VocabParallelEmbedding::load(tp, &checkpoint, "embed")?;
    let up = ColumnParallelLinear::load(tp, &checkpoint, "up", 1)?;
    let down = RowParallelLinear::load(tp, &checkpoint, "down", 1)?;
    DataParallel::from_var_map_with_options(dp, &vars, |options| options.bucket_bytes(64))?;
    let mut parallel = DataParallel::from_var_map(dp, &vars)?;

    let embedded = embed.forward(&Tensor::new(&[dp.rank() as u32], CPU)?)?;
    assert_eq!(
        embed.logits(&embedded)?.to_vec2::<f32>()?,
        [[[5.0, 11.0], [11.0, 25.0]][dp.rank()]]
    );
    let output = down.forward(&up.forward(&embedded)?)?;
    assert_eq!(output.to_vec2::<f32>()?, [[[27.0, 59.0], [61.0, 133.0]][dp.rank()]]);

    // A row of the gradient is the sum of that column of `down` times the mean embedding, [2, 3].
    let mut gradients = output.sum_all()?.backward()?;
    parallel.average(&mut gradients)?;
    let gradient = gradients.get(up.shard().weight()).expect("the weight is a Var");
    assert_eq!(gradient.to_vec2::<f32>()?, [[[8.0, 12.0], [12.0, 18.0]][tp.rank()]]);
    Ok(())
}

fn operators(tp: &TensorGroup) -> Result<()> {
    let replicated = Var::new(&[3.0_f32], CPU)?;
    let partial = (tp.all_reduce_backward(&replicated)? * (tp.rank() as f64 + 1.0))?;
    let whole = tp.all_reduce_forward(&partial)?;
    assert_eq!(whole.to_vec1::<f32>()?, [9.0]);
    let gradients = whole.backward()?;
    assert_eq!(gradients.get(&replicated).expect("it is a Var").to_vec1::<f32>()?, [3.0]);
    assert_eq!(tp.all_gather_uneven_forward(&partial, 0, &[1, 1])?.to_vec1::<f32>()?, [3.0, 6.0]);
    Ok(())
}

fn collectives(tp: &TensorGroup) -> Result<()> {
    let rank = tp.rank();
    let own = Tensor::full(rank as u32, rank + 1, CPU)?;
    let prefetch: TensorWork = tp.start().all_gather_uneven(&own, 0, &[1, 2])?;
    assert_eq!(prefetch.wait()?.to_vec1::<u32>()?, [0, 1, 1]);

    let sent: [&[usize]; 2] = [&[1, 0], &[1, 1]];
    let received = sent.map(|counts| counts[rank]);
    let routed = tp.all_to_all_uneven(&own, sent[rank], &received)?;
    assert_eq!(routed.to_vec1::<u32>()?, [0, 1][rank..]);

    let loss = Tensor::new(0.25_f32, CPU)?;
    let tokens = Tensor::new(&[rank as i64], CPU)?;
    let results = tp.coalesce(|calls| {
        calls.all_reduce(&loss, Sum);
        calls.all_gather(&tokens, 0);
    })?;
    assert_eq!(results[0].to_scalar::<f32>()?, 0.5);
    assert_eq!(results[1].to_vec1::<i64>()?, [0, 1]);
    let started = tp.start().coalesce(|calls| calls.all_reduce(&loss, Sum))?;
    assert_eq!(started.wait()?[0].to_scalar::<f32>()?, 0.5);
    Ok(())
}
