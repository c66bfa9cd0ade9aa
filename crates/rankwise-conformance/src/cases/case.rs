//! One named test of the suite.

use crate::context::Context;
use crate::failure::CaseResult;

type Body = Box<dyn Fn(&Context) -> CaseResult + Send>;

pub struct Case {
    /// The name by which users filter and reports list the case, so it must not change.
    pub name: String,
    /// The case is skipped in a smaller job.
    pub min_ranks: usize,
    /// Why the case cannot run at all, if it cannot.
    pub skip_reason: Option<&'static str>,
    /// What every rank runs.
    pub body: Body,
}

impl Case {
    pub fn new(
        name: impl Into<String>,
        min_ranks: usize,
        body: impl Fn(&Context) -> CaseResult + Send + 'static,
    ) -> Self {
        Self { name: name.into(), min_ranks, skip_reason: None, body: Box::new(body) }
    }

    pub fn skipped(name: impl Into<String>, reason: &'static str) -> Self {
        Self { skip_reason: Some(reason), ..Self::new(name, 1, |_| Ok(())) }
    }
}
