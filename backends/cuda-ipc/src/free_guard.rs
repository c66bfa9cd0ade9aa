//! Delays the driver calls that free memory until no stream is waiting for a peer.
//!
//! Freeing or unmapping memory waits for all of the GPU's streams, and the driver lets no thread queue
//! work meanwhile. If one of those streams waits for a peer, and that peer first needs this process to
//! queue more work, the two deadlock. So such a call is made only while none of this process's
//! communicators has work under way.
//!
//! The lock order is `launches` before `last_use_events`.

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rankwise_backend::{DeviceRuntime, Event};

use crate::poll::poll_for;

/// Tracks the work of all of this process's communicators on one GPU.
#[derive(Default)]
pub struct FreeGuard {
    /// Launches hold this for reading, and a call that frees memory holds it for writing.
    launches: RwLock<()>,
    /// For each communicator, the event that follows its latest work.
    last_use_events: Mutex<Vec<Event>>,
}

impl FreeGuard {
    /// A launch holds this guard from before it queues work until it has recorded its last-use event.
    pub fn begin_launch(&self) -> RwLockReadGuard<'_, ()> {
        self.launches.read()
    }

    /// Adds a communicator's last-use event.
    ///
    /// # Safety
    /// `event` stays live until it is passed to [`unregister`](Self::unregister).
    pub unsafe fn register(&self, event: Event) {
        self.last_use_events.lock().push(event);
    }

    pub fn unregister(&self, event: Event) {
        self.last_use_events.lock().retain(|&other| other != event);
    }

    /// Waits until no communicator has work under way. No launch starts while the guard is held.
    pub fn wait_until_idle(&self, runtime: &dyn DeviceRuntime) -> RwLockWriteGuard<'_, ()> {
        poll_for(|| self.try_lock_idle(runtime))
    }

    /// This never blocks launches while work is under way, since that work may depend on one of them.
    fn try_lock_idle(&self, runtime: &dyn DeviceRuntime) -> Option<RwLockWriteGuard<'_, ()>> {
        let guard = self.launches.try_write()?;
        for &event in self.last_use_events.lock().iter() {
            // SAFETY: a registered event is live, and the lock keeps it from being unregistered.
            let is_done = unsafe { runtime.is_done(event) };
            // An error counts as done, because a context that has failed runs nothing more.
            if is_done == Ok(false) {
                return None;
            }
        }
        Some(guard)
    }
}
