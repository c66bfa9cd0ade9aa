//! The steps of a launch that only a group on a device has.

use rankwise_backend::{Direction, Error, ErrorKind, Op, Result, Stream};
use smallvec::SmallVec;

use super::device_queue::{DeviceQueue, QueuedOp};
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
            sequence: op.sequence,
            device: &op.call.options.device,
            timeout: op.call.options.timeout,
            sends: match op.op {
                Op::Transfers(all) => all.iter().any(|one| one.direction == Direction::Send),
                _ => true,
            },
            last_completed: self.comm.state.recorder.last_completed(),
        };
        let void_results = &self.comm.context.void_results;
        queue.enqueue(&queued, producers, || {
            if queued.sends
                && let Some(source) = void_results
                    .source_in(&[queued.device.stream()])
                    .or_else(|| void_results.source_in(producers))
            {
                // `finish` finds this mark, and returns the source's failure in place of this error.
                queue.order().failed_group.get_or_init(|| source);
                return Err(Error::new(ErrorKind::Aborted, "its input may be void"));
            }
            launch()
        })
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
