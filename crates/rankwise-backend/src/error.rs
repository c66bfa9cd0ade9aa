//! The one error type of rankwise.

use std::fmt;
use std::time::Duration;

/// A result whose error is rankwise's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A call's arguments are wrong. Nothing was launched and the group stays usable.
    InvalidArgument = 1,
    /// An environment variable, builder option or hint is wrong.
    InvalidConfig,
    /// A backend, library, driver or device is missing or cannot be loaded.
    Unavailable,
    /// The backend or device cannot do this.
    Unsupported,
    /// A deadline passed.
    Timeout,
    /// The group was aborted.
    Aborted,
    /// Ranks disagree about what to do.
    Mismatch,
    /// A rank that was needed has gone.
    PeerLost,
    /// The group was destroyed.
    Destroyed,
    /// The rendezvous store failed.
    Store,
    /// The device or its driver failed.
    Device,
    /// The operating system refused a resource, such as memory or a thread.
    System,
    /// The backend or its library failed.
    Backend,
    /// The other ranks have shrunk the group and gone on without this one.
    Excluded,
    /// The opt-in check found a NaN in an operation's input.
    NotANumber,
    /// The application's own code, such as a continuation, panicked.
    Panicked,
    /// The network does not carry data to the ranks that the error names. They may be healthy, since
    /// either end of a connection can be the one that is cut off.
    Unreachable,
}

impl ErrorKind {
    pub(crate) const ALL: &[Self] = &[
        Self::InvalidArgument,
        Self::InvalidConfig,
        Self::Unavailable,
        Self::Unsupported,
        Self::Timeout,
        Self::Aborted,
        Self::Mismatch,
        Self::PeerLost,
        Self::Destroyed,
        Self::Store,
        Self::Device,
        Self::System,
        Self::Backend,
        Self::Excluded,
        Self::NotANumber,
        Self::Panicked,
        Self::Unreachable,
    ];

    /// A number above 0 that stands for this kind in every release, and in the plugin ABI.
    pub const fn code(self) -> u32 {
        self as u32
    }

    /// The kind with that [`code`](Self::code); [`Backend`](Self::Backend) for an unknown one.
    pub fn from_code(code: u32) -> Self {
        Self::ALL.iter().copied().find(|kind| kind.code() == code).unwrap_or(Self::Backend)
    }
}

/// A failure: its kind, a message, the ranks at fault and the vendor's own code.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Details>);

/// An error's contents. They are boxed so that a `Result<()>` is one word on the hot path.
#[derive(Clone, PartialEq, Eq, thiserror::Error, Debug)]
#[error("{message}{}", at_fault_suffix(.message, .ranks))]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
    vendor_code: Option<i64>,
}

/// The text that follows `message` to name the ranks at fault.
fn at_fault_suffix(message: &str, ranks: &[usize]) -> String {
    if ranks.is_empty() {
        String::new()
    } else if message.contains('\n') {
        format!("\n  at fault: {}", RankList(ranks))
    } else {
        format!(" (at fault: {})", RankList(ranks))
    }
}

impl Error {
    /// Makes an error. A good message names the cause and says how to fix it.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            ranks: Vec::new(),
            vendor_code: None,
        }))
    }

    /// An [`ErrorKind::Unsupported`] error about `what`.
    pub fn unsupported(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, format!("{what} is not supported by this backend"))
    }

    /// An [`ErrorKind::Timeout`] error: `timeout` has passed.
    pub fn timed_out(timeout: Duration) -> Self {
        Self::new(ErrorKind::Timeout, format!("timed out after {timeout:?}"))
    }

    /// An [`ErrorKind::System`] error: the operating system refused `action` because of `cause`.
    pub fn system(action: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::System, format!("cannot {action}: {cause}"))
    }

    /// Names the ranks at fault.
    ///
    /// A backend gives ranks of its communicator, and keeps them out of the message, because the
    /// group translates them to global ranks.
    #[must_use]
    pub fn with_ranks(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.0.ranks = ranks.into_iter().collect();
        self.0.ranks.sort_unstable();
        self.0.ranks.dedup();
        self
    }

    /// Attaches the status code of the vendor's library.
    #[must_use]
    pub fn with_vendor_code(mut self, code: i64) -> Self {
        self.0.vendor_code = Some(code);
        self
    }

    /// Puts `context` before the message.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The message, without the ranks at fault.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The ranks at fault, ascending; empty if unknown. A group reports global ranks.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// The status code of the vendor's library, if it raised this error.
    pub fn vendor_code(&self) -> Option<i64> {
        self.0.vendor_code
    }
}

// `fn main() -> Result<()>` prints this form, so it has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// Displays ascending ranks compactly: `rank 2`, `ranks 0-1,3`.
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [usize]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.len() == 1 { "rank" } else { "ranks" })?;
        // A run is a sequence of consecutive ranks.
        let runs = self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b));
        for (index, run) in runs.enumerate() {
            let separator = if index == 0 { ' ' } else { ',' };
            write!(f, "{separator}{}", run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn display_has_context_message_and_ranks() {
        let error = Error::new(ErrorKind::Timeout, "late").with_ranks([3, 1, 0, 1]).context("send");
        assert_eq!(error.to_string(), "send: late (at fault: ranks 0-1,3)");
        assert_eq!(error.with_ranks([2]).to_string(), "send: late (at fault: rank 2)");
    }
}
