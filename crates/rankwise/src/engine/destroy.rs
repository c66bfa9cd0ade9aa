//! Ends a healthy group in good order.

use std::sync::Arc;
use std::time::Instant;

use rankwise_backend::{CommBackend, ErrorKind, Result};

use super::Communicator;
use crate::config::timeouts::{
    DESTROY_TIMEOUT, EXIT_DESTROY_TIMEOUT, EXIT_IDLE_TIMEOUT, TEARDOWN_POLL_PERIOD,
};
use crate::op::{Call, CallOptions, Label, Summary};
use crate::record::NewRecord;
use crate::state::{CallError, CallResult};
use crate::util::panic::catch_backend_panic;
use crate::util::{log, thread};

/// Whether closing a group includes the backend's `destroy`.
#[derive(Clone, Copy, PartialEq)]
enum BackendDestroy {
    Call,
    Skip,
}

impl Communicator {
    /// Waits for all operations and for the desync check, and has the backend destroy its communicator.
    /// It succeeds if that was done before.
    pub(super) fn destroy(&self, call: &Call<'_>) -> CallResult<()> {
        // The peer may never make its end of a link that nothing has used, so it is not waited for.
        if !self.host_queue.is_idle() {
            self.state.cancel_if_on_standby();
        }
        match self.close(call, BackendDestroy::Call) {
            Err(CallError::Final(error)) if error.kind() == ErrorKind::Destroyed => Ok(()),
            Err(_) if self.state.lifecycle().is_on_standby() => Ok(()),
            result => result,
        }
    }

    /// Closes the group because the process is exiting. Returns false if work is still under way.
    pub(super) fn close_at_exit(&self) -> bool {
        let start = Instant::now();
        while !self.state.has_ended() && !self.is_idle() {
            if self.state.lifecycle().is_on_standby() {
                return true;
            }
            if start.elapsed() > EXIT_IDLE_TIMEOUT {
                return false;
            }
            std::thread::sleep(TEARDOWN_POLL_PERIOD);
        }
        let options = CallOptions {
            device: self.context.device.clone(),
            timeout: Some(self.state.job.poll_rate().scale(EXIT_DESTROY_TIMEOUT)),
            label: Some(Label::unchecked("at exit".into(), None)),
            location: None,
            premul_factor: 1.0,
        };
        // A device's libraries may be shutting down by now.
        let backend =
            if options.device.is_host() { BackendDestroy::Call } else { BackendDestroy::Skip };
        // An error needs no handling here, since the monitor tells the other ranks of any failure.
        let _ = self.close(&options.call(), backend);
        true
    }

    /// Whether it has connected, and all its operations are complete.
    pub fn is_idle(&self) -> bool {
        let recorder = &self.state.recorder;
        self.backend_comm.get().is_some()
            && self.host_queue.is_idle()
            && recorder.last_completed() == recorder.last_begun()
    }

    fn close(&self, call: &Call<'_>, backend: BackendDestroy) -> CallResult<()> {
        let guard = self.lock()?;
        guard.synchronize()?;
        self.check_health()?;

        // The destroy is recorded as an operation, so that the watchdog holds it to the timeout.
        let recorder = &self.state.recorder;
        let summary = Summary::Destroy.pack();
        let sequence =
            recorder.begin(NewRecord { summary, fingerprint: 0, number_in_channel: 0, call });
        self.state.begin_destroy();
        match self.verify_and_destroy(backend) {
            Ok(true) => {
                recorder.mark_returned(sequence, true);
                recorder.mark_completed(sequence);
            }
            Ok(false) => {}
            Err(error) => {
                recorder.mark_returned(sequence, true);
                return Err(self.fail_operation(sequence, error));
            }
        }
        self.state.finish_destroy();
        Ok(())
    }

    /// Returns false if the backend's `destroy` is still running. All work is complete by then, so that
    /// is no failure.
    fn verify_and_destroy(&self, backend: BackendDestroy) -> Result<bool> {
        let info = &self.state.info;
        if !self.state.wait_until_verified()? {
            let message = format!(
                "the last calls of group {:?} were not compared, since the store's host finished first",
                info.name
            );
            log::warn(info.job_rank(), message);
        }
        let Some(backend_comm) = self.backend_comm.get().cloned() else { return Ok(true) };
        if backend == BackendDestroy::Skip {
            return Ok(true);
        }

        let context = Arc::clone(&self.context);
        let destroy = move || {
            context.device.bind()?;
            catch_backend_panic(|| context.backend.destroy(&backend_comm))
        };
        if let Some(result) = thread::run_with_timeout("destroy", DESTROY_TIMEOUT, destroy)? {
            return result.map(|()| true);
        }
        self.state.check_not_ended_unexplained()?;
        let message = format!(
            "group {:?} is complete, but {} has not destroyed it within {DESTROY_TIMEOUT:?}, as \
             happens while a graph that captured it exists; going on without it",
            info.name, self.context.backend_info.name
        );
        log::warn(info.job_rank(), message);
        Ok(false)
    }
}
