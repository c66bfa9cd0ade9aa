//! Programs that start their own ranks.

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::Env;

use crate::{Job, Outcome};

/// Holds the process id of the parent that has started this program as its ranks.
const PARENT_VARIABLE: &str = "RANKWISE_STARTED_BY";

/// Runs this program as `ranks` ranks. Call it at the start of `main`.
///
/// In the process that the user has started, it starts copies with the same arguments, waits for them,
/// and returns how they ended. In those copies it returns `None`, and they go on as the ranks. It does so
/// too if a launcher has started that many ranks already.
///
/// `configure` sets the job's options. Signals and the terminal reach the ranks as under `rankwise run`.
///
/// ```no_run
/// use std::process::ExitCode;
///
/// fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
///     if let Some(outcome) = rankwise_launch::run_as_ranks(4, |job| job)? {
///         return Ok(outcome.exit_code().into());
///     }
///     // This is a rank, so `ProcessGroup::from_env` finds the others.
///     Ok(ExitCode::SUCCESS)
/// }
/// ```
pub fn run_as_ranks(ranks: usize, configure: impl FnOnce(Job) -> Job) -> Result<Option<Outcome>> {
    let parent = std::os::unix::process::parent_id().to_string();
    if std::env::var_os(PARENT_VARIABLE).is_some_and(|started_by| started_by == *parent) {
        return Ok(None);
    }
    // A stray `MASTER_ADDR` does not matter, since the ranks get their own.
    let env = if Env::has_rank_variable() { Some(Env::read()?) } else { None };
    if let Some(env) = env.filter(|env| env.size() > 1) {
        if env.size() == ranks {
            return Ok(None);
        }
        let message = format!(
            "this program is to start {ranks} ranks, but is itself one of {} (from {}); start it only \
             once, or ask for that many ranks",
            env.size(),
            env.launcher()
        );
        return Err(Error::new(ErrorKind::InvalidConfig, message));
    }
    let job = Job::of_this_program_with(std::env::args_os().skip(1), ranks)?
        .env(PARENT_VARIABLE, std::process::id().to_string());
    configure(job).run().map(Some)
}
