//! Ends a communicator whose work is complete.
//!
//! From NCCL 2.31, `ncclCommFinalize` waits until the other ranks of this machine call it too. They may
//! do so much later, or never. So the caller waits only briefly, and then:
//!
//! - **If this rank's proxy thread may still be sending,** for itself or for a neighbour, an abort would
//!   stop it. So the finalize goes on in the background.
//! - **Otherwise** nothing more is needed of this rank, and an abort frees the communicator without that wait.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rankwise_backend::{Deadline, Error, Result};

use crate::abort::abort;
use crate::exit::{FlushGuard, TeardownGuard, is_exiting};
use crate::handle::CommHandle;
use crate::helper_thread::run_on_helper_thread;
use crate::library::Version;
use crate::timeouts::{BACKGROUND_FINALIZE_TIMEOUT, FINALIZE_GRACE, HELPER_POLL_INTERVAL};

/// This has no deadline, because the group calls it on a thread that it can leave behind.
pub fn destroy(comm: &Arc<CommHandle>) -> Result<()> {
    let waits_for_neighbours = comm.context.library.version >= Version::FINALIZE_BARRIER;
    let grace = Deadline::new(waits_for_neighbours.then_some(FINALIZE_GRACE));
    let is_finalize_late = Cell::new(false);
    let check = || {
        comm.check_not_aborted()?;
        // The communicator is closed once the finalize has returned.
        if comm.is_finalizing.load(SeqCst) && comm.check_open().is_ok() {
            grace.check().inspect_err(|_| is_finalize_late.set(true))?;
        }
        Ok(())
    };
    let own_comm = Arc::clone(comm);
    let result = run_on_helper_thread(&comm.context.device, &check, move |_is_abandoned| {
        finalize_and_free(&own_comm)
    });
    if !is_finalize_late.get() {
        return result;
    }

    comm.is_teardown_detached.store(true, SeqCst);
    if comm.context.may_use_network || comm.may_have_data_in_flight() {
        return finalize_in_background(comm);
    }
    abort(comm);
    while !comm.is_freed.load(SeqCst) {
        std::thread::sleep(HELPER_POLL_INTERVAL);
    }
    Ok(())
}

fn finalize_and_free(comm: &CommHandle) -> Result<()> {
    let entered = comm.enter()?;
    let _teardown = TeardownGuard::begin();
    let library = &comm.context.library;
    let registrations = std::mem::take(&mut *comm.registrations.lock());
    for registration in registrations {
        // SAFETY: this thread holds the call lock of the open communicator, whose work is complete.
        let status = unsafe { registration.deregister(&library.api, comm.raw()) };
        if let Err(error) = entered.settle("deregistering memory", status) {
            comm.check_open()?;
            tracing::warn!("{error}");
        }
    }
    comm.is_finalizing.store(true, SeqCst);
    // SAFETY: this thread holds the call lock, and `enter` found the communicator open.
    let status = unsafe { library.api.ncclCommFinalize(comm.raw()) };
    entered.confirm("ncclCommFinalize", status)?;

    if !comm.close() {
        // An abort came first, and will free the handle.
        return comm.check_open();
    }
    comm.context.dumper.close_for_destroy();
    let mut result = Ok(());
    // The child goes first, since the communicator owns what the two share.
    for raw in comm.abort_child().into_iter().chain([comm.raw()]) {
        // SAFETY: this thread closed the communicator, so no other frees these handles. It holds the
        // call lock and has closed the dumper, so no other is using them.
        let status = unsafe { library.api.ncclCommDestroy(raw) };
        result = result.and(library.check("ncclCommDestroy", status));
    }
    comm.is_freed.store(true, SeqCst);
    result
}

/// Starts a thread that aborts the communicator if its finalize fails or takes too long, or the process
/// exits.
fn finalize_in_background(comm: &Arc<CommHandle>) -> Result<()> {
    // Within a machine the data is usually in the peer's memory already, and the exit need not wait.
    let needs_flush = comm.context.may_use_network && comm.may_have_data_in_flight();
    let flush = needs_flush.then(FlushGuard::begin);
    let teardown = TeardownGuard::begin();
    let own_comm = Arc::clone(comm);
    let watch = move || {
        let _guards = (flush, teardown);
        let deadline = Deadline::new(Some(BACKGROUND_FINALIZE_TIMEOUT));
        // The finalize holds the call lock until it has freed the handle, or failed.
        while !own_comm.wait_for_call(HELPER_POLL_INTERVAL) {
            if deadline.check().is_err() || is_exiting() {
                break;
            }
        }
        abort(&own_comm);
    };
    rankwise_util::thread::spawn("nccl", watch)
        .map_err(|cause| Error::system("start a thread", cause))
}
