//! Llama, divided as in Megatron-LM. Each rank has some of the attention heads, of the hidden units and of
//! the vocabulary, so a block takes two all-reduces in each pass.
//!
//! It uses candle's plain operations throughout, since the fused ones silently give no gradient.

use candle_core::{D, Device, Module, Result, Tensor, bail};
use candle_nn::ops::{rms_norm_slow, softmax};
use candle_nn::rotary_emb::rope_slow;
use rankwise_candle::{
    Checkpoint, ColumnParallelLinear, RowParallelLinear, TensorGroup, VocabParallelEmbedding,
};

use crate::config::Config;

pub struct Llama {
    group: TensorGroup,
    embedding: VocabParallelEmbedding,
    blocks: Vec<Block>,
    norm: Norm,
    /// `None` if the embedding is the output layer too.
    output: Option<VocabParallelEmbedding>,
    /// The angle by which each pair of a head's values turns from one position to the next.
    frequencies: Tensor,
}

/// The keys and values of this rank's heads, for the tokens so far.
#[derive(Default)]
pub struct Cache {
    len: usize,
    blocks: Vec<KeysAndValues>,
}

/// Both are 1 by heads by positions by the length of a head.
struct KeysAndValues {
    keys: Tensor,
    values: Tensor,
}

/// The inputs of its column-parallel layers have been through `all_reduce_backward` already.
struct Block {
    attention_norm: Norm,
    attention: Attention,
    mlp_norm: Norm,
    gate: ColumnParallelLinear,
    up: ColumnParallelLinear,
    down: RowParallelLinear,
}

struct Attention {
    query: ColumnParallelLinear,
    key: ColumnParallelLinear,
    value: ColumnParallelLinear,
    output: RowParallelLinear,
    head_len: usize,
}

/// Its weight is replicated.
struct Norm {
    weight: Tensor,
    epsilon: f32,
}

/// What all blocks need to know of the new tokens' positions.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    /// New tokens by all tokens. It hides from each token those that follow it.
    mask: Tensor,
}

impl Llama {
    pub fn load(group: &TensorGroup, config: &Config, checkpoint: &Checkpoint) -> Result<Self> {
        let heads = config.key_value_heads();
        if group.size() > heads.get() {
            bail!(
                "the model has {heads} heads of keys and values, so it divides among at most {heads} ranks"
            );
        }
        let mut blocks = Vec::new();
        for layer in 0..config.num_hidden_layers {
            blocks.push(Block::load(group, config, checkpoint, &format!("model.layers.{layer}"))?);
        }
        let output = if config.tie_word_embeddings {
            None
        } else {
            Some(VocabParallelEmbedding::load(group, checkpoint, "lm_head")?)
        };
        let pairs = config.head_len() / 2;
        let frequency = |pair| config.rope_theta().powf(-(pair as f64) / pairs as f64) as f32;
        Ok(Self {
            group: group.clone(),
            embedding: VocabParallelEmbedding::load(group, checkpoint, "model.embed_tokens")?,
            blocks,
            norm: Norm::load(config, checkpoint, "model.norm")?,
            output,
            frequencies: Tensor::from_iter((0..pairs).map(frequency), group.device())?,
        })
    }

    /// The dimension along which the ranks share the weight of this name, or `None` if each has all of it.
    pub fn sharded_dim(name: &str) -> Option<usize> {
        let is_row_parallel = name.contains(".o_proj.") || name.contains(".down_proj.");
        if is_row_parallel {
            return name.ends_with(".weight").then_some(1);
        }
        (!name.ends_with("norm.weight")).then_some(0)
    }

    /// Adds `tokens` to those in `cache`, and returns a row for each. All ranks get the same.
    pub fn hidden_states(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor> {
        let device = self.frequencies.device();
        let positions = Positions::new(&self.frequencies, cache.len, tokens.len(), device)?;
        let mut earlier = std::mem::take(&mut cache.blocks).into_iter();
        let mut hidden = self.embedding.forward(&Tensor::new(tokens, device)?)?;
        for block in &self.blocks {
            let input = self.group.all_reduce_backward(&block.attention_norm.forward(&hidden)?)?;
            let known = block.attention.keys_and_values(&input, &positions, earlier.next())?;
            hidden = (hidden + block.attention.attend(&input, &positions, &known)?)?;
            let input = self.group.all_reduce_backward(&block.mlp_norm.forward(&hidden)?)?;
            hidden = (hidden + block.mlp(&input)?)?;
            cache.blocks.push(known);
        }
        cache.len += tokens.len();
        self.norm.forward(&hidden)
    }

    /// For each row of `hidden`, the score of each token to come next. All ranks get the same.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(self.output.as_ref().unwrap_or(&self.embedding).logits(hidden)?)
    }
}

