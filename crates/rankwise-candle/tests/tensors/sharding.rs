//! Sharded layers on a 2×2 mesh, against plain candle in one process.

use std::collections::{BTreeMap, HashMap};

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Embedding, Linear, VarMap};
use rankwise_candle::{
    Checkpoint, ColumnParallelLinear, DataParallel, Result, RowParallelLinear, TensorGroup,
    VocabParallelEmbedding,
};

use crate::synthetic;

on_each_device! { [4]:
    megatrons_layers_give_the_gradients_of_one_process
    experts_with_uneven_routing_give_the_gradients_of_one_process
}

on_each_device! { [2]:
    an_expert_without_tokens_takes_part_though_only_the_experts_are_trained
}

const WIDTH: usize = 8;

fn along(group: &TensorGroup, dimensions: [&str; 2]) -> Result<[TensorGroup; 2]> {
    let mesh = group.group().mesh(&dimensions.map(|name| (name, 2)))?;
    let wrap = |name| TensorGroup::new(mesh.group(name)?.clone(), group.device());
    Ok([wrap(dimensions[0])?, wrap(dimensions[1])?])
}

#[track_caller]
fn assert_close(name: &str, actual: &Tensor, expected: &Tensor) -> Result<()> {
    let largest = |tensor: &Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
    assert!(largest(expected)? > 1e-3, "{name} has no gradient");
    let difference = largest(&(actual - expected)?)?;
    assert!(difference <= 1e-5, "the gradient of {name} is {difference:e} off");
    Ok(())
}

fn weight(rows: usize, columns: usize, seed: usize, device: &Device) -> Result<Var> {
    Ok(Var::from_tensor(&(synthetic(rows, columns, 0.31 + seed as f64, device)? * 0.5)?)?)
}

/// `logits` is the model's output for `ids`, of which each should predict itself.
fn token_loss(logits: &Tensor, ids: &Tensor) -> Result<Tensor> {
    Ok(candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &ids.flatten_all()?)?)
}

fn megatrons_layers_give_the_gradients_of_one_process(group: &TensorGroup) -> Result<()> {
    let device = group.device();
    let vector = |len, seed| -> Result<Var> {
        Ok(Var::from_tensor(&weight(1, len, seed, device)?.squeeze(0)?)?)
    };
    // Neither the 7 tokens nor the 5 blocks of 3 hidden units divide evenly.
    let whole = BTreeMap::from([
        ("tokens.weight", weight(7, WIDTH, 0, device)?),
        ("scale", vector(WIDTH, 1)?),
        ("up.weight", weight(15, WIDTH, 2, device)?),
        ("up.bias", vector(15, 3)?),
        ("down.weight", weight(WIDTH, 15, 4, device)?),
        ("down.bias", vector(WIDTH, 5)?),
    ]);
    let batches = [
        Tensor::new(&[[0_u32, 6, 3], [3, 2, 4]], device)?,
        Tensor::new(&[[5_u32, 1, 1], [0, 4, 6]], device)?,
    ];
    let plain = |name: &str| whole[name].as_tensor().clone();
    let linear =
        |name| Linear::new(plain(&format!("{name}.weight")), Some(plain(&format!("{name}.bias"))));
    let ids = Tensor::cat(&batches, 0)?;
    let x = Embedding::new(plain("tokens.weight"), WIDTH)
        .forward(&ids)?
        .broadcast_mul(&plain("scale"))?;
    let x = (&x + linear("down").forward(&linear("up").forward(&x)?.tanh()?)?)?;
    let expected =
        token_loss(&Linear::new(plain("tokens.weight"), None).forward(&x)?, &ids)?.backward()?;

    let file = tempfile::NamedTempFile::new().unwrap();
    let tensors: HashMap<_, _> = whole.keys().map(|&name| (name, plain(name))).collect();
    candle_core::safetensors::save(&tensors, file.path())?;
    let [dp, tp] = along(group, ["dp", "tp"])?;
    let vars = VarMap::new();
    let checkpoint = Checkpoint::open(&[file.path()], DType::F32, device)?.with_var_map(&vars);
    let tokens = VocabParallelEmbedding::load(&tp, &checkpoint, "tokens")?;
    let scale = checkpoint.load("scale")?;
    let up = ColumnParallelLinear::load(&tp, &checkpoint, "up", 3)?;
    let down = RowParallelLinear::load(&tp, &checkpoint, "down", 3)?;
    let mut parallel = DataParallel::from_var_map(&dp, &vars)?;

    let ids = &batches[dp.rank()];
    let x = tokens.forward(ids)?.broadcast_mul(&scale)?;
    let x = (&x + down.forward(&up.forward(&x)?.tanh()?)?)?;
    let mut gradients = token_loss(&tokens.logits(&x)?, ids)?.backward()?;
    parallel.average(&mut gradients)?;

    let own_tokens = [0..3, 3..7][tp.rank()].clone();
    let own_units = [0..6, 6..15][tp.rank()].clone();
    for (name, var) in vars.data().lock().unwrap().iter() {
        let expected = expected.get(&whole[name.as_str()]).unwrap();
        let expected = match name.as_str() {
            "tokens.weight" => expected.narrow(0, own_tokens.start, own_tokens.len())?,
            "up.weight" | "up.bias" => expected.narrow(0, own_units.start, own_units.len())?,
            "down.weight" => expected.narrow(1, own_units.start, own_units.len())?,
            _ => expected.clone(),
        };
        assert_close(name, gradients.get(var).unwrap(), &expected)?;
    }
    assert_eq!(vars.all_vars().len(), whole.len());
    Ok(group.group().barrier()?)
}

