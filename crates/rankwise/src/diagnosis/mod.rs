//! Works out from the ranks' dumps what went wrong.
//!
//! These are pure functions, so a running job and `rankwise trace` share them. A rank here is a rank
//! of the job, unless its name says that it is a group rank.

mod connections;
mod evidence;
mod mismatch;
mod root_cause;
mod stall;
#[cfg(test)]
mod tests;
mod wait_graph;

pub(crate) use self::connections::{may_be_broken_connection, unweighed};
pub(crate) use self::evidence::{Evidence, RankDump};
pub use self::root_cause::diagnose;
pub(crate) use self::root_cause::find_root_cause;
pub(crate) use self::stall::find_stall;
