//! A model's `config.json`.

use std::num::NonZero;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use crate::Result;
use crate::files::read_json;

#[derive(Deserialize)]
pub struct Config {
    hidden_size: usize,
    num_attention_heads: NonZero<usize>,
    num_key_value_heads: Option<NonZero<usize>>,
    hidden_act: Option<String>,
    head_dim: Option<usize>,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    eos_token_id: TokenIds,
    /// transformers 5 has moved this into `rope_parameters`, which was called `rope_scaling` before.
    rope_theta: Option<f64>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<RopeParameters>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum TokenIds {
    One(u32),
    Several(Vec<u32>),
}

#[derive(Deserialize)]
struct RopeParameters {
    rope_type: Option<String>,
    rope_theta: Option<f64>,
}

impl Config {
    pub fn read(file: &Path) -> Result<Self> {
        let model_type = &read_json::<Value>(file)?["model_type"];
        if model_type != "llama" {
            return Err(format!(
                "the model's type is {model_type}, and this example runs only \"llama\""
            )
            .into());
        }
        let config: Self = read_json(file)?;
        if config
            .rope_parameters
            .as_ref()
            .is_some_and(|rope| rope.rope_type.as_deref() != Some("default"))
        {
            return Err(
                "the model scales its rotary embedding, which this example does not do".into()
            );
        }
        if let Some(other) = config.hidden_act.as_ref().filter(|&name| name != "silu") {
            return Err(format!(
                "the model's activation is {other}, and this example has only silu"
            )
            .into());
        }
        Ok(config)
    }

    pub fn head_len(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn key_value_heads(&self) -> NonZero<usize> {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    /// How many query heads share one head of keys and values.
    pub fn queries_per_key(&self) -> usize {
        self.num_attention_heads.get() / self.key_value_heads()
    }

    pub fn rope_theta(&self) -> f64 {
        let newer = self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta);
        newer.or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub fn ends_answer(&self, token: u32) -> bool {
        match &self.eos_token_id {
            TokenIds::One(end) => *end == token,
            TokenIds::Several(ends) => ends.contains(&token),
        }
    }
}
