//! How the layers above the engine reach a group's backend.

use std::sync::Arc;

use rankwise_backend::{Dump, Stream};

use super::GroupId;

/// The engine implements this for its communicator. A `GroupState` holds it only weakly.
pub(crate) trait CommControl: Send + Sync {
    /// Call this when the group has failed. It marks the others that may send on its void results. Only
    /// the first call does anything, and any other returns after it.
    fn spread_failure(&self);

    /// Marks this group as failed by `source` if an unfinished operation that began after `since_ticks` may
    /// send data from one of `streams`.
    fn mark_if_dependent(&self, source: GroupId, streams: &[Stream], since_ticks: u64);

    /// Fails this group if another has marked it, and that one's root cause is known.
    fn inherit_failure(&self);

    /// Starts the backend's abort on another thread, and calls `GroupState::abort_returned` after it.
    fn start_abort(&self);

    /// The backend's own dump. It takes the `Arc` so that it can let go of it before it calls the
    /// backend, which may never return.
    fn backend_dump(self: Arc<Self>) -> Option<Dump>;

    /// Destroys the group because the process is exiting. Returns false if work is still under way.
    fn close_at_exit(&self) -> bool;
}
