//! The suite's options and entry points.
//!
//! The backend's type is erased on the way in, so the cases are compiled once, in this crate, and not
//! again for every backend and test program.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rankwise::__private::resolve_hints;
use rankwise::{AnyBackend, CommBackend, Device, MemoryStore, Result, Store};

use crate::cases;
use crate::child::ChildCommand;
use crate::context::RankInfo;
use crate::report::{CaseReport, Report};
use crate::runner::Runner;
use crate::timeouts::DEFAULT_CASE_TIMEOUT;
use crate::workload::check_tolerance;

/// The conformance suite for one backend.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    backend: AnyBackend,
    timeout: Duration,
    filter: String,
    skipped: Vec<String>,
    tolerance: f64,
    child_command: Option<ChildCommand>,
    hints: Vec<(String, String)>,
}

impl Suite {
    /// A suite that runs all cases on `backend`.
    pub fn new(backend: impl CommBackend) -> Self {
        Self {
            backend: AnyBackend::new(backend),
            timeout: DEFAULT_CASE_TIMEOUT,
            filter: String::new(),
            skipped: Vec::new(),
            tolerance: 0.0,
            child_command: None,
            hints: Vec::new(),
        }
    }

    /// How long a case may take before it counts as hung; two minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Runs only the cases whose names contain `text`.
    pub fn only(self, text: impl Into<String>) -> Self {
        Self { filter: text.into(), ..self }
    }

    /// Reports the cases whose names contain `text` as skipped. It may be called more than once.
    pub fn skip(mut self, text: impl Into<String>) -> Self {
        self.skipped.push(text.into());
        self
    }

    /// Accepts a lossy backend, such as one that compresses gradients. The default is 0, and a run
    /// with more than 0.5 is an error.
    ///
    /// Each element of a floating-point reduction may then differ from the exact result by `fraction`
    /// times the larger of two magnitudes: that of the exact result, and the largest that the inputs
    /// are drawn from. The inputs and their sums are kept in the range of `f16`.
    ///
    /// Integer reductions and all data that is only moved must still be exact, and no input may change.
    pub fn tolerance(self, fraction: f64) -> Self {
        Self { tolerance: fraction, ..self }
    }

    /// Passes a tuning hint to every group, as [`Builder::hint`](rankwise::Builder::hint) does.
    pub fn hint(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.hints.push((key.into(), value.into()));
        self
    }

    /// Lets the suite start processes to kill and freeze. With these arguments, `program` must call
    /// `run_child`. It is for `rankwise check`, and no part of the API.
    #[doc(hidden)]
    pub fn child_command(self, program: PathBuf, args: Vec<OsString>) -> Self {
        Self { child_command: Some(ChildCommand { program, args }), ..self }
    }

    /// Runs with `ranks` threads as the ranks. On a device backend, rank `r` has device `r`, with a
    /// stream of its own.
    pub fn run_threads(&self, ranks: usize) -> Result<Report> {
        let mut devices = Vec::new();
        for rank in 0..ranks {
            devices.push(Device::for_backend(&self.backend, rank)?.with_new_stream()?);
        }
        let store: Arc<dyn Store> = Arc::new(MemoryStore::new());
        let results: Vec<_> = std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (rank, device) in devices.into_iter().enumerate() {
                let store = Arc::clone(&store);
                threads
                    .push(scope.spawn(move || self.run_rank(rank, ranks, store, device, |_| {})));
            }
            threads.into_iter().map(|thread| thread.join()).collect()
        });
        // The ranks agree on every case, so rank 0's report stands for all of them.
        match results.into_iter().next() {
            Some(Ok(report)) => report,
            Some(Err(panic)) => std::panic::resume_unwind(panic),
            None => Ok(Report::default()),
        }
    }

    /// Runs as one of `size` ranks that share `store`, and calls `progress` after each case.
    ///
    /// A failed case is part of the report. An error means that the run could not go on, for example
    /// because a rank died.
    pub fn run_rank(
        &self,
        rank: usize,
        size: usize,
        store: Arc<dyn Store>,
        device: Device,
        mut progress: impl FnMut(&CaseReport),
    ) -> Result<Report> {
        check_tolerance(self.tolerance)?;
        resolve_hints(&self.backend.info(), &self.hints)?;
        let backend = self.backend.clone();
        let info = RankInfo {
            backend,
            device,
            store,
            rank,
            size,
            tolerance: self.tolerance,
            hints: self.hints.clone(),
        };
        self.run_cases(info, &mut progress)
    }

    fn run_cases(&self, info: RankInfo, progress: &mut dyn FnMut(&CaseReport)) -> Result<Report> {
        let mut runner = Runner::new(info, self.timeout)?;
        let mut cases = cases::all(self.child_command.as_ref());
        cases.retain(|case| case.name.contains(&self.filter));
        for case in &mut cases {
            if self.skipped.iter().any(|text| case.name.contains(text)) {
                case.skip_reason = Some("it was left out on request");
            }
        }
        let last_to_run = cases.iter().rposition(|case| case.skip_reason.is_none());
        let mut report = Report::default();
        for (index, case) in cases.into_iter().enumerate() {
            let name = case.name.clone();
            let is_last = Some(index) == last_to_run;
            let case_report = CaseReport { name, verdict: runner.run(case, is_last)? };
            progress(&case_report);
            report.cases.push(case_report);
        }
        Ok(report)
    }
}
