//! Reads a process's rank from its launcher's environment variables, and connects to the job's store.
//!
//! [`Env`] is the public face. It works in three steps:
//!
//! 1. [`launcher`] decides whose variables to use, since launchers can be nested.
//! 2. [`launch_info`] reads the rank, the world size and the store's [`location`] from them.
//! 3. [`connect`] starts the store if this rank hosts it, and connects to it.

mod ancestry;
mod attempt;
mod connect;
mod hash;
mod hosting;
mod launch_info;
mod launcher;
mod location;
mod node_list;
mod other_launchers;
mod parent_rank;
mod port_discovery;
mod process_env;
mod variables;

pub use self::hosting::bind_for;
pub use self::process_env::Env;
pub use self::variables::{parse_duration, read_var};
pub use launch_info::NEWCOMER_VARIABLE;

#[cfg(test)]
mod tests;
