//! Trains a small byte-level language model on a text file, data-parallel.
//!
//! ```text
//! cargo run --release --example train -- --ranks 2 LICENSE-APACHE
//! ```

mod cpu;
mod gpu;
mod model;
mod progress;
#[cfg(test)]
mod tests;
mod training;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use rankwise::{AnyBackend, CommBackend, Device, Env, ProcessGroup};
use rankwise_launch::run_as_ranks;

use crate::training::{Hook, Settings, Trained};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

/// Trains a byte-level language model on FILE, and prints its loss in nats per byte.
#[derive(Debug, Parser)]
struct Args {
    /// Any text
    file: PathBuf,
    /// Start N ranks on this machine [default: be one rank of the job in the environment]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// shm trains on the CPU, nccl on a GPU for each rank, cuda-ipc on one GPU
    /// [default: RANKWISE_BACKEND, or shm on one machine and tcp on several]
    #[arg(long)]
    backend: Option<std::ffi::OsString>,
    /// Put all ranks on GPU 0
    #[arg(long, requires = "ranks")]
    share_gpu: bool,
    /// Optimiser steps
    #[arg(long, default_value_t = training::DEFAULT_STEPS)]
    steps: usize,
    /// How gradients are sent
    #[arg(long, value_enum, ignore_case = true, default_value = "allreduce")]
    hook: Hook,
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // The line is written in one piece, so that the ranks' messages do not mix.
            let line = format!("train: {error}\n");
            eprint!("{line}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<()> {
    let text = read(&args.file)?;
    let backend = AnyBackend::open(args.backend.as_deref())?;
    if let Some(ranks) = args.ranks
        && let Some(outcome) = run_as_ranks(ranks, |job| job.share_gpu(args.share_gpu))?
    {
        return if outcome.is_success() { Ok(()) } else { Err(outcome.to_string().into()) };
    }

    let group = join(backend)?;
    let trained = train(&group, &text, Settings { steps: args.steps, hook: args.hook })?;
    group.destroy()?;
    if group.rank() == 0 {
        println!("weights={:016x} on each of {} ranks", trained.checksum, group.size());
        println!("bytes_sent_per_step={}", trained.bytes_per_step);
        println!("bigram_entropy={:.4}", training::bigram_entropy(&text));
        println!("loss={:.4}", trained.loss);
    }
    Ok(())
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let text =
        std::fs::read(file).map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
    if text.is_empty() {
        return Err(format!("{} is empty; give a file with some text", file.display()).into());
    }
    Ok(text)
}

fn join(backend: AnyBackend) -> Result<ProcessGroup> {
    let env = Env::read()?;
    let device = match backend.info().device_kind.as_str() {
        "cuda" => Device::cuda(Device::for_rank(&backend)?.id().ordinal())?,
        _ => Device::host(),
    };
    Ok(ProcessGroup::builder(device).env(env).build_with(backend)?)
}

fn train(group: &ProcessGroup, text: &[u8], settings: Settings) -> Result<Trained> {
    let weights = model::initial_weights();
    match group.device().as_cuda_stream() {
        Some(stream) => training::train(group, gpu::Gpu::new(stream, &weights)?, text, settings),
        None => training::train(group, cpu::Cpu::new(weights), text, settings),
    }
}
