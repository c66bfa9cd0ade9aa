//! Makes the first group of a job, and with it the job's shared state and its monitor.

mod backend_choice;
mod first_group;
mod generation;
mod grow;
mod options;

pub use self::options::Builder;
