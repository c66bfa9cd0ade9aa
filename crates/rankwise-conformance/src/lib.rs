//! One suite that any backend can be put through, from `cargo test` or as `rankwise check`.
//!
//! ```
//! use rankwise_conformance::Suite;
//!
//! let report = Suite::new(rankwise::Shm::default()).only("broadcast").run_threads(3)?;
//! assert!(report.is_success(), "{report}");
//! # Ok::<(), rankwise::Error>(())
//! ```
//!
//! Results are compared with a reference that shares no code with any backend. The ranks agree on each
//! case's result through the store, so a broken backend cannot hide a failure. A case that hangs is
//! reported as failed, and a run in which no case passed does not count as a success.
//!
//! The `kill/*` and `freeze/*` cases need processes of their own, so only `rankwise check` runs them.
//! Here they are reported as skipped.

mod cases;
mod child;
mod context;
mod failure;
mod pausable_store;
mod report;
mod runner;
mod suite;
mod timeouts;
mod withholding;
// For `rankwise bench`; no part of the API.
#[doc(hidden)]
pub mod workload;

// For `rankwise check`; no part of the API.
#[doc(hidden)]
pub use cases::run_child;
pub use report::{CaseReport, Report, Verdict};
pub use suite::Suite;
