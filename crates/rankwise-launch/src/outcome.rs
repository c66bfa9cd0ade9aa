//! How a job ended.

use std::fmt;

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
    /// Why the launcher ended the job, if not for a failed rank. It completes "the job ...".
    pub(crate) stop_reason: Option<&'static str>,
}

#[derive(Clone, Debug)]
pub(crate) struct RankFailure {
    pub rank: usize,
    /// The exit status as text, such as `exit status: 7`.
    pub status: String,
}

impl Outcome {
    /// Whether every rank exited with status 0 without being stopped by the launcher.
    pub fn is_success(&self) -> bool {
        self.failures.is_empty() && self.stop_reason.is_none()
    }

    /// The ranks that failed by themselves, in the order of their exits.
    pub fn failed_ranks(&self) -> impl Iterator<Item = usize> {
        self.failures.iter().map(|failure| failure.rank)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(first) = self.failures.first() else {
            return write!(f, "the job {}", self.stop_reason.unwrap_or("succeeded"));
        };

        write!(f, "rank {} failed first ({})", first.rank, first.status)?;
        let mut others: Vec<_> = self.failed_ranks().skip(1).collect();
        others.sort_unstable();
        if !others.is_empty() {
            write!(f, ", then {}", RankList(&others))?;
        }
        if !self.stopped.is_empty() {
            let mut stopped = self.stopped.clone();
            stopped.sort_unstable();
            write!(f, "; stopped {}", RankList(&stopped))?;
        }
        if !self.blamed.is_empty() && self.blamed != [first.rank] {
            write!(f, "; the ranks blamed {}", RankList(&self.blamed))?;
            if let [blamed] = self.blamed[..]
                && let Some(failure) = self.failures.iter().find(|failure| failure.rank == blamed)
            {
                write!(f, " ({})", failure.status)?;
            }
        }
        if let Some(reason) = self.stop_reason {
            write!(f, "; the job {reason}")?;
        }
        Ok(())
    }
}
