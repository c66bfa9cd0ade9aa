//! How a case reports that it has failed.

use rankwise::Rejected;

/// Why a case failed on this rank.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A call returned an error that the case did not expect.
    #[error(transparent)]
    Error(#[from] rankwise::Error),
    /// One of the case's own checks failed.
    #[error("{0}")]
    Assertion(String),
    /// The case has found that it cannot run here. It is skipped on all ranks.
    #[error("{0}")]
    Skip(String),
}

impl<T> From<Rejected<T>> for Failure {
    fn from(rejected: Rejected<T>) -> Self {
        Self::Error(rejected.into())
    }
}

pub type CaseResult<T = ()> = Result<T, Failure>;

/// Like `assert!`, but returns a [`Failure`] and does not panic.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::failure::Failure::Assertion(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
