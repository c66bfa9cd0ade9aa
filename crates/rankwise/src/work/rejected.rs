//! Handing buffers back when an operation is refused.

use std::fmt;

use rankwise_backend::Error;

/// An operation that was not started, and the buffers that it was given.
///
/// `?` turns it into an [`Error`].
pub struct Rejected<T> {
    pub(super) error: Error,
    pub(super) buffers: T,
}

impl<T> Rejected<T> {
    /// For the wrapper of an [`Extension`](crate::Extension) that refuses to start a call.
    pub fn new(error: Error, buffers: T) -> Self {
        Self { error, buffers }
    }

    /// Why it was not started.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers, untouched.
    pub fn into_buffers(self) -> T {
        self.buffers
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Rejected<T> {}
