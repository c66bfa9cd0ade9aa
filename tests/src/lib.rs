//! Helpers for tests that start ranks, as [threads](threads()) or as [processes](Ranks).
//!
//! Every such test has a deadline, and leaves no process behind.

mod cuda_stand_in;
mod cut_layer;
mod fixtures;
mod flags;
mod forks;
mod intercepted_store;
mod libraries;
mod logs;
mod ranks;
mod store_connections;
mod threads;
mod timeouts;
mod transparent_layer;

pub use crate::cut_layer::{CutReport, Cuttable};
pub use crate::fixtures::{OneRank, assert_error, buffer, grow_to};
pub use crate::flags::{announce, await_news, wait_until};
pub use crate::forks::{ForkedChild, fork};
pub use crate::intercepted_store::{InterceptedStore, StoreRequest};
pub use crate::libraries::{broken_libraries, compile_library, plugin};
pub use crate::logs::capture_logs;
pub use crate::ranks::{Ranks, job_folder, raise, signal, stop_job_for, uses_nccls_own_transport};
pub use crate::store_connections::store_connections;
pub use crate::threads::{block_on, threads, within_deadline};
pub use crate::timeouts::DEADLINE;
pub use crate::transparent_layer::Transparent;

/// The manual's examples are compiled and run. Those of `training.md` are in `rankwise-candle`'s tests.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/groups.md")]
#[doc = include_str!("../../docs/failures.md")]
#[doc = include_str!("../../docs/streams.md")]
#[doc = include_str!("../../docs/pytorch.md")]
#[doc = include_str!("../../docs/backends.md")]
#[doc = include_str!("../../docs/clusters.md")]
#[doc = include_str!("../../docs/cli.md")]
#[doc = include_str!("../../docs/writing-a-backend.md")]
#[doc = include_str!("../../docs/abi.md")]
#[doc = include_str!("../../docs/performance.md")]
#[doc = include_str!("../../docs/architecture.md")]
#[doc = include_str!("../../docs/development.md")]
struct Manual;
