//! Every timeout and polling period of this crate, and the orderings that must hold between them.
//!
//! Those marked "scaled" grow in a large job; see [`PollRate`](super::PollRate).

use std::time::Duration;

use rankwise_util::timeouts::COMM_DROP_TIMEOUT;

/// Fails the build unless each duration is shorter than the next.
macro_rules! assert_ascending {
    ($last:expr) => {};
    ($shorter:expr, $longer:expr $(, $rest:expr)*) => {
        const _: () = assert!($shorter.as_nanos() < $longer.as_nanos());
        assert_ascending!($longer $(, $rest)*);
    };
}

// Operations

/// The default of `RANKWISE_TIMEOUT`. PyTorch's NCCL backend has the same.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// An operation that has waited this long gets a warning that says which ranks it is waiting for.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(30);

/// How often the watchdog looks at each group, and so how late it may notice a timeout.
pub(crate) const WATCHDOG_PERIOD: Duration = Duration::from_millis(50);

/// A longer gap between two of those looks means that the process was stopped, and the rest of the gap
/// counts towards no timeout.
pub(crate) const MAX_WATCHDOG_GAP: Duration = Duration::from_millis(250);

/// How far past its timeout the watchdog lets a call stay inside the backend. A backend that checks
/// its own deadline then fails first, and its error says more than the watchdog's.
pub(crate) const BACKEND_DEADLINE_GRACE: Duration = Duration::from_millis(200);

/// How often a thread that sleeps until started work is done asks whether it has been interrupted.
pub(crate) const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

/// A thread that waits for a device spins for this long, since most operations end sooner.
pub(crate) const DEVICE_SPIN_TIME: Duration = Duration::from_millis(10);

/// After spinning, that thread sleeps this long between queries.
pub(crate) const DEVICE_POLL_PERIOD: Duration = Duration::from_micros(100);

/// Started work on the host that is waited for within this time gains nothing from the worker thread, since
/// waking that thread and hearing back from it takes about as long.
pub(crate) const PROMPT_WAIT: Duration = Duration::from_micros(20);

/// How often the worker thread looks for work while it is not woken for each operation.
pub(crate) const WORKER_POLL_PERIOD: Duration = Duration::from_micros(250);

/// How long a link's send on the host looks for the matching receive, before it copies its buffer and
/// wakes the worker thread, which takes about as long.
pub(crate) const POSTED_RECEIVE_WAIT: Duration = Duration::from_micros(3);

/// A long send looks for this long for each MiB, which is a small part of the time that the copy takes.
pub(crate) const POSTED_RECEIVE_WAIT_PER_MIB: Duration = Duration::from_micros(10);

/// The waker thread's pause for work that has just been polled. Short work should wake promptly.
pub(crate) const MIN_WAKER_PAUSE: Duration = Duration::from_micros(20);

/// That pause grows with the work's age up to this, so that a long wait uses little processor time.
pub(crate) const MAX_WAKER_PAUSE: Duration = Duration::from_millis(1);

assert_ascending!(WATCHDOG_PERIOD, BACKEND_DEADLINE_GRACE, WARN_AFTER, DEFAULT_TIMEOUT);
assert_ascending!(WATCHDOG_PERIOD, MAX_WATCHDOG_GAP);
assert_ascending!(PROMPT_WAIT, WORKER_POLL_PERIOD);
assert_ascending!(MIN_WAKER_PAUSE, MAX_WAKER_PAUSE);

// The store and heartbeats

/// The pause between an idle monitor's ticks, and between a waiting rank's looks at the store.
/// Scaled.
pub(crate) const STORE_POLL_PERIOD: Duration = Duration::from_millis(100);

/// The monitor's pause right after something has happened, when more is likely to follow.
pub(crate) const MIN_MONITOR_PAUSE: Duration = Duration::from_micros(200);

/// What one rank is allowed for reading one other rank's key, when it has to read them all.
pub(crate) const STORE_READ_ALLOWANCE: Duration = Duration::from_millis(2);

/// How often a monitor checks its neighbours. It is just under the idle pause, so that every idle
/// tick checks them and a burst of quick ticks does not.
pub(crate) const LIVENESS_PERIOD: Duration = Duration::from_millis(90);

/// The default of `RANKWISE_HEARTBEAT_TIMEOUT`.
pub(crate) const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);

/// With a shorter heartbeat timeout, the monitor's own pauses would count as silence.
pub(crate) const MIN_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);

