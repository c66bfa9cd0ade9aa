//! Fine-tunes all weights on a text, on a mesh: "tp" divides the model, and "dp" the text.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, VarMap};
use rankwise::{Mesh, ReduceOp};
use rankwise_candle::{Checkpoint, DataParallel, TensorGroup};

use crate::Result;
use crate::config::Config;
use crate::files::{ModelFiles, WEIGHTS, read_text};
use crate::model::{Cache, Llama};

#[derive(clap::Args)]
pub struct FineTuneArgs {
    /// Train on this text file, and do not chat
    #[arg(long, value_name = "FILE")]
    pub fine_tune: Option<PathBuf>,
    /// How many copies of the model train side by side; the ranks of one copy divide it
    #[arg(long, value_name = "N", default_value = "1", requires = "fine_tune")]
    dp: NonZero<usize>,
    /// How many steps to take
    #[arg(long, value_name = "N", default_value_t = 20, requires = "fine_tune")]
    steps: usize,
    /// How many tokens each copy trains on in a step
    #[arg(long, value_name = "N", default_value = "64", requires = "fine_tune")]
    window: NonZero<usize>,
    /// AdamW's learning rate
    #[arg(long, value_name = "RATE", default_value_t = 1e-4, requires = "fine_tune")]
    learning_rate: f64,
    /// Write the tuned model to this folder, which --model then takes
    #[arg(long, value_name = "FOLDER", requires = "fine_tune")]
    save: Option<PathBuf>,
}

/// One rank's part of a model on a mesh.
pub struct Trainer {
    mesh: Mesh,
    pub tp: TensorGroup,
    pub dp: TensorGroup,
    pub vars: VarMap,
    model: Llama,
    parallel: DataParallel,
}

/// Both are averages over the copies of the model.
pub struct Step {
    pub loss: f32,
    pub gradients: GradStore,
}

pub fn run(
    group: &TensorGroup,
    files: &ModelFiles,
    text: &Path,
    args: &FineTuneArgs,
) -> Result<()> {
    let config = Config::read(&files.config)?;
    if args.window.get() > config.max_position_embeddings {
        return Err(format!(
            "--window must not exceed the model's context of {}",
            config.max_position_embeddings
        )
        .into());
    }
    if !(args.learning_rate > 0.0 && args.learning_rate.is_finite()) {
        return Err("--learning-rate must be a positive number".into());
    }
    // This comes first, so that a folder that cannot be made does not cost the training.
    if let (Some(folder), 0) = (&args.save, group.rank()) {
        std::fs::create_dir_all(folder)
            .map_err(|cause| format!("cannot make {}: {cause}", folder.display()))?;
    }
    let tokens = read_tokens(group, files, text)?;
    let windows = windows(&tokens, args.window.get());

    let mut trainer =
        Trainer::new(group, args.dp.get(), &config, files.open_checkpoint(group.device())?)?;
    let mut optimizer = AdamW::new_lr(trainer.vars.all_vars(), args.learning_rate)?;
    for number in 0..args.steps {
        let window = windows[(number * trainer.dp.size() + trainer.dp.rank()) % windows.len()];
        let step = trainer.step(window)?;
        optimizer.step(&step.gradients)?;
        if group.rank() == 0 {
            println!("step {} loss {:.4}", number + 1, step.loss);
        }
    }
    if let Some(folder) = &args.save {
        trainer.save(files, folder)?;
    }
    Ok(trainer.mesh.destroy()?)
}

/// Only rank 0 needs to have the file.
fn read_tokens(group: &TensorGroup, files: &ModelFiles, text: &Path) -> Result<Vec<u32>> {
    let mut tokens = None;
    if group.rank() == 0 {
        let encoded = files.load_tokenizer()?.encode(read_text(text)?, false)?;
        if encoded.len() < 2 {
            return Err(format!("{} is too short to train on", text.display()).into());
        }
        tokens = Some(encoded.get_ids().to_vec());
    }
    Ok(group.group().broadcast_value(tokens.as_ref(), 0)?)
}

/// Each has up to `len` tokens, and then the one that follows them.
fn windows(tokens: &[u32], len: usize) -> Vec<&[u32]> {
    let starts = (0..tokens.len() - 1).step_by(len);
    starts.map(|start| &tokens[start..tokens.len().min(start + len + 1)]).collect()
}

impl Trainer {
    pub fn new(
        group: &TensorGroup,
        copies: usize,
        config: &Config,
        checkpoint: Checkpoint,
    ) -> Result<Self> {
        if !group.size().is_multiple_of(copies) {
            return Err(format!(
                "--dp {copies} does not divide the number of ranks, which is {}",
                group.size()
            )
            .into());
        }
        let mesh = group.group().mesh(&[("dp", copies), ("tp", group.size() / copies)])?;
        let tp = TensorGroup::new(mesh.group("tp")?.clone(), group.device())?;
        let dp = TensorGroup::new(mesh.group("dp")?.clone(), group.device())?;
        let vars = VarMap::new();
        let model = Llama::load(&tp, config, &checkpoint.with_var_map(&vars))?;
        let parallel = DataParallel::from_var_map(&dp, &vars)?;
        Ok(Self { mesh, tp, dp, vars, model, parallel })
    }

    /// Predicts each token of `window` from those before it.
    pub fn step(&mut self, window: &[u32]) -> Result<Step> {
        let loss = loss(&self.model, window)?;
        let mut gradients = loss.backward()?;
        self.parallel.average(&mut gradients)?;
        Ok(Step {
            loss: self.dp.all_reduce(&loss.detach(), ReduceOp::Avg)?.to_scalar()?,
            gradients,
        })
    }

    /// The first copy of the model gathers its weights, and rank 0 writes them.
    fn save(&self, files: &ModelFiles, folder: &Path) -> Result<()> {
        if self.dp.rank() != 0 {
            return Ok(());
        }
        let mut weights = HashMap::new();
        for (name, var) in by_name(&self.vars) {
            let whole = self.gather(&name, &var.detach())?;
            if self.tp.rank() == 0 {
                weights.insert(name, whole.to_device(&Device::Cpu)?);
            }
        }
        if self.tp.rank() == 0 {
            candle_core::safetensors::save(&weights, folder.join(WEIGHTS))?;
            files.copy_settings_to(folder)?;
        }
        Ok(())
    }

    /// The whole of the weight of this name, or of its gradient, from this rank's part.
    pub fn gather(&self, name: &str, part: &Tensor) -> Result<Tensor> {
        let Some(dim) = Llama::sharded_dim(name) else { return Ok(part.clone()) };
        let counts = self.tp.group().all_gather_value(&part.dim(dim)?)?;
        Ok(self.tp.all_gather_uneven(part, dim, &counts)?)
    }
}

pub fn loss(model: &Llama, window: &[u32]) -> Result<Tensor> {
    let inputs = &window[..window.len() - 1];
    let logits = model.logits(&model.hidden_states(inputs, &mut Cache::default())?)?;
    Ok(candle_nn::loss::cross_entropy(&logits, &Tensor::new(&window[1..], logits.device())?)?)
}

/// The `Var`s in an order that is the same on all ranks.
pub fn by_name(vars: &VarMap) -> BTreeMap<String, Var> {
    vars.data().lock().expect("no thread panics with the lock").clone().into_iter().collect()
}
