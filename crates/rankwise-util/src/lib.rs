//! Helpers that rankwise's own crates share.
//!
//! This crate is no part of rankwise's API, and may change in any release. It knows nothing of
//! groups or backends, so a backend that uses it has no access that an outside vendor lacks.

#[cfg(feature = "linux")]
pub mod memfd;
mod panic;
#[cfg(feature = "linux")]
pub mod socket;
pub mod thread;
pub mod timeouts;
mod vote;

pub use panic::panic_message;
pub use vote::strict_plurality;
