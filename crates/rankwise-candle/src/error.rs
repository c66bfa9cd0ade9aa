//! This crate's error type, and its conversions.

use rankwise::ErrorKind;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from rankwise or from candle. `?` converts it to candle's error type.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An error from rankwise, which has a kind and names the ranks at fault.
    #[error(transparent)]
    Group(#[from] rankwise::Error),
    /// An error from candle.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl<T> From<rankwise::Rejected<T>> for Error {
    fn from(rejected: rankwise::Rejected<T>) -> Self {
        Self::Group(rejected.into())
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Group(error) => Self::wrap(error),
            Error::Candle(error) => error,
        }
    }
}

pub(crate) fn invalid_argument(message: impl Into<String>) -> rankwise::Error {
    rankwise::Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn unsupported_device() -> rankwise::Error {
    let message = "rankwise-candle takes tensors on the CPU, and with its cuda feature on CUDA";
    rankwise::Error::new(ErrorKind::Unsupported, message)
}
