//! Makes a communicator, and frees it on a thread that may block.

use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Once, OnceLock, Weak};

use rankwise_backend::Result;

use super::allocations::Allocations;
use super::device_queue::DeviceQueue;
use super::host_queue::HostQueue;
use super::stash::Stash;
use super::watchdog::CommWatchdog;
use super::{Communicator, LaunchOrder, SharedContext};
use crate::config::timeouts::{FREE_TIMEOUT, TEARDOWN_POLL_PERIOD};
use crate::dump::{keep_for_exit, start_failure_dumps};
use crate::memory::Device;
use crate::op::Call;
use crate::record::CallLog;
use crate::state::{Ancestry, CallError, GroupId, GroupInfo, GroupState, Lifecycle};
use crate::util::poller::WATCHDOG;
use crate::util::sync::{self, Mutex};
use crate::util::thread;

/// What differs between the communicators of one job.
pub(crate) struct CommConfig {
    pub name: String,
    /// This rank in the group.
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: Vec<usize>,
    pub ancestry: Ancestry,
    pub launch_order: Arc<LaunchOrder>,
    /// The state that it starts in.
    pub lifecycle: Lifecycle,
}

/// The one lasting owner of a [`Communicator`]. Handles, `Work`s and queued tasks share it.
///
/// The watchdog, the waker and the monitor hold a `Weak<Communicator>`, which they upgrade for a moment.
/// Freeing a communicator can block for seconds, so none of them may drop the last reference. Dropping
/// this owner takes these steps:
///
/// 1. It tells the monitor, and waits for an abort and for dumps that are under way.
/// 2. A new thread waits until no upgraded reference is left, and frees the communicator.
/// 3. The streams have drained by then if they ever will. It drops the stashed buffers that the device
///    has finished with, and leaks the others.
pub(crate) struct OwnedComm {
    // Fields are dropped in this order, which gives steps 2 and 3.
    comm: Arc<Communicator>,
    _free: FreeOnDrop,
    pub stash: Stash,
}

impl OwnedComm {
    /// A communicator that has yet to connect. The watchdog and the monitor look after it from now on.
    pub fn new(context: &Arc<SharedContext>, config: CommConfig) -> Result<Arc<Self>> {
        let owned = Self::unwatched(context, config)?;
        WATCHDOG.add(Box::new(CommWatchdog::new(owned.downgrade())))?;
        context.registry.add(&owned.state);
        Ok(owned)
    }

    /// Like [`new`](Self::new), but neither the watchdog nor the monitor is told of it.
    pub fn unwatched(context: &Arc<SharedContext>, config: CommConfig) -> Result<Arc<Self>> {
        let comm = new_communicator(context, config)?;
        let free = FreeOnDrop(Some(Arc::clone(&comm)));
        Ok(Arc::new(Self { comm, _free: free, stash: Stash::default() }))
    }

    /// For a thread that must not keep the communicator alive.
    pub fn downgrade(&self) -> Weak<Communicator> {
        Arc::downgrade(&self.comm)
    }

    /// Waits for all operations so far, and drops the stashed buffers that they have finished with.
    /// `caller` has the stream of the application's handle.
    pub fn synchronize_and_release(&self, caller: &Device) -> Result<()> {
        self.comm.synchronize().map_err(CallError::explain)?;
        // A buffer's free would become part of the graph.
        if !caller.is_capturing() {
            self.stash.release_finished();
        }
        Ok(())
    }

    /// Destroys the communicator, and returns the root cause if the group has failed.
    pub fn destroy(&self, call: &Call<'_>) -> Result<()> {
        let result = self.comm.destroy(call).map_err(CallError::explain);
        self.release();
        result
    }

    /// Destroys the communicator when nobody is left to hear of a failure.
    pub fn destroy_and_ignore_failure(&self, call: &Call<'_>) {
        let _ = self.comm.destroy(call);
        self.release();
    }

    fn release(&self) {
        if self.state.failure().is_none() {
            self.stash.release_finished();
        }
        self.state.release();
        self.state.wait_for_dumps();
        // Otherwise the monitor does this when it forgets the group.
        if self.state.job.has_monitor_stopped() {
            keep_for_exit(&self.state);
        }
    }
}

impl Deref for OwnedComm {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        &self.comm
    }
}

impl Drop for OwnedComm {
    fn drop(&mut self) {
        self.state.release();
        self.wait_for_abort();
        // A group that never formed is dropped before its error is returned, which must not be delayed.
        if self.state.lifecycle().has_connected() {
            self.state.wait_for_dumps();
        }
    }
}

struct FreeOnDrop(Option<Arc<Communicator>>);

impl Drop for FreeOnDrop {
    fn drop(&mut self) {
        let Some(comm) = self.0.take() else { return };
        // A backend that does not return in time is left behind on that thread.
        if let Err(not_started) = thread::finish_on_thread("free", FREE_TIMEOUT, comm, free) {
            free(not_started.value);
        }
    }
}

fn free(mut comm: Arc<Communicator>) {
    while let Err(still_shared) = Arc::try_unwrap(comm) {
        comm = still_shared;
        sync::sleep(TEARDOWN_POLL_PERIOD);
    }
}

fn new_communicator(context: &Arc<SharedContext>, config: CommConfig) -> Result<Arc<Communicator>> {
    let job = context.job();
    let device = &context.device;
    let comm_stream = device.with_new_stream()?;
    let continuation_stream = device.with_new_stream()?;
    let device_queue = match device.runtime() {
        Some(runtime) => Some(DeviceQueue::new(runtime, config.launch_order)?),
        None => None,
    };
    let info = GroupInfo {
        id: GroupId::new(),
        ancestry: config.ancestry,
        name: config.name,
        rank: config.rank,
        members: config.members,
        device: device.id(),
        backend: context.backend_info.to_string(),
    };
    // PyTorch's ranks publish no calls to compare with.
    let needs_desync_check = !context.backend_info.compares_calls && job.info.pytorch.is_none();
    let call_log = CallLog::new(info.rank, info.size(), needs_desync_check);
    let is_strict = job.settings.strict && call_log.has_desync_check();
    let lifecycle =
        if device.is_host() { config.lifecycle } else { config.lifecycle.with_held_abort() };

    Ok(Arc::new_cyclic(|this: &Weak<Communicator>| Communicator {
        context: Arc::clone(context),
        rank_info: info.rank_info(),
        state: Arc::new(GroupState::new(
            info,
            Arc::clone(job),
            lifecycle,
            call_log,
            this.clone(),
            start_failure_dumps,
        )),
        comm_stream,
        continuation_stream,
        allocations: Allocations::default(),
        host_queue: HostQueue::default(),
        device_queue,
        backend_comm: OnceLock::new(),
        launch_lock: Mutex::new(()),
        has_spread_failure: Once::new(),
        has_launch_checks: is_strict || job.settings.check_nan,
        issued_collectives: AtomicU64::new(0),
    }))
}
