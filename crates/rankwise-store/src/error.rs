//! Constructors for the errors that this crate returns most.

use std::io;

use rankwise_backend::{Error, ErrorKind};

/// The store cannot be reached, or has refused a request.
pub(crate) fn store_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Store, message)
}

/// An environment variable is missing or malformed.
pub(crate) fn config_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

/// This process or its machine has run out of something, so the store is not at fault.
pub(crate) fn shortage_error(cause: &io::Error) -> Error {
    let advice = "check this rank's limits, such as `ulimit -n`";
    Error::system("reach the store", format_args!("{cause}; {advice}"))
}
