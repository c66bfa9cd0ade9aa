//! Every duration of this backend, with its reason.

use std::time::Duration;

use rankwise_util::timeouts::COMM_DROP_TIMEOUT;

/// How long an abort waits for another thread to leave NCCL. A call that takes longer is waiting for a
/// peer, and only the abort flag can release it.
pub const STUCK_CALL_TIMEOUT: Duration = Duration::from_millis(200);

/// How long a destroy waits for the machine's other ranks to finalize too, from NCCL 2.31.
pub const FINALIZE_GRACE: Duration = Duration::from_millis(200);

/// How long a finalize may go on in the background. It holds GPU memory and polls a socket meanwhile,
/// and the ranks that it waits for may have exited.
pub const BACKGROUND_FINALIZE_TIMEOUT: Duration = Duration::from_secs(30);

/// How long the process's exit waits for such a finalize, if a peer may not have received all data yet.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// How long a dump that is stuck in the library may delay another dump. An abort waits this long
/// twice: for its own final dump, and then for any other that is still running. `Variant::dump`
/// documents that total of one second.
pub const DUMP_TIMEOUT: Duration = Duration::from_millis(500);

/// How long the process's exit waits for a destroy or an abort that is under way. `ncclCommAbort`
/// takes from half a second to a second.
pub const EXIT_TIMEOUT: Duration = Duration::from_millis(1500);

/// How often a thread that waits for a helper thread checks whether to give up.
pub const HELPER_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How often a drop, or the process's exit, checks whether a teardown has finished.
pub const TEARDOWN_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How often a dump checks whether an abort has recorded its final dump.
pub const FINAL_DUMP_POLL_INTERVAL: Duration = Duration::from_millis(1);

// Dropping a communicator waits for its abort. Even if each of the abort's own waits runs out, the
// drop must have time left for `ncclCommAbort` itself.
const _: () = assert!(
    2 * DUMP_TIMEOUT.as_millis() + STUCK_CALL_TIMEOUT.as_millis() < COMM_DROP_TIMEOUT.as_millis()
);
