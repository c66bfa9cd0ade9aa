//! Aborts a communicator, and never frees it while another thread is inside it.
//!
//! `ncclCommAbort` raises the communicator's abort flag, which releases its kernels and its stuck calls,
//! and then frees it without waiting for those calls. So if a thread does not leave, the flag is raised
//! in a way that frees nothing:
//!
//! - From NCCL 2.22, by an abort within an NCCL group, which frees only at `ncclGroupEnd`.
//! - Before that, by aborting the [abort child](CommHandle::abort_child), which shares the flag.
//!
//! The communicator is freed once the thread has left. If it never does, the communicator is leaked.
//!
//! `ncclCommRevoke` cannot serve here. It frees the transport's buffers without waiting for the thread,
//! whose launch then runs a kernel on them. It also lowers the flag again, so a sleeping thread misses it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nccl_sys::{ncclComm_t, ncclResult_t};

use crate::exit::TeardownGuard;
use crate::handle::{CommContext, CommHandle};
use crate::library::Version;
use crate::timeouts::STUCK_CALL_TIMEOUT;

/// Closes the communicator, and starts a thread that aborts it. This returns at once.
pub fn abort(comm: &Arc<CommHandle>) {
    comm.is_aborted.store(true, SeqCst);
    if !comm.close() {
        return;
    }
    // Each abort needs a thread of its own. `ncclCommAbort` can wait for a stuck kernel of another
    // communicator, which only that communicator's abort releases.
    let own_comm = Arc::clone(comm);
    // The guard is taken here, since the process may exit before the thread has started.
    let teardown = TeardownGuard::begin();
    let spawned = rankwise_util::thread::spawn("abort", move || {
        let _teardown = teardown;
        // SAFETY: this call was the one that closed the communicator.
        unsafe { run(&own_comm) }
    });
    if let Err(cause) = spawned {
        // Blocking this thread is better than leaving the stream stuck for good.
        tracing::warn!("cannot start a thread to abort NCCL: {cause}");
        // SAFETY: this call was the one that closed the communicator, and the closure never ran.
        unsafe { run(comm) };
    }
}

/// The body of an abort's thread.
///
/// # Safety
/// The caller was the one that closed the communicator, and calls this only once.
unsafe fn run(comm: &Arc<CommHandle>) {
    let CommContext { library, device, dumper, .. } = &comm.context;

    let own_comm = Arc::clone(comm);
    // SAFETY: only this function frees the handle, and it first waits for the dumper.
    dumper.close_for_abort(device, move || unsafe {
        own_comm.context.dumper.record_final_dump(own_comm.raw());
    });
    // The abort is worth trying even if the device has failed.
    let _ = device.bind();

    // Most calls return at once. A finalize does not, and `destroy.rs` has waited for it already.
    let timeout = if comm.is_finalizing.load(SeqCst) { Duration::ZERO } else { STUCK_CALL_TIMEOUT };
    let is_vacant = comm.wait_for_call(timeout) && dumper.is_idle();
    if is_vacant || library.version < Version::GROUPED_ABORT {
        if let Some(child) = comm.abort_child() {
            // SAFETY: only the thread that closed the communicator uses the child. What the two share
            // is counted by reference, and so outlives the child.
            unsafe { call_abort(comm, child) };
        } else if !is_vacant {
            tracing::warn!(
                "{library:?} cannot release the call that is stuck in this communicator; use NCCL \
                 2.22 or newer"
            );
        }
        comm.wait_until_vacant();
        // SAFETY: no thread is inside the communicator, and none can enter now that it is closed.
        unsafe { call_abort(comm, comm.raw()) };
    } else {
        // SAFETY: within a group, the abort frees nothing before the group's end. By then no thread is
        // inside the communicator, and none can enter now that it is closed.
        unsafe {
            warn_on_error(comm, "ncclGroupStart", library.api.ncclGroupStart());
            call_abort(comm, comm.raw());
            comm.wait_until_vacant();
            warn_on_error(comm, "ncclGroupEnd", library.api.ncclGroupEnd());
        }
    }
    comm.is_freed.store(true, SeqCst);
}

/// # Safety
/// `raw` is a live communicator of the same library as `comm`, and nothing uses it once it is freed.
unsafe fn call_abort(comm: &CommHandle, raw: ncclComm_t) {
    // SAFETY: the caller promises that `raw` is live and may be freed.
    let status = unsafe { comm.context.library.api.ncclCommAbort(raw) };
    warn_on_error(comm, "ncclCommAbort", status);
}

fn warn_on_error(comm: &CommHandle, call: &str, status: ncclResult_t) {
    if let Err(error) = comm.context.library.check(call, status) {
        tracing::warn!("{error}");
    }
}
