//! What a rank is told when a store lacks the job's secret, or has another.

use std::fmt;
use std::io::{self, Write};
use std::sync::Once;

use rankwise_util::log_thread;
use rankwise_util::secret::SECRET_VARIABLE;
use tracing::dispatcher;
use tracing::subscriber::NoSubscriber;

/// Warns, once in a process, that the secret does not guard `store`.
pub(crate) fn warn_of_open_store(store: &str) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        let message = format!(
            "{SECRET_VARIABLE} does not guard {store}: whoever reaches it can read and change its \
             keys. The tcp backend still checks the secret"
        );
        log_thread::submit(move || {
            if dispatcher::get_default(|subscriber| subscriber.is::<NoSubscriber>()) {
                // A single write keeps the line whole when several ranks share a stderr.
                let line = format!("rankwise: warning: {message}\n");
                let _ = std::io::stderr().write_all(line.as_bytes());
            }
            tracing::warn!("{message}");
        });
    });
}

#[derive(Debug)]
struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

/// The error of a client that disagrees with its server about the secret.
pub(crate) fn refusal(reason: String) -> io::Error {
    io::Error::other(Refusal(reason))
}

/// Whether `error` is from [`refusal`].
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Refusal>())
}
