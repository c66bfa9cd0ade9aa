//! Keeps the results of a failed operation on a device from being sent on as if they were data.
//!
//! An abort ends the operation, and its stream goes on with whatever is in the buffers. So a failure also
//! fails the rank's other groups and links that might send those:
//!
//! - all groups of its launch order, and
//! - any other that uses one of its streams for an operation that sends, unless the application had been
//!   told of a failure before that call.
//!
//! This file marks them. `monitor/abort_round.rs` holds the abort until their peers know too.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_backend::{Direction, Op, Stream};

use super::Communicator;
use super::device_queue::DeviceQueue;
use crate::state::{CallResult, GroupState};

/// The failed operations of one rank in one job.
#[derive(Default)]
pub(crate) struct VoidResults {
    /// Whether `unreported` may have an entry, so that a healthy launch need not take its lock.
    has_unreported: AtomicBool,
    unreported: Mutex<Vec<FailedOperations>>,
    /// All communicators on the device.
    comms: Mutex<Vec<Weak<Communicator>>>,
}

/// The operations that a group had not finished when it failed.
struct FailedOperations {
    group: Arc<GroupState>,
    /// The streams that they ran in, or that own their buffers.
    streams: Vec<Stream>,
    last_started_ticks: u64,
}

impl VoidResults {
    pub(super) fn add_comm(&self, comm: &Arc<Communicator>) {
        let mut comms = self.comms.lock();
        comms.retain(|comm| comm.strong_count() > 0);
        comms.push(Arc::downgrade(comm));
    }

    /// The failed group whose results a new operation would send from one of `streams`, if there is one.
    #[inline]
    fn source_in(&self, streams: &[Stream]) -> Option<Arc<GroupState>> {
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

/// False if `op` only receives.
#[inline]
pub(super) fn sends(op: &Op<'_>) -> bool {
    match op {
        Op::Transfers(all) => all.iter().any(|one| one.direction == Direction::Send),
        _ => true,
    }
}

impl Communicator {
    /// Fails this group if `op` would send void results from one of `streams`.
    #[inline]
    pub fn check_input_not_void(&self, op: &Op<'_>, streams: &[Stream]) -> CallResult<()> {
        if let Some(source) = self.context.void_results.source_in(streams)
            && let Some(queue) = &self.device_queue
            && sends(op)
        {
            queue.order().failed_group.get_or_init(|| source);
            return self.check_usable();
        }
        Ok(())
    }

    /// Marks the groups that may send on the results of this one, which has failed.
    pub(super) fn mark_dependent_groups(&self, queue: &DeviceQueue) {
        let recorder = &self.state.recorder;
        let Some(last_call) = recorder.last_call() else { return };
        queue.order().failed_group.get_or_init(|| Arc::clone(&self.state));

        let last_completed = recorder.last_completed();
        let streams = queue.streams_used_after(last_completed);
        if streams.is_empty() || self.state.lifecycle().is_on_standby() {
            return;
        }
        // The entry is published before the other groups are searched. A concurrent launch notes its streams
        // before it reads the entries, so either the search finds that launch or the launch finds this entry.
        let void_results = &self.context.void_results;
        let mut unreported = void_results.unreported.lock();
        unreported.push(FailedOperations {
            group: Arc::clone(&self.state),
            streams: streams.clone(),
            last_started_ticks: last_call.started_ticks,
        });
        void_results.has_unreported.store(true, Ordering::SeqCst);
        drop(unreported);

        let since_ticks = recorder.get(last_completed + 1).map_or(0, |first| first.started_ticks);
        let comms = void_results.comms.lock().clone();
        for comm in comms.iter().filter_map(Weak::upgrade) {
            if let Some(other_queue) = &comm.device_queue
                && comm.may_send_from(other_queue, &streams, since_ticks)
            {
                other_queue.order().failed_group.get_or_init(|| Arc::clone(&self.state));
            }
        }
    }

    /// Whether an unfinished operation that began after `since_ticks` may send data from `streams`.
    fn may_send_from(&self, queue: &DeviceQueue, streams: &[Stream], since_ticks: u64) -> bool {
        // On a device only a link that is connecting queues operations on the host. Their streams are not
        // noted before their launch, and the link's rank 0 is its sender.
        let has_deferred_sends = !self.host_queue.is_idle()
            && self.rank_info.rank == 0
            && !self.state.lifecycle().is_on_standby();
        let recorder = &self.state.recorder;
        let last_send = queue.last_send_from(streams);
        has_deferred_sends
            || (last_send > recorder.last_completed()
                && recorder.get(last_send).is_none_or(|send| send.started_ticks > since_ticks))
    }
}
