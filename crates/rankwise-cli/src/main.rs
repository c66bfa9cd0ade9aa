//! The `rankwise` program.
//!
//! Each command is a module with its `Args` and a `main`.
//! The doc comments on clap's types are the text of `--help`.

mod bench;
mod check;
mod doctor;
mod hints;
mod job;
mod output;
mod run;
mod trace;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use rankwise::ErrorKind;

use crate::output::{exit_code, print_error};

/// Collective communication for Rust.
///
/// Exit status: 0 success, 1 the job or check failed, 2 wrong usage.
#[derive(Debug, Parser)]
#[command(name = "rankwise", version)]
struct Cli {
    /// This process is one of the ranks that --ranks asked for.
    #[arg(long, hide = true)]
    as_rank: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Start ranks on this machine and host their store
    Run(run::Args),
    /// Time and verify an operation, with the flags and columns of nccl-tests
    Bench(bench::Args),
    /// Put a backend through the conformance suite
    Check(check::Args),
    /// Say which backends, libraries and GPUs are found, and why not the others
    Doctor(doctor::Args),
    /// Read the ranks' dumps and say where they part
    Trace(trace::Args),
}

fn main() -> ExitCode {
    let Cli { as_rank, command } = Cli::parse();
    let result = match command {
        Command::Run(args) => run::main(&args),
        Command::Bench(args) => bench::main(&args, as_rank).map(exit_code),
        Command::Check(args) => check::main(&args, as_rank).map(exit_code),
        Command::Doctor(args) => doctor::main(&args).map(exit_code),
        Command::Trace(args) => trace::main(&args).map(exit_code),
    };
    match result {
        Ok(code) => code,
        Err(error) => {
            print_error(&error);
            let is_usage =
                matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::InvalidConfig);
            ExitCode::from(if is_usage { 2 } else { 1 })
        }
    }
}
