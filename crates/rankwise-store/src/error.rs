//! Constructors for the two kinds of error that this crate returns most.

use rankwise_backend::{Error, ErrorKind};

/// The store cannot be reached, or has refused a request.
pub(crate) fn store_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Store, message)
}

/// An environment variable is missing or malformed.
pub(crate) fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}
