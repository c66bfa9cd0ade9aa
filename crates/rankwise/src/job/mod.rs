//! A *job* is the set of ranks of a group that was made with a builder.
//!
//! All groups and links that derive from that first group belong to its job. They share its store,
//! its settings and its monitor thread, and errors name ranks by their number in it.

mod job_info;
mod job_state;
mod pytorch;
mod watched_store;

pub(crate) use self::job_info::{JobInfo, JobOrigin, StoreIdentity};
pub(crate) use self::job_state::JobState;
pub(crate) use self::pytorch::PyTorchStore;
