//! Settings, limits and timeouts.

mod hints;
mod interrupt;
pub(crate) mod limits;
mod logging;
mod poll_rate;
mod settings;
pub(crate) mod timeouts;

pub use self::hints::{HINTS_VARIABLE, Hint, check_hint, resolve_hints};
pub(crate) use self::interrupt::InterruptCheck;
pub use self::logging::start_logging;
pub(crate) use self::poll_rate::{PollRate, time_to_read_all};
pub use self::settings::check_settings;
pub(crate) use self::settings::{Overrides, Settings};
