//! Threads, locks, clocks and processes. Nothing here knows about groups.

pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod fork;
pub(crate) mod hash;
pub(crate) mod log;
#[cfg(test)]
mod model_threads;
pub(crate) mod panic;
pub(crate) mod poller;
pub(crate) mod process;
pub(crate) mod sync;
pub(crate) mod thread;
pub(crate) mod wait_flag;
