//! Makes the first group of a job, and with it the job's shared state and its monitor.

mod first_group;
mod options;

pub use self::options::Builder;
