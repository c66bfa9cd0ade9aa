//! Flags with which the ranks of a test synchronise, without the store or a group.
//!
//! A flag is an empty file in the job's folder, so it still works after the store has died.

use std::path::PathBuf;
use std::time::Duration;

use rankwise::Env;

use crate::job_folder;

fn flag_file(flag: &str, rank: usize) -> PathBuf {
    job_folder().unwrap().join(format!("{flag} by {rank}"))
}

/// Sets this rank's flag of that name. A flag is never cleared.
#[doc(alias = "set_flag")]
pub fn announce(flag: &str) {
    std::fs::write(flag_file(flag, Env::read().unwrap().rank()), "").unwrap();
}

/// Waits until each of these ranks has set `flag` with [`announce`].
#[doc(alias = "wait_for_flag")]
pub fn await_news(flag: &str, from: impl IntoIterator<Item = usize>) {
    for rank in from {
        wait_until(|| flag_file(flag, rank).exists());
    }
}

/// Polls `condition` until it holds. Only the deadline of the test ends the wait otherwise.
pub fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_millis(2));
    }
}
