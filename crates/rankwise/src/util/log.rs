//! Warnings that the user must see.

use std::fmt;
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// Sends a warning to `tracing`, or to stderr if the program has no subscriber.
pub(crate) fn warn(rank: usize, message: impl fmt::Display) {
    if tracing::dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
        // A single write keeps the line whole when several ranks share a stderr.
        let line = format!("rankwise: rank {rank}: warning: {message}\n");
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    tracing::warn!(rank, "{message}");
}
