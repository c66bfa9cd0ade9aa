//! Starts the ranks of a job on this machine and hosts their store: `rankwise run` as a library.
//!
//! ```no_run
//! let outcome = rankwise_launch::Job::new("./train", ["--fast"], 4).run()?;
//! if !outcome.is_success() {
//!     eprintln!("{outcome}");
//! }
//! # Ok::<(), rankwise_backend::Error>(())
//! ```

mod job;
mod outcome;
mod output;
mod processes;
mod supervisor;
mod timeouts;

pub use job::Job;
pub use outcome::Outcome;
