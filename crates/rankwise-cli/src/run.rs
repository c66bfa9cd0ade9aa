//! `rankwise run`: starts the ranks of a program on this machine.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use rankwise::__private::HINTS_VARIABLE;
use rankwise::Result;
use rankwise_backend::__private::{INSTALL_DIR, program_folder};
use rankwise_launch::Job;
use rankwise_store::__private::parse_duration;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::job::parse_positive)]
    ranks: usize,
    /// Set RANKWISE_BACKEND in the ranks
    #[arg(long, value_name = "B")]
    backend: Option<OsString>,
    #[command(flatten)]
    hints: crate::hints::Args,
    /// Let the other ranks run on after one has failed
    #[arg(long)]
    keep_going: bool,
    /// Start a failed rank again as a newcomer, up to N times in all; implies --keep-going
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    respawn: usize,
    /// Put all ranks on GPU 0; nccl then goes through loopback sockets, and cuda-ipc stays fast
    #[arg(long)]
    share_gpu: bool,
    /// How long the ranks get to end after SIGTERM or Ctrl-C, before they are killed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_grace)]
    grace: Option<Duration>,
    /// Exit with the status of the first rank that fails, or 128 plus its signal
    #[arg(long)]
    pass_exit_code: bool,
    /// Put `[rank N] ` before each line of output
    #[arg(long)]
    tag_output: bool,
    /// Also append each rank's output to DIR/rank-N.log
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Unlike a timeout, a grace period may be zero.
fn parse_grace(text: &str) -> Result<Duration, String> {
    if text.trim().trim_end_matches(char::is_alphabetic).trim().parse() == Ok(0.0) {
        return Ok(Duration::ZERO);
    }
    parse_duration(text).map_err(|error| error.message().into())
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mut job = Job::new(&args.command[0], &args.command[1..], args.ranks)
        .keep_going(args.keep_going)
        .respawn(args.respawn)
        .share_gpu(args.share_gpu)
        .tag_output(args.tag_output);
    if let Some(grace) = args.grace {
        job = job.grace(grace);
    }
    if let Some(folder) = &args.log_dir {
        job = job.log_dir(folder);
    }
    if let Some(backend) = &args.backend {
        job = job.env("RANKWISE_BACKEND", backend);
    }
    if let Some(hints) = args.hints.as_variable()? {
        job = job.env(HINTS_VARIABLE, hints);
    }
    // The ranks should find the plugins that are installed beside this program, as `doctor` does.
    if let Some(folder) = program_folder() {
        job = job.env(INSTALL_DIR, folder);
    }
    let outcome = crate::job::launch(job)?;
    if args.pass_exit_code {
        return Ok(outcome.exit_code().into());
    }
    Ok(crate::output::exit_code(outcome.is_success()))
}
