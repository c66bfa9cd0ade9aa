//! Every duration in this crate. An operation's own timeout comes from its `Deadline`.

use std::time::Duration;

/// How long a waiting rank yields its core before it sleeps. Sleeping sooner would slow down short
/// waits, since a wake-up costs tens of microseconds.
pub const YIELD_TIMEOUT: Duration = Duration::from_micros(500);

/// A waiting rank's first sleep. It is short because `Peers::wake` can miss a rank that is just
/// falling asleep.
pub const MIN_SLEEP: Duration = Duration::from_micros(50);

/// A waiting rank's longest sleep, which bounds how late it notices that its deadline has passed.
pub const MAX_SLEEP: Duration = Duration::from_millis(50);

/// How often a rank checks its deadline while it waits on the bootstrap socket.
pub const SOCKET_POLL_INTERVAL: Duration = Duration::from_millis(20);

const _: () = assert!(MIN_SLEEP.as_nanos() <= MAX_SLEEP.as_nanos());
// The system calls that take these two are given only the fraction of a second.
const _: () = assert!(MAX_SLEEP.as_secs() == 0 && SOCKET_POLL_INTERVAL.as_secs() == 0);
