//! A rank's log, for tests of what is warned about.

use rankwise::Env;

use crate::ranks::job_folder;

/// Starts to capture this process's log, and returns a function that reads it.
pub fn capture_logs() -> impl Fn() -> String {
    let path = job_folder().unwrap().join(format!("log {}", Env::read().unwrap().rank()));
    let log = std::sync::Mutex::new(std::fs::File::create(&path).unwrap());
    tracing_subscriber::fmt().with_writer(log).init();
    move || std::fs::read_to_string(&path).unwrap()
}
