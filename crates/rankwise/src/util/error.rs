//! Shorthands for the errors that many modules raise.

use rankwise_backend::{Error, ErrorKind};

#[cold]
pub(crate) fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub(crate) fn invalid_config(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

/// Rewrites an error of `rank` for its peers: it names `rank` unless it names other ranks already.
pub(crate) fn as_seen_by_peers(mut error: Error, rank: usize) -> Error {
    // A peer's own group was not destroyed. What it needs to know is that this rank is gone.
    if error.kind() == ErrorKind::Destroyed {
        error = Error::new(ErrorKind::PeerLost, format!("a rank left: {}", error.message()));
    }
    if error.ranks().is_empty() { error.with_ranks([rank]) } else { error }
}

/// Whether a backend's failure to connect, with this kind of error, may be the fault of the other end.
pub(crate) fn may_be_either_ends_fault(kind: ErrorKind) -> bool {
    matches!(
        kind,
        ErrorKind::Unreachable | ErrorKind::PeerLost | ErrorKind::Backend | ErrorKind::System
    )
}

/// The error for the peers of `rank`, which has left because of `reason`. It passes the blame on.
pub(crate) fn left_after(rank: usize, reason: &Error) -> Error {
    let message = format!("rank {rank} left after this: {}", reason.message());
    Error::new(ErrorKind::PeerLost, message).with_ranks(reason.ranks().iter().copied())
}