impl Block {
    fn load(
        group: &TensorGroup,
        config: &Config,
        checkpoint: &Checkpoint,
        name: &str,
    ) -> Result<Self> {
        let column = |part: &str, block_len| {
            ColumnParallelLinear::load(group, checkpoint, &format!("{name}.{part}"), block_len)
        };
        let row = |part: &str, block_len| {
            RowParallelLinear::load(group, checkpoint, &format!("{name}.{part}"), block_len)
        };
        let head_len = config.head_len();
        // The query heads that share a key go to the rank that has that key.
        let query_block_len = head_len * config.queries_per_key();
        Ok(Self {
            attention_norm: Norm::load(config, checkpoint, &format!("{name}.input_layernorm"))?,
            attention: Attention {
                query: column("self_attn.q_proj", query_block_len)?,
                key: column("self_attn.k_proj", head_len)?,
                value: column("self_attn.v_proj", head_len)?,
                output: row("self_attn.o_proj", query_block_len)?,
                head_len,
            },
            mlp_norm: Norm::load(config, checkpoint, &format!("{name}.post_attention_layernorm"))?,
            gate: column("mlp.gate_proj", 1)?,
            up: column("mlp.up_proj", 1)?,
            down: row("mlp.down_proj", 1)?,
        })
    }

    fn mlp(&self, input: &Tensor) -> Result<Tensor> {
        let gate = self.gate.shard().forward(input)?.silu()?;
        self.down.forward(&(gate * self.up.shard().forward(input)?)?)
    }
}

impl Attention {
    /// Those of the `earlier` tokens, followed by those of the new ones.
    fn keys_and_values(
        &self,
        input: &Tensor,
        positions: &Positions,
        earlier: Option<KeysAndValues>,
    ) -> Result<KeysAndValues> {
        let keys = positions.rotate(&self.by_head(&self.key.shard().forward(input)?)?)?;
        let values = self.by_head(&self.value.shard().forward(input)?)?;
        let Some(earlier) = earlier else { return Ok(KeysAndValues { keys, values }) };
        Ok(KeysAndValues {
            keys: Tensor::cat(&[earlier.keys, keys], 2)?,
            values: Tensor::cat(&[earlier.values, values], 2)?,
        })
    }

    fn attend(
        &self,
        input: &Tensor,
        positions: &Positions,
        known: &KeysAndValues,
    ) -> Result<Tensor> {
        let queries = positions.rotate(&self.by_head(&self.query.shard().forward(input)?)?)?;
        let (_, query_heads, new_len, head_len) = queries.dims4()?;
        let (_, key_heads, all_len, _) = known.keys.dims4()?;

        // The query heads that share a key become one matrix, so that the keys need no copy for each.
        let scores = queries.reshape((1, key_heads, (), head_len))?.matmul(&known.keys.t()?)?;
        let scores =
            (scores / (head_len as f64).sqrt())?.reshape((query_heads, new_len, all_len))?;
        let weights = softmax(&scores.broadcast_add(&positions.mask)?, D::Minus1)?;
        let attended = weights.reshape((1, key_heads, (), all_len))?.matmul(&known.values)?;
        let by_token = attended.reshape((query_heads, new_len, head_len))?.transpose(0, 1)?;
        self.output.forward(&by_token.reshape((new_len, ()))?)
    }

    /// From a row for each token to 1 by heads by tokens by the length of a head.
    fn by_head(&self, rows: &Tensor) -> Result<Tensor> {
        rows.reshape((1, rows.dim(0)?, (), self.head_len))?.transpose(1, 2)?.contiguous()
    }
}

impl Norm {
    fn load(config: &Config, checkpoint: &Checkpoint, name: &str) -> Result<Self> {
        Ok(Self {
            weight: checkpoint.load(&format!("{name}.weight"))?,
            epsilon: config.rms_norm_eps,
        })
    }

    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        rms_norm_slow(input, &self.weight, self.epsilon)
    }
}

impl Positions {
    fn new(frequencies: &Tensor, first: usize, count: usize, device: &Device) -> Result<Self> {
        let end = first + count;
        let positions = Tensor::arange(first as f32, end as f32, device)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(frequencies)?;
        let mut mask = Vec::new();
        for position in first..end {
            mask.extend(
                (0..end).map(|other| if other > position { f32::NEG_INFINITY } else { 0.0 }),
            );
        }
        Ok(Self {
            cos: angles.cos()?,
            sin: angles.sin()?,
            mask: Tensor::from_vec(mask, (count, end), device)?,
        })
    }

    fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        rope_slow(heads, &self.cos, &self.sin)
    }
}
