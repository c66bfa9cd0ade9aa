//! Runs the cases on one rank, and agrees with the other ranks on each result.
//!
//! A case goes through these steps:
//!
//! 1. It runs on a thread of its own, so that the runner survives a hang or a panic.
//! 2. A rank on which it fails, or cannot run, writes the reason to the store. The first write wins.
//! 3. All ranks pass a store barrier, and then read that key, so they all get the same result.
//! 4. After a failure, each rank aborts the case's groups, which unblocks the case's thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise::{Error, ErrorKind, ProcessGroup, Result};
use rankwise_util::thread::{self, Task, Unfinished};

use crate::cases::Case;
use crate::context::{Context, RankInfo};
use crate::failure::{CaseResult, Failure};
use crate::report::Verdict;
use crate::timeouts::{CASE_END_MARGIN, CASE_POLL_INTERVAL, UNWIND_TIMEOUT};

const HANG_HINT: &str = "look for a call that waits for something that never comes. Such a call \
                         must end once `deadline.check()` fails or `abort` is called, and `abort`, \
                         `dump` and `health` must not wait for it";

/// The start of a reason in the store that skips the case. Any other reason fails it.
const SKIP_PREFIX: &str = "skipped: ";

pub struct Runner {
    info: Arc<RankInfo>,
    timeout: Duration,
    /// Counts the runs that have used this store, so that each has keys of its own.
    run_number: i64,
    /// The group that the last case left for the next one.
    shared_group: Option<ProcessGroup>,
}

impl Runner {
    pub fn new(info: RankInfo, timeout: Duration) -> Result<Self> {
        let run_number = info.store.add(&format!("check/runs/{}", info.rank), 1)?;
        Ok(Self { info: Arc::new(info), timeout, run_number, shared_group: None })
    }

    /// Runs `case`. An error means that the ranks could not agree on its result.
    pub fn run(&mut self, case: Case, is_last: bool) -> Result<Verdict> {
        if self.info.size < case.min_ranks {
            return Ok(Verdict::Skipped(format!("it needs {} ranks", case.min_ranks)));
        }
        if let Some(reason) = case.skip_reason {
            return Ok(Verdict::Skipped(reason.into()));
        }
        let name = format!("check {}/{}", self.run_number, case.name);
        let failure_key = format!("{name}/failure");
        let shared_group = self.shared_group.take();
        let context =
            Arc::new(Context::new(Arc::clone(&self.info), name, self.timeout, shared_group));

        let case_context = Arc::clone(&context);
        let task = Task::spawn("check", move || run_and_clean_up(&case, &case_context, is_last))
            .map_err(thread_error)?;
        if let Some(failure) = self.wait_for_case(&task, &failure_key)? {
            let prefix = if matches!(failure, Failure::Skip(_)) { SKIP_PREFIX } else { "" };
            let text = format!("{prefix}rank {}: {failure}", self.info.rank);
            self.info.store.compare_set(&failure_key, b"", text.as_bytes())?;
        }
        self.wait_for_all_ranks(&context.name)?;

        let Some(reason) = self.info.store.get(&failure_key)? else {
            self.shared_group = context.take_shared_group();
            return Ok(Verdict::Passed);
        };
        if reason.starts_with(SKIP_PREFIX.as_bytes()) {
            // The shared group is healthy, and an MPI ends badly after a group that was not destroyed.
            self.shared_group = context.take_shared_group();
        }
        // Cancelling calls the backend's `abort`, which may be the very thing that hangs.
        thread::spawn("check", move || context.cancel()).map_err(thread_error)?;
        let _ = task.wait(UNWIND_TIMEOUT);
        let reason = String::from_utf8_lossy(&reason);
        Ok(match reason.strip_prefix(SKIP_PREFIX) {
            Some(reason) => Verdict::Skipped(reason.into()),
            None => Verdict::Failed(reason.into()),
        })
    }

    /// Waits until the case ends, hangs, or fails on another rank. Returns this rank's reason to fail
    /// the case, if it has one.
    fn wait_for_case(&self, task: &Task<CaseResult>, failure_key: &str) -> Result<Option<Failure>> {
        let start = Instant::now();
        loop {
            match task.wait(CASE_POLL_INTERVAL) {
                Ok(Ok(())) => return Ok(None),
                Ok(Err(failure)) => return Ok(Some(failure)),
                Err(Unfinished::Panicked) => {
                    return Ok(Some(Failure::Assertion("it panicked".into())));
                }
                Err(Unfinished::StillRunning) => {}
            }
            if start.elapsed() >= self.timeout {
                let reason = format!("it hung for {:?}; {HANG_HINT}", self.timeout);
                return Ok(Some(Failure::Assertion(reason)));
            }
            // Another rank's failure decides the case, and this rank may be blocked waiting for it.
            if self.info.store.get(failure_key)?.is_some() {
                return Ok(None);
            }
        }
    }

    fn wait_for_all_ranks(&self, case_name: &str) -> Result<()> {
        let release_key = self.info.enter_barrier(&format!("{case_name}/ended"))?;
        let timeout = self.timeout.saturating_add(CASE_END_MARGIN);
        if self.info.store.wait(&release_key, timeout)?.is_none() {
            let message = format!("a rank died or froze in {case_name}");
            return Err(Error::new(ErrorKind::PeerLost, message));
        }
        Ok(())
    }
}

/// The body of a case's thread. Destroying the groups is part of the case, since it can hang too.
fn run_and_clean_up(case: &Case, context: &Context, is_last: bool) -> CaseResult {
    (case.body)(context)?;
    if is_last {
        // No later case will use the shared group, so it is destroyed with this case's own.
        if let Some(group) = context.take_shared_group() {
            context.track(group);
        }
    }
    context.destroy_own_groups()
}

fn thread_error(cause: std::io::Error) -> Error {
    Error::system("start a thread", cause)
}
