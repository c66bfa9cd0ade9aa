//! The part of a [`ProcessGroup`](super::ProcessGroup) that has no type parameter.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use rankwise_backend::{Error, ErrorKind, Result};

use super::composite::{CompositeCall, run_composite};
use super::owner::GroupOwner;
use crate::config::timeouts::{GIVE_UP_IDLE_TIMEOUT, TEARDOWN_POLL_PERIOD};
use crate::dump::full_dump;
use crate::engine::{OwnedComm, QueueGraph};
use crate::memory::Device;
use crate::monitor::MonitorGuard;
use crate::op::{CallOptions, Composite, Request};
use crate::record::GroupDump;
use crate::state::{CallError, CallResult};
use crate::util::error::invalid_argument;
use crate::work::{self, OwnedRequest, Submitted};

/// One clone of a group, with its own options. If the group has failed, the methods that return a
/// `Result` first wait a few seconds at most for the root cause.
#[derive(Clone)]
pub(crate) struct GroupHandle {
    // It is declared before `owner`, so that the owner's closing thread drops the last reference.
    pub comm: Arc<OwnedComm>,
    pub options: CallOptions,
    pub(super) owner: Arc<GroupOwner>,
}

impl GroupHandle {
    /// The first handle to a communicator that has connected.
    pub fn new(
        comm: Arc<OwnedComm>,
        options: CallOptions,
        monitor_guard: Option<Arc<MonitorGuard>>,
    ) -> Self {
        let owner = Arc::new(GroupOwner::new(Arc::clone(&comm), options.clone(), monitor_guard));
        Self { comm, options, owner }
    }

    /// The first handle to a group that derives from this one. It gets this one's stream and timeout.
    pub(super) fn new_child(&self, comm: Arc<OwnedComm>) -> Self {
        self.new_child_on(comm, &self.options.device)
    }

    /// Like [`new_child`](Self::new_child), with the stream of `device`.
    pub(super) fn new_child_on(&self, comm: Arc<OwnedComm>, device: &Device) -> Self {
        let options = CallOptions { device: device.clone(), ..self.options_for_child() };
        Self::new(comm, options, self.owner.closer.monitor_guard())
    }

    pub fn options_for_child(&self) -> CallOptions {
        CallOptions { label: None, location: None, ..self.options.clone() }
    }

    /// Runs a call of several operations, as [`run_composite`] describes.
    #[track_caller]
    pub fn run_composite<R>(
        &self,
        composite: Composite,
        argument_check: Result<()>,
        steps: impl FnOnce(&CompositeCall<'_>) -> CallResult<R>,
    ) -> Result<R> {
        run_composite(&self.comm, self.options.call(), composite, argument_check, steps)
    }

    pub(super) fn with_stream(&self, device: &Device) -> Result<Self> {
        let given = device.id();
        let own = self.comm.rank_info.device;
        if given != own {
            let message = format!("the stream is on {given} but the group is on {own}");
            return Err(invalid_argument(message));
        }
        let mut handle = self.clone();
        handle.options.device = device.clone();
        Ok(handle)
    }

    /// Launches an operation that borrows its buffers.
    #[track_caller]
    pub(super) fn run(&self, request: &mut dyn Request) -> Result<()> {
        self.comm.run(&self.options.call(), request).map_err(CallError::explain)
    }

    /// Starts an operation that owns its buffers.
    #[track_caller]
    pub(super) fn start(&self, request: Box<dyn OwnedRequest>) -> Submitted {
        work::submit(&self.comm, &self.options.call(), request)
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        self.comm.synchronize_and_release(&self.options.device)
    }

    pub(super) fn leave_shared_order(&self) -> Result<()> {
        let guard = self.comm.lock().map_err(CallError::explain)?;
        guard.leave_shared_order();
        Ok(())
    }

    #[track_caller]
    pub(super) fn replay(&self, queue_graph: QueueGraph<'_>) -> Result<()> {
        let call = self.options.call();
        self.comm.state.check_not_inherited()?;
        if self.options.device.is_capturing() {
            let error = invalid_argument("the stream is capturing; end the capture first");
            return Err(call.add_context("replay", error));
        }
        self.comm.replay(&call, queue_graph).map_err(CallError::explain)
    }

    /// Fails if the group has ended, after waiting for the root cause. It does not ask the backend.
    pub(super) fn check_not_ended(&self) -> Result<()> {
        self.comm.state.check_not_ended().map_err(CallError::explain)
    }

    pub(super) fn check_health(&self) -> Result<()> {
        self.comm.check_health().map_err(CallError::explain)
    }

    #[track_caller]
    pub(super) fn destroy(&self) -> Result<()> {
        self.owner.destroy(&self.options.call())
    }

    #[track_caller]
    pub(super) fn destroy_with_reason(&self, reason: &dyn fmt::Display) -> Result<()> {
        let call = self.options.call();
        let state = &self.comm.state;
        state.check_not_inherited()?;
        let start = Instant::now();
        while !self.owner.is_idle(&self.comm) && start.elapsed() < GIVE_UP_IDLE_TIMEOUT {
            std::thread::sleep(TEARDOWN_POLL_PERIOD);
        }
        if self.owner.is_idle(&self.comm) {
            let error = Error::new(ErrorKind::Aborted, format!("{reason}, at {}", call.location));
            state.job.note_failure(error.with_ranks([state.info.job_rank()]));
        } else {
            // The peers may never match that work, since they expect other calls of this rank first.
            self.abort(reason);
        }
        self.owner.destroy(&call)
    }

    #[track_caller]
    pub(super) fn abort(&self, reason: &dyn fmt::Display) {
        if !self.comm.state.owning_process.is_current() {
            return;
        }
        let info = &self.comm.state.info;
        let location = self.options.call().location;
        let message = format!(
            "group {:?} was aborted by rank {} at {location}: {reason}",
            info.name,
            info.job_rank(),
        );
        self.comm.state.note_failure_reported();
        self.fail(&Error::new(ErrorKind::Aborted, message).with_ranks([info.job_rank()]));
        self.comm.wait_for_abort();
    }

    /// Fails the group and its links, without blocking.
    pub fn fail(&self, root_cause: &Error) {
        self.owner.fail(root_cause);
    }

    pub(super) fn dump(&self) -> GroupDump {
        let state = &self.comm.state;
        let control = state.control.upgrade().filter(|_| state.owning_process.is_current());
        let backend_dump = control.and_then(|control| control.backend_dump());
        full_dump(state, backend_dump)
    }
}

impl fmt::Debug for GroupHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let info = &self.comm.state.info;
        f.debug_struct("ProcessGroup")
            .field("name", &info.name)
            .field("rank", &info.rank)
            .field("size", &info.size())
            .field("device", &self.options.device)
            .field("backend", &self.comm.context.backend_info.name)
            .finish()
    }
}
