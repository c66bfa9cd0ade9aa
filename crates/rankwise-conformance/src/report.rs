//! The results of a run, and how they are printed.

use std::fmt;

/// The result of a case. All ranks get the same one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "outcome")]
pub enum Verdict {
    /// The case passed on every rank.
    Passed,
    /// The case failed or hung. The text comes from the first rank to report that.
    Failed(String),
    /// The case did not run, for the reason given.
    Skipped(String),
}

/// One case of a run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CaseReport {
    /// The case's name, such as `all_reduce/sizes`.
    pub name: String,
    /// The case's result.
    pub verdict: Verdict,
}

impl fmt::Display for CaseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.verdict {
            Verdict::Passed => write!(f, "ok      {}", self.name),
            Verdict::Failed(reason) => write!(f, "FAILED  {}: {reason}", self.name),
            Verdict::Skipped(reason) => write!(f, "skipped {}: {reason}", self.name),
        }
    }
}

/// A whole run. It displays as the cases that did not pass, and then the totals.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Report {
    /// The cases, in the order in which they ran.
    pub cases: Vec<CaseReport>,
}

impl Report {
    /// The number of cases that passed.
    pub fn passed(&self) -> usize {
        self.cases.iter().filter(|case| case.verdict == Verdict::Passed).count()
    }

    /// The number of cases that failed.
    pub fn failed(&self) -> usize {
        self.cases.iter().filter(|case| matches!(case.verdict, Verdict::Failed(_))).count()
    }

    /// The number of cases that did not run.
    pub fn skipped(&self) -> usize {
        self.cases.len() - self.passed() - self.failed()
    }

    /// Whether something passed and nothing failed.
    pub fn is_success(&self) -> bool {
        self.passed() > 0 && self.failed() == 0
    }

    /// The totals, as one line.
    pub fn summary(&self) -> String {
        format!("{} passed, {} failed, {} skipped", self.passed(), self.failed(), self.skipped())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for case in &self.cases {
            if case.verdict != Verdict::Passed {
                writeln!(f, "{case}")?;
            }
        }
        f.write_str(&self.summary())
    }
}
