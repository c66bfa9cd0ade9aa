//! The tensor-parallel layers of Megatron-LM, each of which loads only this rank's shard.
//!
//! Before a column-parallel layer and after a row-parallel one, all ranks of the group hold the same activations.
//! They compute the same loss, and the gradients are then those that a single process would compute.

use std::ops::Range;

use candle_core::{D, DType, Device, Module, Tensor};
use candle_nn::Linear;
use rankwise::{AnyBackend, CommBackend};

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, invalid_argument};
use crate::group::TensorGroup;

/// A linear layer of which each rank computes some of the outputs.
///
/// It takes an input that is the same on all ranks, and returns this rank's part of the last dimension.
#[derive(Debug)]
#[doc(alias = "ColwiseParallel")]
pub struct ColumnParallelLinear<B: CommBackend = AnyBackend> {
    layer: Layer<B>,
    shard: Linear,
}

impl<B: CommBackend> ColumnParallelLinear<B> {
    /// Loads this rank's part of `{name}.weight`, which is outputs by inputs, and of `{name}.bias` if there is one.
    ///
    /// The outputs are dealt in blocks of `block_len`, such as the size of an attention head, or 1. If the
    /// blocks do not divide among the ranks, some ranks get one more: rank `r` starts at block
    /// `blocks * r / ranks`, rounded down.
    pub fn load(
        group: &TensorGroup<B>,
        checkpoint: &Checkpoint,
        name: &str,
        block_len: usize,
    ) -> Result<Self> {
        let Shard { weight, range, .. } = Shard::load(group, checkpoint, name, 0, block_len)?;
        let bias = match find_bias(checkpoint, name)? {
            Some(bias) => Some(checkpoint.load_shard(&bias, 0, range)?),
            None => None,
        };
        Ok(Self { layer: Layer::new(group, checkpoint, name)?, shard: Linear::new(weight, bias) })
    }

    /// This rank's part of the layer, which does not communicate. Layers that have one input can share one
    /// all-reduce: pass the input through [`TensorGroup::all_reduce_backward`], and the result to their shards.
    pub fn shard(&self) -> &Linear {
        &self.shard
    }
}

impl<B: CommBackend> Module for ColumnParallelLinear<B> {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        self.layer.check_input(input, self.shard.weight(), "the whole input")?;
        self.shard.forward(&self.layer.group.all_reduce_backward(input)?)
    }
}

/// A linear layer of which each rank has some of the inputs.
///
/// It takes this rank's part of the last dimension, as a [`ColumnParallelLinear`] with as many blocks returns
/// it. Its output is the same on all ranks.
#[derive(Debug)]
#[doc(alias = "RowwiseParallel")]
pub struct RowParallelLinear<B: CommBackend = AnyBackend> {
    layer: Layer<B>,
    shard: Linear,
    /// It is replicated, and added once, after the sum.
    bias: Option<Tensor>,
}

impl<B: CommBackend> RowParallelLinear<B> {
    /// Like [`ColumnParallelLinear::load`], but the inputs are dealt, and the bias is loaded whole.
    pub fn load(
        group: &TensorGroup<B>,
        checkpoint: &Checkpoint,
        name: &str,
        block_len: usize,
    ) -> Result<Self> {
        let Shard { weight, .. } = Shard::load(group, checkpoint, name, 1, block_len)?;
        let bias = find_bias(checkpoint, name)?.map(|bias| checkpoint.load(&bias)).transpose()?;
        Ok(Self {
            layer: Layer::new(group, checkpoint, name)?,
            shard: Linear::new(weight, None),
            bias,
        })
    }
}

impl<B: CommBackend> Module for RowParallelLinear<B> {
    #[track_caller]
    fn forward(&self, input: &Tensor) -> candle_core::Result<Tensor> {
        let expected =
            "its part of the input, as a column-parallel layer with the same blocks returns it";
        self.layer.check_input(input, self.shard.weight(), expected)?;
        let sum = self.layer.group.all_reduce_forward(&self.shard.forward(input)?)?;
        match &self.bias {
            Some(bias) => sum.broadcast_add(bias),
            None => Ok(sum),
        }
    }
}

/// An embedding of which each rank has some of the tokens.
///
/// All ranks must pass the same token ids, which is not checked. They then get the same output. On a GPU, it
/// waits for the ids in order to check that they are in the vocabulary.
#[derive(Debug)]
pub struct VocabParallelEmbedding<B: CommBackend = AnyBackend> {
    layer: Layer<B>,
    shard: Shard,
}

impl<B: CommBackend> VocabParallelEmbedding<B> {
    /// Loads this rank's part of `{name}.weight`, which has a row for each token.
    pub fn load(group: &TensorGroup<B>, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        let shard = Shard::load(group, checkpoint, name, 0, 1)?;
        Ok(Self { layer: Layer::new(group, checkpoint, name)?, shard })
    }

