//! Finds a model's files, in a folder or on the model hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use candle_core::{DType, Device};
use rankwise_candle::{Checkpoint, TensorGroup};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

use crate::{Result, hub};

pub const WEIGHTS: &str = "model.safetensors";
/// A large model has this in place of [`WEIGHTS`].
const WEIGHT_INDEX: &str = "model.safetensors.index.json";

pub struct ModelFiles {
    pub config: PathBuf,
    pub tokenizer: PathBuf,
    pub tokenizer_config: PathBuf,
    /// Newer models have their chat template here, and not in the tokenizer's configuration.
    pub chat_template: Option<PathBuf>,
    pub weights: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct WeightIndex {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

impl ModelFiles {
    /// One rank of each machine downloads what is missing, however long that takes.
    pub fn find_on_all_ranks(group: &TensorGroup, model: &str) -> Result<Self> {
        // The local rank would not do, since it is 0 for all ranks that share a GPU.
        let machine = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
        let machines = group.group().all_gather_value(&machine)?;
        let is_first = !machines[..group.rank()].contains(&machine);
        let downloaded = if is_first { Some(Self::find(model)?) } else { None };
        group.group().with_timeout(None).barrier()?;
        downloaded.map_or_else(|| Self::find(model), Ok)
    }

    fn find(model: &str) -> Result<Self> {
        let config = find_file(model, "config.json")?;
        let tokenizer_config = find_file(model, "tokenizer_config.json")?;
        let has_template =
            read_json::<serde_json::Value>(&tokenizer_config)?["chat_template"].is_string();
        Ok(Self {
            config,
            tokenizer: find_file(model, "tokenizer.json")?,
            tokenizer_config,
            chat_template: if has_template {
                None
            } else {
                find_file(model, "chat_template.jinja").ok()
            },
            weights: find_weights(model)?,
        })
    }

    pub fn open_checkpoint(&self, device: &Device) -> Result<Checkpoint> {
        Ok(Checkpoint::open(&self.weights, DType::F32, device)?)
    }

    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_file(&self.tokenizer).map_err(|cause| cannot_read(&self.tokenizer, cause))
    }

    /// Copies all but the weights to `folder`.
    pub fn copy_settings_to(&self, folder: &Path) -> Result<()> {
        for file in [&self.config, &self.tokenizer, &self.tokenizer_config]
            .into_iter()
            .chain(&self.chat_template)
        {
            // This reads the file first, since `folder` may be the one that it is in.
            let contents = std::fs::read(file)?;
            std::fs::write(folder.join(file.file_name().unwrap_or_default()), contents)?;
        }
        Ok(())
    }
}

fn find_weights(model: &str) -> Result<Vec<PathBuf>> {
    let no_single_file = match find_file(model, WEIGHTS) {
        Ok(file) => return Ok(vec![file]),
        Err(error) => error,
    };
    let index = find_file(model, WEIGHT_INDEX).map_err(|_| no_single_file)?;
    let names = BTreeSet::from_iter(read_json::<WeightIndex>(&index)?.weight_map.into_values());
    names.iter().map(|name| find_file(model, name)).collect()
}

fn find_file(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let file = Path::new(model).join(name);
        return if file.is_file() {
            Ok(file)
        } else {
            Err(format!("{model} has no {name}").into())
        };
    }
    hub::download(model, name).map_err(|cause| {
        format!("{model} is no folder, and the model hub does not give its {name}: {cause}").into()
    })
}

pub fn read_text(file: &Path) -> Result<String> {
    std::fs::read_to_string(file).map_err(|cause| cannot_read(file, cause))
}

pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<T> {
    serde_json::from_str(&read_text(file)?).map_err(|cause| cannot_read(file, cause))
}

fn cannot_read(
    file: &Path,
    cause: impl std::fmt::Display,
) -> Box<dyn std::error::Error + Send + Sync> {
    format!("cannot read {}: {cause}", file.display()).into()
}
