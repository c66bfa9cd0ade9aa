//! How a job ended.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rankwise_backend::RankList;

/// How a job ended. It displays as one line that names the first rank to fail.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Outcome {
    /// The ranks that failed by themselves, in the order of their exits.
    pub(crate) failures: Vec<RankFailure>,
    /// The ranks that were still running when the launcher began to stop the job.
    pub(crate) stopped: Vec<usize>,
    /// The ranks that the job's own diagnosis had named when the first rank failed.
    pub(crate) blamed: Vec<usize>,
    /// The first exit code other than 0, also of a rank that was stopped.
    pub(crate) first_exit_code: u8,
    /// Why some of the ranks' output was not written.
    pub(crate) lost_output: Option<String>,
    /// Why the launcher ended the job, if not for a failed rank.
    pub(crate) stop_reason: Option<StopReason>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StopReason {
    Interrupted,
    OutOfTime,
}

/// The code that a shell would report.
pub(crate) fn exit_code_of(status: ExitStatus) -> u8 {
    match status.signal() {
        Some(signal) => 128 + signal as u8,
        None => status.code().unwrap_or(1) as u8,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct RankFailure {
    pub rank: usize,
    /// The exit status as text, such as `exit status: 7`.
    pub status: String,
    pub exit_code: u8,
}

impl RankFailure {
    fn is_from_signal(&self, signal: i32) -> bool {
        i32::from(self.exit_code) == 128 + signal
    }
}

impl Outcome {
    /// Whether every rank exited with status 0 without being stopped by the launcher, and no output was
    /// lost.
    pub fn is_success(&self) -> bool {
        self.failures.is_empty() && self.stop_reason.is_none() && self.lost_output.is_none()
    }

    /// The status of the first rank that did not exit with 0, or 128 plus the signal that ended it.
    ///
    /// If all exited with 0, even after a signal, this is 0. It is 1 if output was lost or time ran out.
    pub fn exit_code(&self) -> u8 {
        let is_incomplete =
            self.lost_output.is_some() || self.stop_reason == Some(StopReason::OutOfTime);
        if self.first_exit_code == 0 && is_incomplete { 1 } else { self.first_exit_code }
    }

    /// The ranks that failed by themselves, in the order of their exits.
    pub fn failed_ranks(&self) -> impl Iterator<Item = usize> {
        self.failures.iter().map(|failure| failure.rank)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        if let Some(first) = self.failures.first() {
            parts.push(self.describe_failures(first));
        }
        match self.stop_reason {
            Some(StopReason::Interrupted) => parts.push("the job was interrupted".into()),
            Some(StopReason::OutOfTime) => parts.push("the job ran out of time".into()),
            None => {}
        }
        if let Some(cause) = &self.lost_output {
            parts.push(format!("output was lost: {cause}"));
        }
        if parts.is_empty() {
            f.write_str("the job succeeded")
        } else {
            f.write_str(&parts.join("; "))
        }
    }
}

impl Outcome {
    /// A terminal signals the ranks itself, so they may end before the launcher has heard of that signal.
    pub(crate) fn excuse_ranks_ended_by(&mut self, signal: i32) {
        let ended = self.failures.extract_if(.., |failure| failure.is_from_signal(signal));
        self.stopped.extend(ended.map(|failure| failure.rank));
    }

    pub(crate) fn has_rank_ended_by(&self, signal: i32) -> bool {
        self.failures.iter().any(|failure| failure.is_from_signal(signal))
    }

    /// The job has taken `rank` back, so its earlier failures no longer count.
    pub(crate) fn excuse_rank(&mut self, rank: usize) {
        self.failures.retain(|failure| failure.rank != rank);
        self.first_exit_code = self.failures.first().map_or(0, |failure| failure.exit_code);
    }

    fn describe_failures(&self, first: &RankFailure) -> String {
        let mut text = format!("rank {} failed first ({})", first.rank, first.status);
        let mut others: Vec<_> = self.failed_ranks().skip(1).collect();
        others.retain(|&rank| rank != first.rank);
        others.sort_unstable();
        others.dedup();
        if !others.is_empty() {
            text += &format!(", then {}", RankList(&others));
        }
        if !self.stopped.is_empty() {
            let mut stopped = self.stopped.clone();
            stopped.sort_unstable();
            text += &format!("; stopped {}", RankList(&stopped));
        }
        if !self.blamed.is_empty() && self.blamed != [first.rank] {
            text += &format!("; the ranks blamed {}", RankList(&self.blamed));
            if let [blamed] = self.blamed[..]
                && let Some(failure) = self.failures.iter().find(|failure| failure.rank == blamed)
            {
                text += &format!(" ({})", failure.status);
            }
        }
        text
    }
}