/// A rank sends at least this many heartbeats within the timeout, so a few late ones do no harm.
pub(crate) const HEARTBEATS_PER_TIMEOUT: u32 = 12;

/// The longest time between heartbeats. A frozen rank is then found close to the timeout after it froze.
pub(crate) const MAX_HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// After a longer silence of the store, the watchdog looks whether its host's process has ended. Scaled.
pub(crate) const USUAL_STORE_SILENCE: Duration = Duration::from_millis(500);

/// A rank that hosts the store keeps it up this long after a failed rendezvous, so that the others
/// can read the reason. Scaled.
pub(crate) const FAILED_RENDEZVOUS_LINGER: Duration = Duration::from_secs(1);

/// How long the others stay in the job after a rank was found to be cut off, so that it can read why. Scaled.
pub(crate) const CUT_OFF_LINGER: Duration = Duration::from_secs(1);

/// How long a rank's child process waits for the other ranks' children. Usually there are none, and it has
/// inherited its variables by accident.
pub(crate) const CHILD_JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// How often a rank in `shrink` or `grow` looks for the others. The job is stalled meanwhile, so this
/// is quicker than other polling. Scaled.
pub(crate) const SHRINK_POLL_PERIOD: Duration = Duration::from_millis(20);

/// How often, at least, a link's unused direction polls for the peer's request to connect.
/// Scaled.
pub(crate) const MAX_UNUSED_LINK_POLL_PERIOD: Duration = Duration::from_secs(1);

/// How long `grow` waits for a newcomer that it has invited. One that is later waits for the next `grow`.
/// Scaled.
pub(crate) const NEWCOMER_TIMEOUT: Duration = Duration::from_millis(1500);

/// How often a newcomer makes sure that it is still on the waiting list.
pub(crate) const NEWCOMER_POLL_PERIOD: Duration = Duration::from_secs(1);

assert_ascending!(STORE_POLL_PERIOD, NEWCOMER_TIMEOUT);
assert_ascending!(STORE_POLL_PERIOD, MAX_UNUSED_LINK_POLL_PERIOD);
assert_ascending!(MIN_MONITOR_PAUSE, LIVENESS_PERIOD, STORE_POLL_PERIOD, MIN_HEARTBEAT_TIMEOUT);
assert_ascending!(STORE_POLL_PERIOD, USUAL_STORE_SILENCE);
assert_ascending!(STORE_POLL_PERIOD, FAILED_RENDEZVOUS_LINGER);
assert_ascending!(STORE_POLL_PERIOD, CUT_OFF_LINGER);

// The desync check

/// After two ranks are found to disagree, the others get this long to make the call too. Their calls
/// show which of the two is the odd one out. Scaled.
pub(crate) const MISMATCH_GRACE: Duration = Duration::from_millis(150);

/// How long a rank whose call log is nearly full waits for the check to catch up. The wait must be
/// bounded, since the peers' matching calls may depend on this rank's next one. Scaled.
pub(crate) const CALL_LOG_FULL_TIMEOUT: Duration = Duration::from_secs(2);

/// How often a thread that waits for the check looks whether the group or the monitor has ended.
pub(crate) const DESYNC_POLL_PERIOD: Duration = Duration::from_millis(10);

// An idle monitor must get a tick in, to publish a late rank's call.
assert_ascending!(STORE_POLL_PERIOD, MISMATCH_GRACE, CALL_LOG_FULL_TIMEOUT);

// Diagnosing a failure

/// How long the coordinator of a diagnosis or an abort round waits for a rank's answer. Scaled.
pub(crate) const RANK_REPORT_TIMEOUT: Duration = Duration::from_millis(1200);

/// How long a rank that a peer has lost may hold its answer back, to see whether its own backend fails too.
/// The coordinator then waits this much longer. Scaled.
pub(crate) const ACCUSED_RANK_GRACE: Duration = Duration::from_millis(500);

/// A rank that a backend has lost counts as dead once it has been silent in the store for this long. Scaled.
pub(crate) const VANISHED_RANK_TIMEOUT: Duration = Duration::from_secs(2);

/// How long the other monitors wait for the coordinator's result. Scaled.
pub(crate) const COORDINATOR_TIMEOUT: Duration = Duration::from_millis(2500);

