//! Settings, limits and timeouts.

pub(crate) mod limits;
mod logging;
mod poll_rate;
mod settings;
pub(crate) mod timeouts;

pub use self::logging::start_logging;
pub(crate) use self::poll_rate::{PollRate, time_to_read_all};
pub(crate) use self::settings::{Overrides, Settings};