    /// Uses the weight as a model's output layer. It returns the scores of the whole vocabulary, on all ranks.
    #[track_caller]
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        self.layer.check_input(hidden, &self.shard.weight, "the whole hidden states")?;
        let linear = Linear::new(self.shard.weight.clone(), None);
        let own = linear.forward(&self.layer.group.all_reduce_backward(hidden)?)?;
        self.layer.group.all_gather_uneven_forward(&own, D::Minus1, &self.shard.counts)
    }

    /// The embeddings of the tokens that this rank has, and zeros for the others.
    #[track_caller]
    fn own_embeddings(&self, ids: &Tensor) -> Result<Tensor> {
        let Shard { weight, range, counts } = &self.shard;
        let vocabulary_len: usize = counts.iter().sum();
        if !ids.dtype().is_int() {
            let message = format!("token ids must be integers, not {}", ids.dtype().as_str());
            return Err(self.layer.invalid_input(message));
        }
        let mut rows = Vec::new();
        let mut is_own = Vec::new();
        for id in
            ids.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?
        {
            let Some(token) = usize::try_from(id).ok().filter(|&token| token < vocabulary_len)
            else {
                let message =
                    format!("the token id {id} is not in the vocabulary of {vocabulary_len}");
                return Err(self.layer.invalid_input(message));
            };
            // Another rank's token reads row 0, which the mask then replaces.
            rows.push(if range.contains(&token) { (token - range.start) as u32 } else { 0 });
            is_own.push(u8::from(range.contains(&token)));
        }
        let count = rows.len();
        let found = weight.index_select(&Tensor::from_vec(rows, count, weight.device())?, 0)?;
        let mask = Tensor::from_vec(is_own, (count, 1), weight.device())?;
        let own = mask.broadcast_as(found.shape())?.where_cond(&found, &found.zeros_like()?)?;
        Ok(own.reshape([ids.dims(), &[weight.dim(1)?]].concat())?)
    }
}

impl<B: CommBackend> Module for VocabParallelEmbedding<B> {
    #[track_caller]
    fn forward(&self, ids: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.layer.group.all_reduce_forward(&self.own_embeddings(ids)?)?)
    }
}

/// A layer's name and its group.
#[derive(Debug)]
struct Layer<B: CommBackend> {
    name: String,
    /// Its calls are compared on the layer's name and whole shape, which a shard's output does not show.
    group: TensorGroup<B>,
}

impl<B: CommBackend> Layer<B> {
    fn new(group: &TensorGroup<B>, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        let shape = checkpoint.shape(&format!("{name}.weight"))?;
        Ok(Self {
            name: name.into(),
            group: group.with_checked_detail(&format!("{name} {shape:?}")),
        })
    }

    /// `weight` is this rank's shard, and `expected` says in words what it is to be applied to.
    #[track_caller]
    fn check_input(&self, input: &Tensor, weight: &Tensor, expected: &str) -> Result<()> {
        let width = weight.dim(1)?;
        if input.dims().last() == Some(&width) {
            return Ok(());
        }
        Err(self.invalid_input(format!(
            "the input is {:?}, but its last dimension must be {width}; each rank passes {expected}",
            input.dims()
        )))
    }

    #[track_caller]
    fn invalid_input(&self, message: String) -> Error {
        let method = format!("layer {}", self.name);
        self.group.group().__add_context(&method, invalid_argument(message)).into()
    }
}

/// This rank's part of a matrix that is divided along one dimension.
#[derive(Debug)]
struct Shard {
    weight: Tensor,
    /// This rank's indices in that dimension.
    range: Range<usize>,
    /// How many indices each rank has.
    counts: Vec<usize>,
}

impl Shard {
    fn load(
        group: &TensorGroup<impl CommBackend>,
        checkpoint: &Checkpoint,
        layer: &str,
        dim: usize,
        block_len: usize,
    ) -> Result<Self> {
        let name = format!("{layer}.weight");
        let shape = checkpoint.shape(&name)?;
        if shape.len() != 2 {
            return Err(invalid_argument(format!("{name} is no matrix: it is {shape:?}")).into());
        }
        if block_len == 0 || !shape[dim].is_multiple_of(block_len) {
            let message = format!(
                "dimension {dim} of {name}, which is {shape:?}, does not divide into blocks of {block_len}"
            );
            return Err(invalid_argument(message).into());
        }
        let blocks = shape[dim] / block_len;
        let ranks = group.size();
        if blocks < ranks {
            let message = format!(
                "dimension {dim} of {name}, which is {shape:?}, has too few parts of {block_len} for each \
                 of {ranks} ranks to get one; the most ranks it can take is {blocks}"
            );
            return Err(invalid_argument(message).into());
        }
        let start_of = |rank: usize| blocks * rank / ranks * block_len;
        let range = start_of(group.rank())..start_of(group.rank() + 1);
        let counts = (0..ranks).map(|rank| start_of(rank + 1) - start_of(rank)).collect();
        Ok(Self { weight: checkpoint.load_shard(&name, dim, range.clone())?, range, counts })
    }
}

/// The name of a linear layer's bias, if it has one.
fn find_bias(checkpoint: &Checkpoint, layer: &str) -> Result<Option<String>> {
    let name = format!("{layer}.bias");
    if !checkpoint.contains(&name) {
        return Ok(None);
    }
    let outputs = checkpoint.shape(&format!("{layer}.weight"))?[0];
    let shape = checkpoint.shape(&name)?;
    if shape != [outputs] {
        return Err(invalid_argument(format!(
            "{name} is {shape:?}, but its weight has {outputs} outputs; a weight must be outputs by inputs"
        ))
        .into());
    }
    Ok(Some(name))
}
