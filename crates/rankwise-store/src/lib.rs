//! Rendezvous: how the ranks of a job find each other.
//!
//! Ranks exchange addresses through a [`Store`], a small key-value table that all of them can reach:
//! a [`TcpStore`] across machines, a [`FileStore`] on a shared file system, or a [`MemoryStore`]
//! between threads. [`Env`] reads the rank and the store's address from the launcher's environment
//! variables. The data of a collective never passes through a store.

mod env;
mod error;
mod file;
mod launcher_keys;
mod memory;
mod prefix;
mod retry;
mod secret;
mod store;
mod table;
mod tcp;
mod timeouts;

pub use env::Env;
pub use file::FileStore;
pub use memory::MemoryStore;
pub use store::Store;
pub use tcp::{TcpServer, TcpStore};

/// For rankwise's other crates; no part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::env::{NEWCOMER_VARIABLE, bind_for, parse_duration, read_var};
    pub use crate::launcher_keys::{blame, blamed, exit_key, mark_admitted, respawn_key};
    #[cfg(feature = "fuzzing")]
    pub use crate::tcp::fuzz::fuzz_server;
}
