//! What `bench` and `check` share: they start their own ranks, or are one rank of a job.

use std::ffi::OsString;
use std::time::Duration;

use rankwise::{AnyBackend, CommBackend, Device, Env, Error, Result};
use rankwise_launch::{Job, Outcome};
use rankwise_util::thread::Task;

use crate::hints;
use crate::output::{print_error, reserve_stdout, reserved_stdout};

/// How long the launcher waits for its last line to be written.
const REPORT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
#[group(id = "job")]
pub struct Args {
    /// Start N ranks on this machine [default: be one rank of the job in the environment]
    #[arg(long, value_name = "N", value_parser = parse_positive)]
    ranks: Option<usize>,
    /// The backend: a name such as shm or nccl, nccl:/path/libnccl.so.2, or a plugin's path
    /// [default: RANKWISE_BACKEND, or shm; bench takes tcp across machines]
    #[arg(long, value_name = "B")]
    pub backend: Option<OsString>,
    #[command(flatten)]
    hints: hints::Args,
    /// Put all ranks on GPU 0; nccl then goes through loopback sockets, and cuda-ipc stays fast
    #[arg(long, requires = "ranks")]
    share_gpu: bool,
    /// Print one JSON object per line; what the backend's library prints goes to stderr
    #[arg(long)]
    pub json: bool,
}

/// What a rank needs to build its group.
pub struct RankContext {
    pub env: Env,
    pub backend: AnyBackend,
    pub device: Device,
    pub hints: Vec<(String, String)>,
}

impl Args {
    /// Runs `run_rank` in this process, or starts the copies of this program that `--ranks` asks for.
    /// Each copy gets the same arguments, and comes back here with `as_rank` set.
    ///
    /// `validate` is called with the number of ranks before any is started, so that a mistake in the
    /// arguments is reported once.
    pub fn run(
        &self,
        as_rank: bool,
        validate: impl FnOnce(usize) -> Result<()>,
        run_rank: impl FnOnce(RankContext) -> Result<bool>,
    ) -> Result<bool> {
        if self.json {
            reserve_stdout()?;
        }
        let backend = AnyBackend::open(self.backend.as_deref())?;
        let hints = self.hints.for_backend(&backend.info())?;
        if let Some(ranks) = self.ranks
            && !as_rank
        {
            validate(ranks)?;
            let mut job = Job::of_this_program("--as-rank", ranks)?.share_gpu(self.share_gpu);
            if let Some(stdout) = reserved_stdout() {
                job = job.relay_stdout_to(stdout);
            }
            return Ok(launch(job)?.is_success());
        }
        let env = Env::read()?;
        validate(env.size())?;
        let device = Device::for_rank(&backend)?;
        run_rank(RankContext { env, backend, device, hints })
    }
}

/// Runs `job`, and reports a failure on stderr.
pub fn launch(job: Job) -> Result<Outcome> {
    // The launcher builds no group, but it hosts the store, whose warnings `RANKWISE_LOG` should show.
    rankwise::__private::start_logging()?;
    let outcome = job.forward_signals(true).run()?;
    if !outcome.is_success() {
        // Signals no longer end this process, so it must not wait for ever for a stderr that nobody reads.
        let report = outcome.to_string();
        let printing = Task::spawn("report", move || print_error(report));
        let _ =
            printing.map_err(|cause| Error::system("start a thread", cause))?.wait(REPORT_TIMEOUT);
    }
    Ok(outcome)
}

pub fn parse_whole_number(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().map_err(|_| "expected a whole number")
}

pub fn parse_positive(text: &str) -> Result<usize, &'static str> {
    match parse_whole_number(text) {
        Ok(number) if number > 0 => Ok(number),
        _ => Err("expected a whole number above 0"),
    }
}
