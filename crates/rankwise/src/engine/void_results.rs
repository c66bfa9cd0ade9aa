//! The failed operations on a device that the application has not heard of yet.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rankwise_backend::Stream;

use crate::state::GroupState;

/// The failed operations of one rank in one job.
#[derive(Default)]
pub(crate) struct VoidResults {
    /// Whether `unreported` may have an entry, so that a healthy launch need not take its lock.
    has_unreported: AtomicBool,
    unreported: Mutex<Vec<FailedOperations>>,
}

/// The operations that a group had not finished when it failed.
pub(super) struct FailedOperations {
    pub group: Arc<GroupState>,
    /// The streams that they ran in, or that own their buffers.
    pub streams: Vec<Stream>,
    pub last_started_ticks: u64,
}

impl VoidResults {
    pub(super) fn add(&self, failed: FailedOperations) {
        let mut unreported = self.unreported.lock();
        unreported.push(failed);
        self.has_unreported.store(true, Ordering::SeqCst);
    }

    /// The failed group whose results a new operation would send from one of `streams`, if there is one.
    #[inline]
    pub(super) fn source_in(&self, streams: &[Stream]) -> Option<Arc<GroupState>> {
        if self.has_unreported.load(Ordering::SeqCst) { self.find_source(streams) } else { None }
    }

    #[cold]
    fn find_source(&self, streams: &[Stream]) -> Option<Arc<GroupState>> {
        let mut unreported = self.unreported.lock();
        unreported.retain(|failed| {
            failed.group.job.last_reported_failure.load(Ordering::Relaxed)
                < failed.last_started_ticks
        });
        self.has_unreported.store(!unreported.is_empty(), Ordering::SeqCst);
        let shares_stream =
            |failed: &&FailedOperations| failed.streams.iter().any(|one| streams.contains(one));
        Some(Arc::clone(&unreported.iter().find(shares_stream)?.group))
    }
}
