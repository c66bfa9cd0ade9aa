//! The error that this crate raises most.

use rankwise::{Error, ErrorKind};

pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}
