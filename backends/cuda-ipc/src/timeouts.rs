//! Every duration in this crate.

use std::time::Duration;

use rankwise_util::timeouts::COMM_DROP_TIMEOUT;

/// How long dropping a communicator waits for the thread that frees its staging memory. The thread
/// goes on after that. The wait makes it rare for a process to exit while that thread is in the driver.
///
/// A new registered buffer waits as long for the dropped ones to be freed, since it may need their room.
pub const FREE_TIMEOUT: Duration = Duration::from_millis(500);

/// The shortest sleep of `poll_until`, with which a wait starts.
pub const MIN_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// The longest sleep of `poll_until`, which bounds how late a long wait notices its end.
pub const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);

const _: () = assert!(MIN_POLL_INTERVAL.as_nanos() <= MAX_POLL_INTERVAL.as_nanos());
// The freeing thread polls, and must be able to finish while the drop still waits for it.
const _: () = assert!(MAX_POLL_INTERVAL.as_nanos() < FREE_TIMEOUT.as_nanos());
// The drop must return before the core stops waiting for it.
const _: () = assert!(FREE_TIMEOUT.as_nanos() < COMM_DROP_TIMEOUT.as_nanos());