/// The recipe of the manual's "Mixtures of experts".
fn route(
    ep: &TensorGroup,
    expert: &impl Module,
    tokens: &Tensor,
    sent: &[usize],
) -> Result<Tensor> {
    let all_sent = ep.group().all_gather_value(&sent.to_vec())?;
    let received: Vec<_> = all_sent.iter().map(|counts| counts[ep.rank()]).collect();
    let routed = ep.all_to_all_uneven(tokens, sent, &received)?;
    // candle can drop an empty tensor from its graph, and this rank would then skip a backward collective.
    // So an expert without tokens is run on a row of zeros, whose output is cut off again.
    let rows = routed.dim(0)?;
    let padded = routed.pad_with_zeros(0, 0, usize::from(rows == 0))?;
    let computed = expert.forward(&padded)?.narrow(0, 0, rows)?;
    ep.all_to_all_uneven(&computed, &received, sent)
}

/// How many of each rank's tokens go to each of the two experts. Its tokens are in that order.
/// Rank 1's expert gets none at all.
const ROUTING: [[usize; 2]; 4] = [[1, 0], [3, 0], [0, 2], [4, 3]];

/// A replicated layer, and then one of two experts for each token.
struct ExpertLayer {
    shared: Var,
    experts: [Var; 2],
}

impl ExpertLayer {
    /// A rank's tokens after the replicated layer.
    fn tokens_of(&self, rank: usize) -> Result<Tensor> {
        let tokens =
            synthetic(ROUTING[rank].iter().sum(), WIDTH, 0.17 + rank as f64, self.shared.device())?;
        Ok(tokens.matmul(&self.shared)?)
    }

    fn expert(&self, index: usize, tokens: &Tensor) -> Result<Tensor> {
        Ok(tokens.matmul(&self.experts[index])?.tanh()?)
    }

    fn loss(tokens: &Tensor, outputs: &Tensor) -> Result<Tensor> {
        Ok((tokens + outputs)?.sqr()?.mean_all()?)
    }

    /// Those of the mean of all ranks' losses.
    fn gradients_in_one_process(&self) -> Result<GradStore> {
        let mut losses = Vec::new();
        for (rank, counts) in ROUTING.iter().enumerate() {
            let tokens = self.tokens_of(rank)?;
            let mut outputs = Vec::new();
            for index in (0..2).filter(|&index| counts[index] > 0) {
                outputs.push(
                    self.expert(index, &tokens.narrow(0, index * counts[0], counts[index])?)?,
                );
            }
            losses.push(Self::loss(&tokens, &Tensor::cat(&outputs, 0)?)?);
        }
        Ok(Tensor::stack(&losses, 0)?.mean_all()?.backward()?)
    }
}

fn experts_with_uneven_routing_give_the_gradients_of_one_process(
    group: &TensorGroup,
) -> Result<()> {
    let device = group.device();
    let square = |seed| weight(WIDTH, WIDTH, seed, device);
    let layer = ExpertLayer { shared: square(0)?, experts: [square(1)?, square(2)?] };
    let expected = layer.gradients_in_one_process()?;

    let [dp, ep] = along(group, ["dp", "ep"])?;
    let own_expert = &layer.experts[ep.rank()];
    let data_parallel = |group, var: &Var| {
        let vars = VarMap::new();
        vars.data().lock().unwrap().insert("weight".into(), var.clone());
        DataParallel::from_var_map(group, &vars)
    };
    let mut over_all_ranks = data_parallel(group, &layer.shared)?;
    let mut over_copies = data_parallel(&dp, own_expert)?;

    let sent = ROUTING[group.rank()];
    let tokens = layer.tokens_of(group.rank())?;
    let expert = |tokens: &Tensor| Ok(layer.expert(ep.rank(), tokens)?);
    let outputs = route(&ep, &expert, &tokens, &sent)?;
    let mut gradients = ExpertLayer::loss(&tokens, &outputs)?.backward()?;
    over_all_ranks.average(&mut gradients)?;
    over_copies.average(&mut gradients)?;

    assert_close(
        "the shared layer",
        gradients.get(&layer.shared).unwrap(),
        expected.get(&layer.shared).unwrap(),
    )?;
    // An expert's gradient is that of the sum of its group's losses, so it takes a division to become their mean.
    let of_mean = (gradients.get(own_expert).unwrap() / ep.size() as f64)?;
    assert_close("the expert", &of_mean, expected.get(own_expert).unwrap())?;
    Ok(group.group().barrier()?)
}

fn an_expert_without_tokens_takes_part_though_only_the_experts_are_trained(
    group: &TensorGroup,
) -> Result<()> {
    let device = group.device();
    // The expert's outputs are wider than its inputs, so the tokens cannot stand in for them.
    let weight = Var::ones((3, 2), DType::F32, device)?;
    let expert = Linear::new(weight.as_tensor().clone(), None);
    let token = Tensor::new(&[[1.0_f32, 10.0]], device)?;
    let gradients = route(group, &expert, &token, &[1, 0])?.sum_all()?.backward()?;
    let expected = [[2.0, 20.0], [0.0, 0.0]][group.rank()];
    assert_eq!(gradients.get(&weight).unwrap().to_vec2::<f32>()?, [expected; 3]);
    Ok(group.group().destroy()?)
}
