//! This crate's error type, and its conversions.

use std::io;

use rankwise::{CommBackend, ErrorKind, ProcessGroup};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from rankwise or from candle. `?` converts it to candle's error type, in which
/// [`find_group_error`] finds rankwise's again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An error from rankwise, which has a kind and names the ranks at fault.
    #[error(transparent)]
    Group(#[from] rankwise::Error),
    /// An error from candle.
    #[error(transparent)]
    Candle(candle_core::Error),
}

impl Error {
    /// Names `method` and the application's line in an error that this crate has found in an argument.
    #[track_caller]
    pub(crate) fn in_call(self, group: &ProcessGroup<impl CommBackend>, method: &str) -> Self {
        match self {
            Self::Group(error) => Self::Group(group.__add_context(method, error)),
            Self::Candle(error) => Self::Candle(error),
        }
    }
}

impl<T> From<rankwise::Rejected<T>> for Error {
    fn from(rejected: rankwise::Rejected<T>) -> Self {
        Self::Group(rejected.into())
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            // Of candle's variants for any error, this one keeps both its type and its message.
            Error::Group(error) => Self::Io(io::Error::other(error)).bt(),
            Error::Candle(error) => error,
        }
    }
}

/// An error of rankwise that has passed through candle unchanged, as in a backward pass, is one again.
impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        let without_backtrace = match &error {
            candle_core::Error::WithBacktrace { inner, .. } => inner,
            other => other,
        };
        if let candle_core::Error::Io(carrier) = without_backtrace
            && let Some(found) = find_group_error(carrier)
        {
            return Self::Group(found.clone());
        }
        Self::Candle(error)
    }
}

/// Finds rankwise's error, with its kind and the ranks at fault, in candle's error or in any that wraps it.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use rankwise::ErrorKind;
/// use rankwise_candle::{TensorGroup, find_group_error};
///
/// fn forward(group: &TensorGroup) -> candle_core::Result<Tensor> {
///     let no_such_root = group.size();
///     Ok(group.broadcast(&Tensor::new(1_u8, group.device())?, no_such_root)?)
/// }
///
/// let error = forward(&TensorGroup::from_env(&Device::Cpu)?).unwrap_err();
/// assert_eq!(find_group_error(&error).unwrap().kind(), ErrorKind::InvalidArgument);
/// # Ok::<(), rankwise_candle::Error>(())
/// ```
pub fn find_group_error<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a rankwise::Error> {
    use candle_core::Error::{Context, Io, WithBacktrace, WithPath, WrappedContext};

    if let Some(found) = error.downcast_ref() {
        return Some(found);
    }
    // None of these types gives the error inside it as its `source`.
    if let Some(own) = error.downcast_ref::<Error>() {
        return match own {
            Error::Group(found) => Some(found),
            Error::Candle(inner) => find_group_error(inner),
        };
    }
    if let Some(carrier) = error.downcast_ref::<io::Error>() {
        return find_group_error(carrier.get_ref()?);
    }
    match error.downcast_ref::<candle_core::Error>() {
        Some(Io(carrier)) => find_group_error(carrier),
        Some(Context { inner, .. } | WithPath { inner, .. } | WithBacktrace { inner, .. }) => {
            find_group_error(&**inner)
        }
        Some(WrappedContext { wrapped, .. }) => find_group_error(&**wrapped),
        _ => find_group_error(error.source()?),
    }
}

pub(crate) fn invalid_argument(message: impl Into<String>) -> rankwise::Error {
    rankwise::Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn unsupported_device() -> rankwise::Error {
    let message = "rankwise-candle takes tensors on the CPU, and with its cuda feature on CUDA";
    rankwise::Error::new(ErrorKind::Unsupported, message)
}
