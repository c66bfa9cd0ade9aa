//! Runs a Llama model tensor-parallel, to chat with it or to fine-tune it. Each rank loads only its share of
//! the weights.
//!
//! ```text
//! cargo run --release --example llama -- --ranks 2
//! cargo run --release --example llama -- --ranks 4 --dp 2 --fine-tune notes.txt --save tuned
//! ```

mod chat;
mod config;
mod files;
mod fine_tune;
mod hub;
mod model;
mod template;
#[cfg(test)]
mod tests;

use std::num::NonZero;
use std::process::ExitCode;

use candle_core::Device;
use clap::Parser;
use rankwise_candle::TensorGroup;
use rankwise_launch::{Job, run_as_ranks};

use crate::chat::ChatArgs;
use crate::files::ModelFiles;
use crate::fine_tune::FineTuneArgs;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Answers PROMPT, or else each line that you type, with the likeliest tokens.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    chat: ChatArgs,
    /// A name on the model hub, or a folder with the same files
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Start N ranks on this machine [default: be one rank of the job in the environment]
    #[arg(long, value_name = "N")]
    ranks: Option<NonZero<usize>>,
    /// Give each rank a GPU; needs the cuda feature
    #[arg(long)]
    gpu: bool,
    #[command(flatten, next_help_heading = "Fine-tuning")]
    fine_tune: FineTuneArgs,
}

fn main() -> ExitCode {
    launch_or_run(&Args::parse()).unwrap_or_else(|error| {
        eprintln!("llama: {error}");
        ExitCode::FAILURE
    })
}

fn launch_or_run(args: &Args) -> Result<ExitCode> {
    if let Some(ranks) = args.ranks
        && let Some(outcome) = run_as_ranks(ranks.get(), |job| share_cores(job, ranks))?
    {
        return if outcome.is_success() {
            Ok(ExitCode::SUCCESS)
        } else {
            Err(outcome.to_string().into())
        };
    }
    let group = TensorGroup::from_env(&device(args)?)?;
    if let Err(error) = run(&group, args) {
        group.group().destroy_with_reason(&error).ok();
        return Err(error);
    }
    group.group().destroy()?;
    Ok(ExitCode::SUCCESS)
}

fn run(group: &TensorGroup, args: &Args) -> Result<()> {
    let files = ModelFiles::find_on_all_ranks(group, &args.model)?;
    match &args.fine_tune.fine_tune {
        Some(text) => fine_tune::run(group, &files, text, &args.fine_tune),
        None => chat::run(group, &files, &args.chat),
    }
}

fn device(args: &Args) -> Result<Device> {
    if !args.gpu {
        return Ok(Device::Cpu);
    }
    if !cfg!(feature = "cuda") {
        return Err("--gpu needs a build with `-p rankwise-candle --features cuda`".into());
    }
    Ok(Device::new_cuda(rankwise::Device::cuda_for_rank()?.id().ordinal())?)
}

/// candle would start a thread for every core in each rank.
fn share_cores(job: Job, ranks: NonZero<usize>) -> Job {
    const THREADS: &str = "RAYON_NUM_THREADS";
    if std::env::var_os(THREADS).is_some() {
        return job;
    }
    let threads = candle_core::utils::get_num_threads() / ranks;
    job.env(THREADS, threads.max(1).to_string())
}