/// How long a caller waits for its monitor, before it returns the error that it saw itself. Scaled.
pub(crate) const ROOT_CAUSE_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a dump waits for the backend's part, before it is written without it.
pub(crate) const BACKEND_DUMP_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the dumps wait for the rank's other groups that are about to fail too.
pub(crate) const DUMP_DELAY_LIMIT: Duration = Duration::from_millis(500);

/// How long a destroy, a drop or an exit waits for dumps to reach a slow disk.
pub(crate) const DUMP_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

// Each party must give up before the one that waits for it, or ranks would get different errors.
assert_ascending!(
    RANK_REPORT_TIMEOUT.saturating_add(ACCUSED_RANK_GRACE),
    COORDINATOR_TIMEOUT,
    ROOT_CAUSE_TIMEOUT
);
assert_ascending!(RANK_REPORT_TIMEOUT.saturating_add(ACCUSED_RANK_GRACE), VANISHED_RANK_TIMEOUT);
// Another rank's abort reaches the accused rank after one tick of a monitor and one of the watchdog.
assert_ascending!(STORE_POLL_PERIOD.saturating_add(WATCHDOG_PERIOD), ACCUSED_RANK_GRACE);
assert_ascending!(BACKEND_DUMP_TIMEOUT.saturating_add(DUMP_DELAY_LIMIT), DUMP_WRITE_TIMEOUT);

/// How long the abort of a group on a device is held at most. Scaled.
pub(crate) const ABORT_HOLD_TIMEOUT: Duration = Duration::from_secs(3);

// A silent rank delays both the diagnosis round and the abort round.
assert_ascending!(
    RANK_REPORT_TIMEOUT.saturating_mul(2).saturating_add(ACCUSED_RANK_GRACE),
    ABORT_HOLD_TIMEOUT
);

// Teardown

/// How long a caller waits for the backend's `abort`. That should return at once, so this is for a
/// backend that breaks the rule.
pub(crate) const ABORT_TIMEOUT: Duration = Duration::from_millis(2500);

/// How long `destroy` waits for the backend's. NCCL's does not return while a graph has captured it.
pub(crate) const DESTROY_TIMEOUT: Duration = Duration::from_secs(3);

/// How long the last owner of a communicator waits for the backend to free it.
pub(crate) const FREE_TIMEOUT: Duration = Duration::from_millis(3500);

/// How long a rank that hosts the store keeps it up for ranks that have not finished. Scaled.
pub(crate) const STORE_HOST_LINGER: Duration = Duration::from_secs(4);

/// The delay before unused directions of links connect, once the store's host has finished. Most jobs
/// have ended by then, and need not.
pub(crate) const LAST_LINK_CONNECT_DELAY: Duration = Duration::from_secs(1);

/// How long a rank that leaves its job waits for its monitor to tell the others. Scaled.
pub(crate) const LEAVE_TIMEOUT: Duration = Duration::from_millis(4500);

/// How long it then waits for its last warnings to be written.
pub(crate) const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(400);

/// How long dropping a group or a link waits for it to close. The manual promises this. Scaled.
pub(crate) const DROP_TIMEOUT: Duration = Duration::from_secs(5);

/// How long an exiting process waits for a group's queued work. With work left, it counts as lost.
pub(crate) const EXIT_IDLE_TIMEOUT: Duration = Duration::from_millis(300);

/// How long `destroy_with_reason` waits for started work. With work left, it aborts the group.
pub(crate) const GIVE_UP_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// How long an exiting process waits for the desync check to confirm a group's last calls. Scaled.
pub(crate) const EXIT_DESTROY_TIMEOUT: Duration = Duration::from_secs(2);

/// How often the waits of teardown look at their condition.
pub(crate) const TEARDOWN_POLL_PERIOD: Duration = Duration::from_millis(2);

// Each outer wait must outlast the steps inside it, or it would cut short one that was about to end.
assert_ascending!(COMM_DROP_TIMEOUT, FREE_TIMEOUT, DROP_TIMEOUT);
assert_ascending!(ABORT_TIMEOUT, DROP_TIMEOUT);
assert_ascending!(DESTROY_TIMEOUT, DROP_TIMEOUT);
assert_ascending!(LAST_LINK_CONNECT_DELAY, STORE_HOST_LINGER, LEAVE_TIMEOUT);
assert_ascending!(LEAVE_TIMEOUT.saturating_add(LOG_FLUSH_TIMEOUT), DROP_TIMEOUT);
assert_ascending!(EXIT_IDLE_TIMEOUT.saturating_add(EXIT_DESTROY_TIMEOUT), LEAVE_TIMEOUT);
