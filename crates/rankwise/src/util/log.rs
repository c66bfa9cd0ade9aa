//! Warnings. The log thread writes them, so none of these calls blocks.

use std::fmt;
use std::io::Write;

use rankwise_util::log_thread;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

/// Sends a warning to `tracing`, or to stderr if the program has no subscriber.
pub(crate) fn warn(rank: usize, message: impl fmt::Display) {
    if dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
        // A single write keeps the line whole when several ranks share a stderr.
        let line = format!("rankwise: rank {rank}: warning: {message}\n");
        log_thread::submit(move || drop(std::io::stderr().write_all(line.as_bytes())));
    }
    warn_subscriber(rank, message);
}

/// Sends a warning only to `tracing`. It is for what the application also gets as an error.
pub(crate) fn warn_subscriber(rank: usize, message: impl fmt::Display) {
    // The calling thread may have a subscriber of its own.
    let subscriber = dispatcher::get_default(Dispatch::clone);
    let message = message.to_string();
    log_thread::submit(move || {
        let warn = || tracing::warn!(rank, "{message}");
        // Setting a subscriber, even an empty one, would turn off tracing's fallback to the `log` crate.
        if subscriber.is::<NoSubscriber>() {
            warn()
        } else {
            dispatcher::with_default(&subscriber, warn)
        }
    });
}
