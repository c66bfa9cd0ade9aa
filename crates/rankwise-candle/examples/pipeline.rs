//! Pipeline parallelism over links. Each rank is a stage, and alternates one forward and one backward
//! pass (the 1F1B schedule). The gradients are checked against those of the whole model on one rank.
//!
//! ```text
//! cargo build --release --example pipeline
//! rankwise run --ranks 4 -- target/release/examples/pipeline
//! ```

use std::collections::VecDeque;

use candle_core::{DType, Device, Result, Tensor, Var, bail};
use clap::Parser;
use rankwise::ReduceOp;
use rankwise_candle::{TensorGroup, TensorLink};

const LAYERS: usize = 4;
const WIDTH: usize = 32;

/// Runs one step of a four-layer model on 1, 2 or 4 ranks.
#[derive(Parser)]
struct Args {
    /// The size of one microbatch's activations, in MiB
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(1..=1024))]
    mebibytes: u16,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    microbatches: u16,
    /// Needs the cuda feature
    #[arg(long)]
    gpu: bool,
}

fn main() -> Result<()> {
    run(&Args::parse())
}

fn run(args: &Args) -> Result<()> {
    let device = if args.gpu {
        let gpu = rankwise::Device::cuda_for_rank().map_err(rankwise_candle::Error::from)?;
        Device::new_cuda(gpu.id().ordinal())?
    } else {
        Device::Cpu
    };
    let group = TensorGroup::from_env(&device)?;
    let stage = group.rank();
    let stages = group.size();
    if !LAYERS.is_multiple_of(stages) {
        bail!("{LAYERS} layers do not divide among {stages} ranks; use 1, 2 or 4");
    }
    let rows = (usize::from(args.mebibytes) << 20) / (WIDTH * size_of::<f32>());
    let microbatches = usize::from(args.microbatches);
    let layers = LAYERS * stage / stages..LAYERS * (stage + 1) / stages;
    let mut own = Stage::new(layers, rows, &device)?;
    if stage > 0 {
        own.previous = Some(group.link(stage - 1)?);
    }
    if stage + 1 < stages {
        own.next = Some(group.link(stage + 1)?);
    }
    let later_stages = stages - 1 - stage;
    let gradients = group.all_gather(&own.step(microbatches, later_stages)?, 0)?;

    let mut error = Tensor::new(0_f32, &device)?;
    if stage == 0 {
        let expected = Stage::new(0..LAYERS, rows, &device)?.step(microbatches, 0)?;
        error = ((gradients - &expected)?.abs()?.max_all()? / expected.abs()?.max_all()?)?;
    }
    let error = group.all_reduce(&error, ReduceOp::Sum)?.to_scalar::<f32>()?;
    group.group().destroy().map_err(rankwise_candle::Error::from)?;
    if stage == 0 {
        println!(
            "{stages} stages, {} MiB activations: the gradients are within {error:e} of one rank's",
            args.mebibytes
        );
    }
    if error < 1e-5 { Ok(()) } else { bail!("the gradients differ") }
}

/// The layers of one rank, and its links to the neighbouring stages.
struct Stage {
    weights: Vec<Var>,
    rows: usize,
    device: Device,
    previous: Option<TensorLink>,
    next: Option<TensorLink>,
}

/// A microbatch between its forward and its backward pass.
struct Activations {
    input: Tensor,
    output: Tensor,
}

/// Deterministic data for weights and inputs, which differs for each `phase`.
fn synthetic_data(rows: usize, phase: usize, device: &Device) -> Result<Tensor> {
    let column =
        Tensor::arange(0.0, rows as f32, device)?.affine(0.7, phase as f64)?.sin()?.unsqueeze(1)?;
    column.broadcast_mul(&Tensor::arange(1.0, WIDTH as f32 + 1.0, device)?)?.sin()
}

impl Stage {
    fn new(layers: std::ops::Range<usize>, rows: usize, device: &Device) -> Result<Self> {
        let weights = layers
            .map(|layer| Var::from_tensor(&(synthetic_data(WIDTH, layer, device)? * 0.3)?))
            .collect::<Result<_>>()?;
        Ok(Self { weights, rows, device: device.clone(), previous: None, next: None })
    }

    /// Returns the gradients of this stage's layers. The stage first runs `warmup` forward passes, one
    /// for each later stage, so that none of those is idle.
    fn step(&self, microbatches: usize, warmup: usize) -> Result<Tensor> {
        let mut total =
            Tensor::zeros((self.weights.len(), WIDTH, WIDTH), DType::F32, &self.device)?;
        let mut in_flight = VecDeque::new();
        for tick in 0..microbatches + warmup {
            if tick < microbatches {
                in_flight.push_back(self.forward(tick)?);
            }
            if tick < warmup {
                continue;
            }
            if let Some(oldest) = in_flight.pop_front() {
                total = (total + self.backward(&oldest)?)?;
            }
        }
        Ok(total)
    }

    fn forward(&self, microbatch: usize) -> Result<Activations> {
        let input = match &self.previous {
            // The input is made a `Var` so that it gets a gradient, which the previous stage needs.
            Some(link) => {
                Var::from_tensor(&link.recv((self.rows, WIDTH), DType::F32)?)?.into_inner()
            }
            None => synthetic_data(self.rows, 10 + microbatch, &self.device)?,
        };
        let mut output = input.clone();
        for weight in &self.weights {
            output = output.matmul(weight)?.relu()?;
        }
        if let Some(link) = &self.next {
            link.send(&output)?;
        }
        Ok(Activations { input, output })
    }

    fn backward(&self, activations: &Activations) -> Result<Tensor> {
        let Activations { input, output } = activations;
        let loss = match &self.next {
            // candle cannot start a backward pass from a given gradient. So this builds a loss whose
            // gradient with respect to the output is the one that the next stage sends.
            Some(link) => (output * link.recv(output.shape(), DType::F32)?)?.sum_all()?,
            None => output.sqr()?.mean_all()?,
        };
        let gradients = loss.backward()?;
        let gradient_of = |tensor: &Tensor| {
            gradients.get(tensor).ok_or_else(|| candle_core::Error::msg("no gradient"))
        };
        if let Some(link) = &self.previous {
            link.send(gradient_of(input)?)?;
        }
        let mut weight_gradients = Vec::new();
        for weight in &self.weights {
            weight_gradients.push(gradient_of(weight)?);
        }
        Tensor::stack(&weight_gradients, 0)
    }
}

#[test]
fn two_and_four_stages_get_the_gradients_of_one() {
    rankwise_tests::Ranks::processes(&[2, 4]).run(|| run(&Args::parse_from(["pipeline"])).unwrap());
}

#[test]
#[ignore = "needs a GPU, and the cuda feature"]
fn on_nccl_too() {
    rankwise_tests::Ranks::sharing_a_gpu(&[2, 4])
        .run(|| run(&Args::parse_from(["pipeline", "--gpu"])).unwrap());
}
