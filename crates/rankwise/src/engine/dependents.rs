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

use std::sync::Arc;

use rankwise_backend::{Direction, Op, Stream};

use super::Communicator;
use super::device_queue::DeviceQueue;
use super::void_results::FailedOperations;
use crate::state::{CallResult, GroupId};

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
        self.context.void_results.add(FailedOperations {
            group: Arc::clone(&self.state),
            streams: streams.clone(),
            last_started_ticks: last_call.started_ticks,
        });

        let since_ticks = recorder.get(last_completed + 1).map_or(0, |first| first.started_ticks);
        for group in self.context.registry.groups() {
            if let Some(control) = group.control.upgrade() {
                control.mark_if_dependent(self.state.info.id, &streams, since_ticks);
            }
        }
    }

    /// See [`CommControl::mark_if_dependent`](crate::state::CommControl::mark_if_dependent).
    pub(super) fn mark_if_sending(&self, source: GroupId, streams: &[Stream], since_ticks: u64) {
        if let Some(queue) = &self.device_queue
            && self.may_send_from(queue, streams, since_ticks)
            && let Some(source) =
                self.context.registry.groups().into_iter().find(|group| group.info.id == source)
        {
            queue.order().failed_group.get_or_init(|| source);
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
