//! Threads, locks, clocks and processes. Nothing here knows about groups.

pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod hash;
pub(crate) mod log;
pub(crate) mod poller;
pub(crate) mod process;
pub(crate) mod process_local;
#[cfg_attr(test, path = "sync_model.rs")]
pub(crate) mod sync;
pub(crate) mod thread;
pub(crate) mod wait_flag;
