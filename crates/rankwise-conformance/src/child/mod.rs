//! A rank's child process, which a case can kill or freeze without ending the launcher's job.
//!
//! The child's stdin is a socket to its rank. Through that it gets its plan and reaches the job's
//! store, so it needs none of a launcher's variables, and works with any kind of store.

mod parent_store;
mod process;
mod protocol;

pub use self::parent_store::ParentStore;
pub use self::process::{ChildCommand, ChildProcess};
