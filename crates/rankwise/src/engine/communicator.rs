//! A communicator's data, and how it fails.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once, OnceLock};

use rankwise_backend::{AnyComm, CommBackend, Error, ErrorKind};

use super::allocations::Allocations;
use super::device_queue::DeviceQueue;
use super::host_queue::HostQueue;
use super::{LaunchOrder, SharedContext};
use crate::memory::Device;
use crate::op::RankInfo;
use crate::state::{CallError, CallResult, ErrorOrigin, GroupState};
use crate::util::sync::Mutex;

/// One rank's end of a group, or of one direction of a link: the backend's communicator, with the
/// queues and streams that feed it.
pub(crate) struct Communicator {
    /// Empty until the backend has connected. A thread that may get stuck in the backend takes a clone
    /// of this `Arc`, so that it keeps nothing else alive. It is declared first, so that it is freed
    /// while the backend and the streams still exist.
    pub(super) backend_comm: OnceLock<Arc<AnyComm>>,
    /// It is dropped after the backend's communicator, since this rank then frees the memory by itself.
    pub allocations: Allocations,
    pub context: Arc<SharedContext>,
    pub state: Arc<GroupState>,
    pub rank_info: RankInfo,
    /// Started operations run in this device's stream.
    pub comm_stream: Device,
    /// Their continuations run in this one, so that they do not delay the next collective.
    pub continuation_stream: Device,
    pub host_queue: HostQueue,
    /// `None` on the host.
    pub(super) device_queue: Option<DeviceQueue>,
    /// Held for a whole launch, split, shrink or destroy, since those must not overlap in the backend.
    pub(super) launch_lock: Mutex<()>,
    pub(super) has_spread_failure: Once,
    /// Whether strict mode or the check for NaNs is on.
    pub(super) has_launch_checks: bool,
    /// Unlike the recorder's count, this includes started collectives that have not been launched yet.
    pub issued_collectives: AtomicU64,
}

impl Communicator {
    /// The launch order for a group that is derived from this one.
    pub fn launch_order(&self) -> Arc<LaunchOrder> {
        match &self.device_queue {
            Some(queue) => Arc::clone(queue.order()),
            None => Arc::default(),
        }
    }

    /// Fails if the group has ended, or the failure of another has spread to its launch order.
    #[inline]
    pub(super) fn check_usable(&self) -> CallResult<()> {
        self.state.check_not_ended()?;
        if let Some(queue) = &self.device_queue
            && let Some(failed_group) = queue.order().failed_group.get()
        {
            return Err(self.state.inherit_failure(failed_group));
        }
        Ok(())
    }

    /// Like [`check_usable`](Self::check_usable), and also asks the backend for an asynchronous error.
    pub fn check_health(&self) -> CallResult<()> {
        self.check_usable()?;
        let Some(backend_comm) = self.backend_comm.get() else { return Ok(()) };
        let Err(error) = self.context.backend.health(backend_comm) else { return Ok(()) };
        if self.device_queue.is_none() && self.state.recorder.running().is_some() {
            // The running call will meet the same trouble, and can say more about it.
            return Ok(());
        }
        if error.kind() == ErrorKind::Destroyed {
            return Err(error.into());
        }
        Err(self.fail_during("an asynchronous error", error))
    }

    /// Fails the group, which aborts its backend. Returns the group's failure, which is an earlier one
    /// if there was any.
    #[cold]
    pub fn fail(&self, error: &Error) -> CallError {
        let is_cause = error.kind() == ErrorKind::NotANumber;
        self.state.fail(error, if is_cause { ErrorOrigin::Cause } else { ErrorOrigin::Symptom })
    }

    /// Fails the group with an error of the backend or the device, which came up during `activity`.
    #[cold]
    pub fn fail_during(&self, activity: impl fmt::Display, error: Error) -> CallError {
        let info = &self.state.info;
        let mut place = format!("{activity} in group {:?} on rank {}", info.name, info.job_rank());
        if self.state.job.info.pytorch.is_some() {
            place += " (see the Python ranks' logs too)";
        }
        self.fail(&info.with_job_ranks(error).context(place))
    }

    /// Like [`fail_during`](Self::fail_during), for the operation with this sequence number.
    #[cold]
    pub(super) fn fail_operation(&self, sequence: u64, error: Error) -> CallError {
        match self.state.recorder.get(sequence) {
            Some(record) => self.fail_during(record, error),
            None => self.fail_during("an operation", error),
        }
    }
}
