//! One order for the device operations of all groups that derive from one another.
//!
//! A collective's kernel occupies part of the GPU while it waits for its peers. If the kernels of two
//! communicators overlap, and start in a different order on two ranks, they can deadlock. So each
//! operation's stream first waits for the operation before it, whichever group that was in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use rankwise_backend::Result;

use crate::memory::{Device, Event};
use crate::state::GroupState;

#[derive(Default)]
pub(crate) struct LaunchOrder {
    /// It is locked for the whole of a launch.
    pub(super) last: Mutex<LastLaunch>,
    /// The first failed group whose void results these groups may read. It need not be one of them.
    pub(super) failed_group: OnceLock<Arc<GroupState>>,
    /// Launches share this lock, and a graph's replay takes it exclusively. A replay cannot just hold
    /// the other locks, since it runs the application's code, which may call the groups again.
    pub(super) replay_lock: RwLock<()>,
    replaying_thread: Mutex<Option<ThreadId>>,
    /// Whether a second group has ever been in this order. It stays set, since the moment at which a group
    /// is freed differs between ranks.
    is_shared: AtomicBool,
}

/// The latest operation in a launch order.
#[derive(Clone, Default)]
pub(super) struct LastLaunch {
    stream: Option<StreamIdentity>,
    pub end: Option<Arc<Event>>,
}

#[derive(Clone)]
struct StreamIdentity {
    /// Keeping the stream alive keeps the driver from giving its handle to another.
    device: Device,
    /// Set for CUDA's per-thread stream, whose handle is the same on all threads.
    thread: Option<ThreadId>,
}

impl LastLaunch {
    /// Makes the stream of `device` wait for the previous operation, unless that ran in the same stream.
    /// It also notes that stream as the latest.
    #[inline]
    pub fn order_before(&mut self, device: &Device) -> Result<()> {
        let thread = device.has_per_thread_stream().then(|| thread::current().id());
        if let Some(last) = &self.stream
            && last.device.stream() == device.stream()
            && last.thread == thread
        {
            return Ok(());
        }
        if let Some(end) = &self.end {
            end.stream_wait(device.stream())?;
        }
        self.stream = Some(StreamIdentity { device: device.clone(), thread });
        Ok(())
    }
}

impl LaunchOrder {
    /// A new order, whose first operation comes after the last one of this order.
    pub(super) fn branch(&self) -> Self {
        Self { last: Mutex::new(self.last.lock().clone()), ..Self::default() }
    }

    pub fn mark_shared(&self) {
        self.is_shared.store(true, Ordering::Relaxed);
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::Relaxed)
    }

    pub(super) fn is_replaying_on_this_thread(&self) -> bool {
        *self.replaying_thread.lock() == Some(thread::current().id())
    }

    /// Waits up to `timeout` for all launches and replays to end, and then keeps other threads from
    /// starting any.
    pub(super) fn try_begin_replay(&self, timeout: Duration) -> Option<ReplayGuard<'_>> {
        let exclusive = self.replay_lock.try_write_for(timeout)?;
        *self.replaying_thread.lock() = Some(thread::current().id());
        Some(ReplayGuard { order: self, _exclusive: exclusive })
    }
}

pub(super) struct ReplayGuard<'a> {
    order: &'a LaunchOrder,
    _exclusive: RwLockWriteGuard<'a, ()>,
}

impl Drop for ReplayGuard<'_> {
    fn drop(&mut self) {
        *self.order.replaying_thread.lock() = None;
    }
}
