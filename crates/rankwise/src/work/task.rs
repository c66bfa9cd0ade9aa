//! Starts a call of several operations, as one task of the group's host queue.

use std::sync::Arc;

use rankwise_backend::Result;

use super::erased::ErasedWork;
use super::launched::Launched;
use super::output::Output;
use super::slot::{Outcome, Slot};
use super::stage::Stage;
use super::typed::Work;
use crate::engine::OwnedComm;
use crate::state::{CallError, CallResult};
use crate::util::panic::catch_backend_panic;

/// Runs `task` in the group's order. It must wait for its own operations, also on a device.
pub(crate) fn submit_task<T: Send + 'static>(
    comm: &Arc<OwnedComm>,
    task: impl FnOnce(&OwnedComm) -> CallResult<T> + Send + 'static,
) -> Result<Work<T>> {
    comm.state.check_not_ended().map_err(CallError::explain)?;
    comm.host_queue.start_thread()?;
    let is_on_device = !comm.comm_stream.is_host();
    let deferred = is_on_device.then(|| comm.context.deferred_launches.add());
    let slot = Arc::new(Slot::new(Arc::clone(&comm.state)));
    let tasks_slot = Arc::clone(&slot);
    let tasks_comm = Arc::clone(comm);
    let ticket = comm.host_queue.push(Box::new(move || {
        let result = match catch_backend_panic(|| task(&tasks_comm)) {
            // The caller has moved on and the peers count on this call, so any error fails the group.
            Err(CallError::Final(error)) => Err(tasks_comm.fail(&error)),
            result => result,
        };
        drop(deferred);
        // The waiter may drop the group at once, whose closing thread must then hold the last reference.
        drop(tasks_comm);
        tasks_slot.fill(match result {
            Ok(value) => {
                Outcome { launched: Launched::new(Output::value(Box::new(value))), result: Ok(()) }
            }
            Err(error) => Outcome::failure(error),
        });
    }));
    Ok(Work::new(ErasedWork::new(Stage::queued(slot, ticket), false)))
}
