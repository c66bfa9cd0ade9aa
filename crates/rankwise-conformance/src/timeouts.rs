//! Every timeout, delay and polling interval of the suite.

use std::time::Duration;

/// How long a case may take before it counts as hung, unless `Suite::timeout` says otherwise. It
/// leaves room for the largest cases on a slow transport.
pub const DEFAULT_CASE_TIMEOUT: Duration = Duration::from_secs(120);

/// The timeout of a case's groups is the case's own plus this margin. If the two were equal, a stuck
/// call's error and the runner's report of a hang would race to be the reason for the failure.
pub const GROUP_TIMEOUT_MARGIN: Duration = Duration::from_secs(3);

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

/// The timeout of a call that is meant to get stuck, and to end at its deadline.
pub const STUCK_CALL_TIMEOUT: Duration = Duration::from_millis(100);

/// How long `abort` or the deadline gets to release a stuck call. On a GPU an abort can take 5 seconds.
pub const RELEASE_TIMEOUT: Duration = Duration::from_secs(15);

/// How long the group's monitor is kept from learning of a fault. A monitor waits more than a second
/// for another's answer, so this does not change how the failure is handled.
pub const FAULT_NEWS_DELAY: Duration = Duration::from_millis(500);

/// How long it is kept from that at most while a result is checked, which takes milliseconds.
pub const RESULT_CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// How often a request looks whether the store's pause has ended.
pub const PAUSED_STORE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The timeout of the calls that run into a frozen rank. If a slow machine makes one of them time out
/// earlier, that is an error too, and the case still passes.
pub const FROZEN_PEER_TIMEOUT: Duration = Duration::from_secs(1);

/// The timeout of the calls that run into a killed rank. It ends the case if that rank is on another
/// machine, where only the heartbeat timeout would.
pub const LOST_PEER_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a child process asks for a key that it waits for.
pub const CHILD_STORE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// How long a child process that has given its result gets to exit, before it is killed.
pub const CHILD_EXIT_TIMEOUT: Duration = Duration::from_secs(4);

/// How often a rank looks whether its child process has exited.
pub const CHILD_EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);

// A case that has been cancelled must end its child process before the runner goes on.
const _: () = assert!(CHILD_EXIT_TIMEOUT.as_nanos() < UNWIND_TIMEOUT.as_nanos());
// A group that is still forming cannot be aborted. If it is a case's first step, as it usually is, its
// timeout ends it before the runner goes on.
const _: () = assert!(GROUP_TIMEOUT_MARGIN.as_nanos() < UNWIND_TIMEOUT.as_nanos());
// A peer may start a case late because it was still waiting for the previous one to unwind.
const _: () = assert!(UNWIND_TIMEOUT.as_nanos() < CASE_END_MARGIN.as_nanos());
// A cancelled case leaves a store barrier before the runner gives up on its thread.
const _: () = assert!(STORE_BARRIER_POLL_INTERVAL.as_nanos() < UNWIND_TIMEOUT.as_nanos());
