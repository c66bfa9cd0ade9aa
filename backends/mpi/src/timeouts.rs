//! Every duration of this backend, with its reason.

use std::time::Duration;

/// How long the process's exit waits for `MPI_Finalize` after a failure, when other ranks may never
/// call it. It also bounds the wait for other threads to leave MPI before `MPI_Finalize`.
pub const FINALIZE_TIMEOUT: Duration = Duration::from_secs(3);

/// How often a thread that waits for `MPI_Init_thread` checks whether it has returned.
pub const INIT_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How often a thread that waits for `MPI_Comm_create_group` checks its deadline.
pub const CREATE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A wait for a request spins for this long, so that a small operation completes without a system call.
pub const SPIN_TIMEOUT: Duration = Duration::from_micros(50);

/// Until it has lasted this long, a wait then yields between polls. That lets a peer on the same core
/// run, and still drives MPI's progress at full speed.
pub const YIELD_TIMEOUT: Duration = Duration::from_millis(50);

/// After that the peer is evidently busy with something else, and a wait sleeps this long between polls.
pub const SLEEP_INTERVAL: Duration = Duration::from_micros(100);

const _: () = assert!(SPIN_TIMEOUT.as_micros() < YIELD_TIMEOUT.as_micros());
