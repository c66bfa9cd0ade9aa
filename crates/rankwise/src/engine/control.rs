//! Aborts and dumps the backend's communicator. Neither takes the launch lock, so both get past a call
//! that is stuck.

use std::sync::Arc;

use rankwise_backend::{CommBackend, Dump, Stream};

use super::Communicator;
use crate::state::{CommControl, GroupId};
use crate::util::{log, thread};

impl CommControl for Communicator {
    fn spread_failure(&self) {
        if let Some(queue) = &self.device_queue {
            self.has_spread_failure.call_once(|| {
                self.allocations.note_group_failure();
                self.mark_dependent_groups(queue);
            });
        }
    }

    fn mark_if_dependent(&self, source: GroupId, streams: &[Stream], since_ticks: u64) {
        self.mark_if_sending(source, streams, since_ticks);
    }

    fn inherit_failure(&self) {
        // The error is the group's failure, which its next call reports.
        let _ = self.check_usable();
    }

    fn start_abort(&self) {
        let Some(backend_comm) = self.backend_comm.get() else {
            return self.state.abort_returned();
        };

        // A backend's `abort` should return at once, and `nccl`'s only starts `ncclCommAbort`. But the
        // caller may be the monitor or the watchdog, which a backend that breaks the rule must not stall.
        let backend = self.context.backend.clone();
        let own_comm = Arc::clone(backend_comm);
        let state = Arc::clone(&self.state);
        let spawned = thread::spawn("abort", move || {
            backend.abort(&own_comm);
            drop(own_comm);
            state.abort_returned();
        });
        if spawned.is_err() {
            self.context.backend.abort(backend_comm);
            self.state.abort_returned();
        }
    }

    fn backend_dump(self: Arc<Self>) -> Option<Dump> {
        let backend = self.context.backend.clone();
        let backend_comm = Arc::clone(self.backend_comm.get()?);
        drop(self);
        backend.dump(&backend_comm).ok()
    }

    fn close_at_exit(&self) -> bool {
        Communicator::close_at_exit(self)
    }
}

impl Communicator {
    /// If the backend's `abort` has been called, waits a bounded time for it to return.
    pub fn wait_for_abort(&self) {
        if !self.state.wait_for_abort() {
            let info = &self.state.info;
            let backend = &self.context.backend_info.name;
            let message =
                format!("{backend} is stuck aborting group {:?}; going on without it", info.name);
            log::warn(info.job_rank(), message);
        }
    }
}
