//! Every timeout, delay and polling interval of the suite.

use std::time::Duration;

/// How long a case may take before it counts as hung, unless `Suite::timeout` says otherwise. It
/// leaves room for the largest cases on a slow transport.
pub const DEFAULT_CASE_TIMEOUT: Duration = Duration::from_secs(120);

/// How often the runner checks a running case for a hang, and the store for another rank's failure.
pub const CASE_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// How long a failed case gets to return after its groups are aborted. Its thread is then left behind.
pub const UNWIND_TIMEOUT: Duration = Duration::from_secs(5);

/// A rank waits for the others to end a case for the case's timeout plus this margin.
pub const CASE_END_MARGIN: Duration = Duration::from_secs(10);

/// How often a rank in a store barrier checks whether its case has been cancelled.
pub const STORE_BARRIER_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How late a rank enters a barrier, so that a barrier which does not wait returns before it.
pub const LATE_RANK_DELAY: Duration = Duration::from_millis(30);

/// How often an abort case looks in the dump for the call that is meant to get stuck.
pub const DUMP_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// How long that call then gets to enter the backend and block there.
pub const STUCK_CALL_DELAY: Duration = Duration::from_millis(100);

/// The limit for `dump` and `abort`, which must not block. It is generous so that a busy machine does
/// not fail the case.
pub const NONBLOCKING_CALL_TIMEOUT: Duration = Duration::from_secs(2);

// A peer may start a case late because it was still waiting for the previous one to unwind.
const _: () = assert!(UNWIND_TIMEOUT.as_nanos() < CASE_END_MARGIN.as_nanos());
// A cancelled case leaves a store barrier before the runner gives up on its thread.
const _: () = assert!(STORE_BARRIER_POLL_INTERVAL.as_nanos() < UNWIND_TIMEOUT.as_nanos());
