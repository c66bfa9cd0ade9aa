//! Runs GPT-2 tensor-parallel on the CPU. Each rank loads only its share of the weights.
//!
//! ```text
//! cargo run --release --example gpt2 -- --ranks 2 "The meaning of life is"
//! ```

mod model;
mod shards;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use candle_core::Device;
use clap::Parser;
use hf_hub::api::sync::ApiBuilder;
use rankwise::Env;
use rankwise_candle::TensorGroup;
use rankwise_launch::run_as_ranks;
use tokenizers::Tokenizer;

use crate::model::Gpt2;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Continues PROMPT with the likeliest tokens.
#[derive(Parser)]
struct Args {
    #[arg(default_value = "The meaning of life is")]
    prompt: String,
    /// A name on the model hub, or a folder with config.json, tokenizer.json and model.safetensors
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// How many tokens to add
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// Start N ranks on this machine [default: be one rank of the job in the environment]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
}

fn main() -> ExitCode {
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("gpt2: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: &Args) -> Result<()> {
    if let Some(ranks) = args.ranks
        && let Some(outcome) = run_as_ranks(ranks, |job| job)?
    {
        return if outcome.is_success() { Ok(()) } else { Err(outcome.to_string().into()) };
    }
    let group = TensorGroup::from_env(&Device::Cpu)?;
    let (tokens, text) = generate(&group, args)?;
    if group.rank() == 0 {
        println!("{}{text}\ntokens={tokens:?}", args.prompt);
    }
    Ok(group.group().destroy()?)
}

fn generate(group: &TensorGroup, args: &Args) -> Result<(Vec<u32>, String)> {
    // One rank of each machine downloads, however long that takes.
    if Env::read()?.local_rank() == 0 {
        files(&args.model)?;
    }
    group.group().with_timeout(None).barrier()?;
    let [config, tokenizer, weights] = files(&args.model)?;
    let tokenizer = Tokenizer::from_file(tokenizer)?;
    let mut model = Gpt2::load(group, &serde_json::from_slice(&std::fs::read(config)?)?, &weights)?;

    let mut input = tokenizer.encode(&*args.prompt, false)?.get_ids().to_vec();
    if input.is_empty() || input.len().saturating_add(args.tokens) > model.context() {
        return Err(format!(
            "the prompt must not be empty, and with --tokens must fit in {} tokens",
            model.context()
        )
        .into());
    }
    let mut tokens = Vec::new();
    while tokens.len() < args.tokens {
        input = vec![model.next_token(&input)?];
        tokens.extend(&input);
    }
    let text = tokenizer.decode(&tokens, false)?;
    Ok((tokens, text))
}

fn files(model: &str) -> Result<[PathBuf; 3]> {
    let find = |name: &str| -> Result<PathBuf> {
        if Path::new(model).is_dir() {
            let file = Path::new(model).join(name);
            return if file.is_file() {
                Ok(file)
            } else {
                Err(format!("{model} has no {name}").into())
            };
        }
        let file = ApiBuilder::from_env().build()?.model(model.into()).get(name);
        Ok(file.map_err(|cause| {
            format!("{model} is no folder, and the model hub does not give its {name}: {cause}")
        })?)
    };
    Ok([find("config.json")?, find("tokenizer.json")?, find("model.safetensors")?])
}

#[test]
#[ignore = "needs the model hub and Python's transformers; `just test-gpt2` installs that"]
fn one_two_and_three_ranks_give_the_tokens_of_transformers() {
    let args = Args::parse_from(["gpt2"]);
    let expected = std::env::var("EXPECTED").unwrap_or_else(|_| {
        let python = std::env::var_os("RANKWISE_TEST_PYTHON")
            .expect("RANKWISE_TEST_PYTHON names a Python with transformers");
        let mut reference = std::process::Command::new("timeout");
        reference.arg("600").arg(python).args([
            "-c",
            include_str!("reference.py"),
            &args.model,
            &args.prompt,
            "40",
        ]);
        let output = reference.stderr(std::process::Stdio::inherit()).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    });
    rankwise_tests::Ranks::processes(&[1, 2, 3]).env("EXPECTED", &expected).run(|| {
        let (tokens, _) = generate(&TensorGroup::from_env(&Device::Cpu).unwrap(), &args).unwrap();
        assert_eq!((format!("{tokens:?}"), tokens.len()), (expected.trim().into(), 40));
    });
}
