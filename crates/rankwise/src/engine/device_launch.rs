//! The steps of a launch that only a group on a device has.

use rankwise_backend::{Error, ErrorKind, Op, Result, Stream};
use smallvec::SmallVec;

use super::dependents::sends;
use super::device_queue::{DeviceQueue, QueuePosition, QueuedOp};
use super::launch::RecordedOp;
use super::{LaunchGuard, LaunchOutcome, OperationEnd};
use crate::op::ValidatedOp;
use crate::state::CallResult;
use crate::util::panic::catch_backend_panic;

impl LaunchGuard<'_> {
    /// Has `launch` queue `op` after the work that is now in the `producers`, unless it would send the
    /// results of a failed operation.
    #[inline]
    pub(super) fn enqueue(
        &self,
        queue: &DeviceQueue,
        op: &RecordedOp<'_>,
        producers: &[Stream],
        launch: impl FnOnce() -> Result<()>,
    ) -> LaunchOutcome<Error> {
        let queued = QueuedOp {
            position: self.position(op.sequence, op.op),
            device: &op.call.options.device,
            timeout: op.call.options.timeout,
        };
        // The queue has noted the streams by the time of these checks, so a failure after them finds those.
        queue.enqueue(&queued, producers, || {
            let comm = self.comm;
            if comm.state.has_ended()
                || comm.check_input_not_void(op.op, &[queued.device.stream()]).is_err()
                || comm.check_input_not_void(op.op, producers).is_err()
            {
                // `finish` returns the failure behind it in place of this error.
                return Err(Error::new(ErrorKind::Aborted, "a failure came before the launch"));
            }
            launch()
        })
    }

    /// For a deferred operation, which is about to be launched. It has waited for events of these streams,
    /// and so its launch does not name them.
    pub fn note_streams_of_next(&self, op: &Op<'_>, streams: &[Stream]) {
        let Some(queue) = &self.comm.device_queue else { return };
        queue.note_streams(streams, self.position(self.comm.state.recorder.last_begun() + 1, op));
    }

    #[inline]
    fn position(&self, sequence: u64, op: &Op<'_>) -> QueuePosition {
        let last_completed = self.comm.state.recorder.last_completed();
        QueuePosition { sequence, sends: sends(op), last_completed }
    }

    /// The owner may free a buffer as soon as the call returns, even with an error. A free is work in
    /// the buffer's owner stream, so each of those has to wait for whatever was queued.
    #[inline(never)]
    pub(super) fn enqueue_borrowed(
        &self,
        queue: &DeviceQueue,
        op: &RecordedOp<'_>,
        validated: &ValidatedOp<'_>,
    ) -> CallResult<()> {
        let device = &op.call.options.device;
        let other_streams: SmallVec<[Stream; 4]> =
            validated.owner_streams().filter(|&owner| owner != device.stream()).collect();
        let outcome = self.enqueue(queue, op, &other_streams, || self.call_backend(op));
        let mut result = outcome.result;
        let mut owners_wait = true;
        for &owner in &other_streams {
            match &outcome.end {
                OperationEnd::NotQueued => {}
                OperationEnd::At(end) => {
                    if let Err(error) = catch_backend_panic(|| end.event.stream_wait(owner)) {
                        owners_wait = false;
                        result = result.and(Err(error));
                    }
                }
                OperationEnd::Unknown => owners_wait = false,
            }
        }
        let result = self.finish(op, result);
        // If an owner stream could not be made to wait, the host waits instead. `finish` has then failed
        // the group, so the abort lets the stream drain.
        if !owners_wait && let Some(buffer) = validated.any_buffer() {
            // SAFETY: a `ValidatedOp`'s buffers are on the group's device, and are still borrowed.
            unsafe { device.drain_stream(buffer) };
        }
        result
    }

    #[cold]
    pub(super) fn capture(
        &self,
        queue: &DeviceQueue,
        op: &RecordedOp<'_>,
        validated: &ValidatedOp<'_>,
    ) -> CallResult<()> {
        let stream = op.call.options.device.stream();
        let result = queue.capture(stream, validated.owner_streams(), || self.call_backend(op));
        if result.is_ok() && queue.complete_with_previous(op.sequence) {
            self.comm.state.recorder.mark_completed(op.sequence);
        }
        self.finish(op, result)
    }
}
