//! Starts the ranks of a job on this machine and hosts their store: `rankwise run` as a library.
//!
//! ```no_run
//! let outcome = rankwise_launch::Job::new("./train", ["--fast"], 4).run()?;
//! if !outcome.is_success() {
//!     eprintln!("{outcome}");
//! }
//! # Ok::<(), rankwise_backend::Error>(())
//! ```
//!
//! A program that starts its own ranks calls [`run_as_ranks`].

mod events;
mod group_leader;
mod job;
mod outcome;
mod output;
mod own_ranks;
mod processes;
mod respawn;
mod running_job;
mod signals;
mod terminal;
mod timeouts;

pub use job::Job;
pub use outcome::Outcome;
pub use own_ranks::run_as_ranks;
