//! The warning for a job that has a secret, and a store that cannot check it.

use std::io::Write;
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
