//! Helpers that rankwise's own crates share.
//!
//! This crate is no part of rankwise's API, and may change in any release. It knows nothing of
//! groups or backends, so a backend that uses it has no access that an outside vendor lacks.

pub mod hash;
pub mod log_thread;
#[cfg(feature = "linux")]
pub mod memfd;
mod panic;
mod process_local;
#[cfg(feature = "secret")]
pub mod secret;
#[cfg(feature = "linux")]
pub mod socket;
mod stopwatch;
pub mod thread;
pub mod timeouts;
mod vote;

pub use panic::panic_message;
pub use process_local::ProcessLocal;
pub use stopwatch::Stopwatch;
pub use vote::strict_plurality;
