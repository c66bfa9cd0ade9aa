//! The data-parallel loop: each rank takes a share of one global batch, and `rankwise-ddp` averages
//! the gradients.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use rankwise::{DeviceBuffer, ProcessGroup, ReduceOp};
use rankwise_ddp::{Builder, DataParallel, hooks};

use crate::Result;
use crate::model::{self, BYTES, MOMENTUM_DECAY, Replica, SHAPES, VARIANCE_DECAY};
use crate::progress::Progress;

pub const DEFAULT_STEPS: usize = 500;
/// The same at any number of ranks, so they all learn the same model.
const GLOBAL_BATCH: usize = 512;
const LEARNING_RATE: f32 = 0.02;
const EVALUATION_BATCH: usize = 1 << 14;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Hook {
    #[value(alias = "all_reduce", alias = "all-reduce")]
    Allreduce,
    F16,
    Bf16,
    Powersgd,
}

impl Hook {
    fn install(self, builder: Builder) -> Result<Builder> {
        Ok(match self {
            Self::Allreduce => builder,
            Self::F16 => builder.hook(hooks::F16),
            Self::Bf16 => builder.hook(hooks::BF16),
            Self::Powersgd => builder.hook(hooks::PowerSgd::new(8)?.after(10)),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub steps: usize,
    pub hook: Hook,
}

pub struct Trained {
    /// The bytes that this rank passed to collectives in the last step.
    pub bytes_per_step: usize,
    /// Mean nats per byte over the whole text.
    pub loss: f64,
    /// A hash of the weights, which are the same on all ranks.
    pub checksum: u64,
}

pub fn train(
    group: &ProcessGroup,
    mut replica: impl Replica,
    text: &[u8],
    settings: Settings,
) -> Result<Trained> {
    let Settings { steps, hook } = settings;
    let mut parallel = hook.install(DataParallel::builder(group))?.build(SHAPES)?;
    // The flight recorder's sequence number before the last step, from which its bytes are counted.
    let mut before_last_step = u64::MAX;
    let progress = Progress::new("training", steps, group.rank() == 0);
    for step in 0..steps {
        let position =
            |sample| model::random((step * GLOBAL_BATCH + sample) as u64) as usize % text.len();
        let windows: Vec<_> = share(group, GLOBAL_BATCH)
            .map(|sample| model::window(text, position(sample)))
            .collect();
        if step + 1 == steps {
            before_last_step = group.dump().operations.last().map_or(0, |last| last.sequence);
        }
        replica.backward(&windows, group.size() as f32 / GLOBAL_BATCH as f32)?;
        for parameter in (0..SHAPES.len()).rev() {
            parallel.ready(parameter, &replica.gradient(parameter))?;
        }
        parallel.finish()?;
        for parameter in 0..SHAPES.len() {
            parallel.read(parameter, &mut replica.gradient(parameter))?;
        }
        replica.update(learning_rate(step, steps))?;
        progress.advance(1);
    }
    drop(progress);
    let last_step =
        group.dump().operations.into_iter().filter(|call| call.sequence > before_last_step);
    let bytes_per_step = last_step.filter_map(|call| call.bytes).sum();

    let loss = evaluate(group, &mut replica, text)?;
    let weights = replica.weights()?;
    let own: &[u8] = bytemuck::cast_slice(&weights);
    if group.broadcast_bytes(own, 0)? != own {
        return Err(format!("the weights of rank {} differ from rank 0's", group.rank()).into());
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(own);
    Ok(Trained { bytes_per_step, loss, checksum: hasher.finish() })
}

/// This rank's part of `0..total`.
fn share(group: &ProcessGroup, total: usize) -> Range<usize> {
    total * group.rank() / group.size()..total * (group.rank() + 1) / group.size()
}

/// The learning rate. It falls to zero, and includes Adam's correction for moments that start at zero.
fn learning_rate(step: usize, steps: usize) -> f32 {
    let bias_correction = |decay: f32| 1.0 - decay.powf(step as f32 + 1.0);
    let remaining = 1.0 - step as f32 / steps as f32;
    LEARNING_RATE * remaining * bias_correction(VARIANCE_DECAY).sqrt()
        / bias_correction(MOMENTUM_DECAY)
}

fn evaluate(group: &ProcessGroup, replica: &mut impl Replica, text: &[u8]) -> Result<f64> {
    let positions = share(group, text.len());
    let mut nats = 0.0;
    let progress = Progress::new("evaluating", positions.len(), group.rank() == 0);
    for start in positions.clone().step_by(EVALUATION_BATCH) {
        let batch = (start..positions.end).take(EVALUATION_BATCH);
        let windows: Vec<_> = batch.map(|position| model::window(text, position)).collect();
        nats += replica.loss(&windows)?;
        progress.advance(windows.len());
    }
    let mut total = DeviceBuffer::from_slice(group.device(), &[nats])?;
    group.all_reduce(&mut total, ReduceOp::Sum)?;
    group.synchronize()?;
    Ok(total.to_vec::<f64>()?[0] / text.len() as f64)
}

/// The loss of the best model that looks at one byte only: the mark to beat.
pub fn bigram_entropy(text: &[u8]) -> f64 {
    let mut counts = vec![[0.0_f64; BYTES]; BYTES];
    for pair in text.windows(2) {
        counts[usize::from(pair[0])][usize::from(pair[1])] += 1.0;
    }
    let mut nats = 0.0;
    for row in &counts {
        let total: f64 = row.iter().sum();
        for count in row.iter().filter(|&&count| count > 0.0) {
            nats += count * (total / count).ln();
        }
    }
    nats / (text.len() - 1).max(1) as f64
}
