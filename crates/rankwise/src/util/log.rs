//! Warnings. The log thread writes them, so none of these calls blocks.

use std::fmt;
use std::io::Write;

use rankwise_util::log_thread;
use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

/// Sends a warning to `tracing`, or to stderr if the program has no subscriber.
pub(crate) fn warn(rank: usize, message: impl fmt::Display) {
    let has_subscriber = !dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>());
    let message = message.to_string();
    // A single write keeps the line whole when several ranks share a stderr.
    let line = format!("rankwise: rank {rank}: warning: {message}\n");
    let tell_subscriber = tracing_event(rank, message);
    log_thread::submit(move || {
        if !has_subscriber {
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        tell_subscriber();
    });
}

/// Sends a warning only to `tracing`. It is for what the application also gets as an error.
pub(crate) fn warn_subscriber(rank: usize, message: impl fmt::Display) {
    log_thread::submit(tracing_event(rank, message.to_string()));
}

/// A function that sends the warning to the subscriber of the calling thread, which may have its own.
fn tracing_event(rank: usize, message: String) -> impl FnOnce() + Send + 'static {
    let subscriber = dispatcher::get_default(Dispatch::clone);
    move || {
        let warn = || tracing::warn!(rank, "{message}");
        // Setting a subscriber, even an empty one, would turn off tracing's fallback to the `log` crate.
        if subscriber.is::<NoSubscriber>() {
            warn()
        } else {
            dispatcher::with_default(&subscriber, warn)
        }
    }
}
