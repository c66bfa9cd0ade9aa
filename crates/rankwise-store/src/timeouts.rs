//! Every timeout and polling interval of this crate.
//!
//! How long a rank waits for the store to appear, or for a key, is the caller's choice.

use std::time::Duration;

/// The first pause between attempts to reach a store that is not up yet. It is short because the
/// ranks of one machine start within milliseconds of each other. Each further pause is doubled.
pub const MIN_RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// The longest pause between those attempts, which bounds how late a rank notices the store.
pub const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// A rank that has waited this long for the store logs a warning, since a wrong address otherwise
/// looks like a silent hang.
pub const RETRY_WARNING_DELAY: Duration = Duration::from_secs(30);

/// How long one attempt to connect, or its first reply, may take before the client tries the next address.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The client waits at least this long for a reply. A user's short timeout is meant for slow peers,
/// and must not make a busy server look dead.
pub const MIN_REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// How often the server looks for stalled clients.
pub const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The server drops a client whose handshake, request or reply is incomplete for this long, so that
/// the client cannot hold its buffers for ever.
pub const STALLED_CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

/// How often `FileStore::wait` rereads the file. Shared file systems do not report changes.
pub const FILE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// How often a `FileStore` retries the file lock. A blocking call would have no timeout.
pub const FILE_LOCK_POLL_INTERVAL: Duration = Duration::from_micros(500);

/// A longer gap between two looks at the file means that the waiter itself was held up, and the rest
/// of the gap does not count against the process that it waits for.
pub const MAX_FILE_LOCK_POLL_GAP: Duration = Duration::from_millis(50);

/// The file lock is normally held for microseconds, so after this long the waiter takes over from its
/// holder. That stops every rank's heartbeat meanwhile, so it is under the shortest heartbeat timeout.
pub const LOCAL_FILE_LOCK_TIMEOUT: Duration = Duration::from_millis(400);

/// The same on a shared file system. Appends may not be atomic there, so taking over from a holder that
/// is only slow could damage the log.
pub const SHARED_FILE_LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// An incomplete record that has not grown for this long was left by a writer that was killed.
pub const TORN_RECORD_TIMEOUT: Duration = Duration::from_millis(300);

/// How often rank 0 of a torchrun job looks for ranks that ask for the current attempt's name.
pub const ATTEMPT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The pause after a failed `accept` in port discovery. Without it, a process that is out of file
/// descriptors would spin.
pub const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(10);

// The backoff grows from its minimum to its maximum, and a few retries come before the warning.
const _: () = assert!(MIN_RETRY_INTERVAL.as_nanos() <= MAX_RETRY_INTERVAL.as_nanos());
const _: () = assert!(MAX_RETRY_INTERVAL.as_nanos() < RETRY_WARNING_DELAY.as_nanos());
// The server measures a stall as a whole number of checks.
const _: () =
    assert!(STALLED_CLIENT_TIMEOUT.as_nanos().is_multiple_of(STALL_CHECK_INTERVAL.as_nanos()));
// A writer retries the lock more often than the polling readers take it.
const _: () = assert!(FILE_LOCK_POLL_INTERVAL.as_nanos() < FILE_POLL_INTERVAL.as_nanos());
// A repair ends before the waiters take over from the process that makes it.
const _: () = assert!(TORN_RECORD_TIMEOUT.as_nanos() < LOCAL_FILE_LOCK_TIMEOUT.as_nanos());
