//! The argument of [`CommBackend::launch`](crate::CommBackend::launch).

use std::fmt;

use crate::{Deadline, Error, ErrorKind, Op, Result, Stream};

/// What [`CommBackend::launch`](crate::CommBackend::launch) is asked to do.
///
/// To pass it on with a change, copy it and assign to the fields. That keeps those that are added later.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// The operation.
    pub op: &'a Op<'a>,
    /// The sequence number of the application's call on this rank, as the group's dump shows it.
    pub sequence: u64,
    /// A hash of the call's description. It is equal on all ranks that agree about a collective. Each
    /// [`Transfer`](crate::Transfer) has its own.
    pub fingerprint: u64,
    /// Says when to stop waiting for peers.
    pub deadline: &'a Deadline<'a>,
    /// The stream to queue on; null on the host.
    pub stream: Stream,
    /// This rank's factor for [`PreMulSum`](crate::ReduceOp::PreMulSum); see [`premul_factor`](Self::premul_factor()).
    pub premul_factor: Option<f64>,
    /// Where the application made the call.
    pub site: CallSite<'a>,
}

impl<'a> Launch<'a> {
    /// Describes a launch with no factor and no call site.
    #[inline]
    pub fn new(
        op: &'a Op<'a>,
        sequence: u64,
        fingerprint: u64,
        deadline: &'a Deadline<'a>,
        stream: Stream,
    ) -> Self {
        let site = CallSite::default();
        Self { op, sequence, fingerprint, deadline, stream, premul_factor: None, site }
    }

    /// What this rank's input is multiplied by in a [`PreMulSum`](crate::ReduceOp::PreMulSum).
    ///
    /// A group always sets it. It is missing only if a backend that wraps this one has dropped it.
    pub fn premul_factor(&self) -> Result<f64> {
        let message =
            "premul_sum has lost its factor; a wrapper must pass on a copy of its `Launch`";
        self.premul_factor.ok_or_else(|| Error::new(ErrorKind::Backend, message))
    }
}

/// The source line and the label of an application's call. It displays as `"label" at file:line`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CallSite<'a> {
    /// The source file; empty if it is unknown.
    pub file: &'a str,
    /// The line in that file.
    pub line: u32,
    /// The label of the handle that the call was made on.
    pub label: Option<&'a str>,
}

impl fmt::Display for CallSite<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(label) = self.label {
            write!(f, "{label:?} ")?;
        }
        if self.file.is_empty() {
            return f.write_str("at an unknown line");
        }
        write!(f, "at {}:{}", self.file, self.line)
    }
}
