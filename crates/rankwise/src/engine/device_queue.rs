//! A group's operations that are in a device's streams, and the events that mark their ends.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rankwise_backend::{DeviceRuntime, Error, Result, Stream};

use super::LaunchOrder;
use crate::memory::{Device, Event};
use crate::util::panic::catch_backend_panic;

/// How many events of continuations are kept for reuse.
const MAX_CONTINUATION_EVENTS: usize = 256;

/// The end of an operation or of a continuation, on a device.
#[derive(Clone, Debug)]
pub(crate) struct CompletionEvent {
    pub event: Arc<Event>,
    /// The operation's number in the flight recorder. A continuation has none.
    pub sequence: Option<u64>,
}

/// What a launch left behind. Even one that failed may have queued work that uses the buffers.
pub(crate) struct LaunchOutcome<E> {
    pub result: Result<(), E>,
    pub end: OperationEnd,
}

/// When an operation stops using its buffers.
pub(crate) enum OperationEnd {
    /// It does not use them now: it ran on the host, was only captured, or never reached the backend.
    NotQueued,
    At(CompletionEvent),
    /// Work may be queued, and the event that would mark its end could not be recorded.
    Unknown,
}

/// An operation that is about to be queued.
pub(super) struct QueuedOp<'a> {
    pub position: QueuePosition,
    /// The operation goes into this device's stream.
    pub device: &'a Device,
    pub timeout: Option<Duration>,
}

/// Where an operation stands among those of its group.
#[derive(Clone, Copy)]
pub(super) struct QueuePosition {
    pub sequence: u64,
    /// False if it only receives.
    pub sends: bool,
    /// The operations up to this number are known to have succeeded, so their events are free.
    pub last_completed: u64,
}

/// An operation that was queued, and has not been seen to succeed.
#[derive(Clone, Debug)]
pub(super) struct PendingOp {
    pub sequence: u64,
    /// The operations up to this one are complete with it. Those after it were only captured.
    pub completes_up_to: u64,
    pub timeout: Option<Duration>,
    pub end: Arc<Event>,
}

#[derive(Default)]
struct Pending {
    /// Oldest first, which is the order in which they finish.
    ops: VecDeque<PendingOp>,
    /// The events of finished operations. A `Work` may still hold one.
    spare_events: Vec<Arc<Event>>,
    /// It includes every stream that an unfinished operation runs in or takes a buffer from.
    streams: Vec<StreamUse>,
}

/// The sequence numbers of the latest operations that have used a stream. 0 means none.
struct StreamUse {
    stream: Stream,
    last_op: u64,
    last_send: u64,
}

impl Pending {
    fn retire_up_to(&mut self, sequence: u64) {
        let count = self.ops.partition_point(|op| op.completes_up_to <= sequence);
        self.spare_events.extend(self.ops.drain(..count).map(|op| op.end));
    }

    #[inline]
    fn note_use(&mut self, stream: Stream, op: QueuePosition) {
        let last_send = if op.sends { op.sequence } else { 0 };
        if let Some(known) = self.streams.iter_mut().find(|known| known.stream == stream) {
            known.last_op = op.sequence;
            known.last_send = known.last_send.max(last_send);
            return;
        }
        self.streams.retain(|known| known.last_op > op.last_completed);
        self.streams.push(StreamUse { stream, last_op: op.sequence, last_send });
    }
}

pub(super) struct DeviceQueue {
    runtime: Arc<dyn DeviceRuntime>,
    /// Orders one stream after another. Only the holder of the group's launch lock uses it.
    ordering_event: Event,
    /// The watchdog needs this lock. So it is never held across a driver call that queues work, since
    /// such a call blocks when its stream is full.
    pending: Mutex<Pending>,
    /// The events of continuations, oldest first.
    continuation_events: Mutex<VecDeque<Arc<Event>>>,
    shared_order: Arc<LaunchOrder>,
    /// Replaces `shared_order` after `run_apart`.
    own_order: OnceLock<Arc<LaunchOrder>>,
}

fn is_free(event: &Arc<Event>) -> bool {
    Arc::strong_count(event) == 1
}

impl DeviceQueue {
    pub fn new(runtime: &Arc<dyn DeviceRuntime>, order: Arc<LaunchOrder>) -> Result<Self> {
        Ok(Self {
            runtime: Arc::clone(runtime),
            ordering_event: Event::new(runtime)?,
            pending: Mutex::default(),
            continuation_events: Mutex::default(),
            shared_order: order,
            own_order: OnceLock::new(),
        })
    }

    #[inline]
    pub fn order(&self) -> &Arc<LaunchOrder> {
        self.own_order.get().unwrap_or(&self.shared_order)
    }

    /// The caller holds the launch lock.
    pub fn leave_shared_order(&self) {
        self.own_order.get_or_init(|| Arc::new(self.shared_order.branch()));
    }

    /// Has `launch` queue an operation after the one before it, and after the work that is now in the
    /// `producers`. The caller holds the launch lock.
    #[inline]
    pub fn enqueue(
        &self,
        op: &QueuedOp<'_>,
        producers: &[Stream],
        launch: impl FnOnce() -> Result<()>,
    ) -> LaunchOutcome<Error> {
        let stream = op.device.stream();
        let sequence = op.position.sequence;
        let mut last = self.order().last.lock();
        let mut prepare = || {
            self.runtime.bind()?;
            last.order_before(op.device)?;
            for &producer in producers {
                self.ordering_event.order_streams(producer, stream)?;
            }
            // The previous event has done its job, and letting go of it allows it to be used again.
            last.end = None;
            // Whatever can fail is done before the launch, while no work uses the buffers yet.
            let mut pending = self.pending.lock();
            pending.note_use(stream, op.position);
            for &producer in producers {
                pending.note_use(producer, op.position);
            }
            self.take_event(pending, op.position.last_completed)
        };
        let event = match prepare() {
            Ok(event) => event,
            Err(error) => {
                return LaunchOutcome { result: Err(error), end: OperationEnd::NotQueued };
            }
        };

        let result = launch();
        if let Err(error) = catch_backend_panic(|| event.record(stream)) {
            return LaunchOutcome { result: result.and(Err(error)), end: OperationEnd::Unknown };
        }
        if result.is_ok() {
            self.pending.lock().ops.push_back(PendingOp {
                sequence,
                completes_up_to: sequence,
                timeout: op.timeout,
                end: Arc::clone(&event),
            });
        }
        last.end = Some(Arc::clone(&event));
        let end = OperationEnd::At(CompletionEvent { event, sequence: Some(sequence) });
        LaunchOutcome { result, end }
    }

    #[inline]
    fn take_event(
        &self,
        mut pending: MutexGuard<'_, Pending>,
        last_completed: u64,
    ) -> Result<Arc<Event>> {
        if pending.spare_events.is_empty() {
            // If this were left to the watchdog, every call until its next poll would create an event.
            pending.retire_up_to(last_completed);
        }
        while let Some(event) = pending.spare_events.pop() {
            if is_free(&event) {
                return Ok(event);
            }
        }
        drop(pending);
        Event::new(&self.runtime).map(Arc::new)
    }

    /// Has `launch` put an operation in a stream that is capturing a graph. It gets no event, since
    /// none can be queried there. The caller holds the launch lock.
    #[cold]
    pub fn capture(
        &self,
        stream: Stream,
        owner_streams: impl Iterator<Item = Stream>,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.runtime.bind()?;
        // SAFETY: the runtime needs a live stream, and `Buffer`'s contract says that these are.
        let is_capturing = |&owner: &Stream| unsafe { self.runtime.is_capturing(owner) };
        // A capturing stream can be ordered only with others that are capturing.
        let capturing: Vec<_> = owner_streams.filter(is_capturing).collect();
        for &owner in &capturing {
            self.ordering_event.order_streams(owner, stream)?;
        }
        let result = launch();
        // The owners wait even after a failure, since part of the operation may have been captured.
        for &owner in &capturing {
            if let Err(error) = self.ordering_event.order_streams(stream, owner) {
                return result.and(Err(error));
            }
        }
        result
    }

    /// A captured operation does not run now, so it counts as complete with the operation before it.
    /// Returns true if there is none left to wait for.
    pub fn complete_with_previous(&self, sequence: u64) -> bool {
        let mut pending = self.pending.lock();
        let Some(previous) = pending.ops.back_mut() else { return true };
        previous.completes_up_to = sequence;
        false
    }

    /// An event at the present end of `stream`, in which a continuation has queued its work.
    pub fn record_continuation_end(&self, stream: Stream) -> Result<CompletionEvent> {
        let mut events = self.continuation_events.lock();
        let mut reusable = None;
        if events.len() == MAX_CONTINUATION_EVENTS || events.front().is_some_and(is_free) {
            reusable = events.pop_front().filter(is_free);
        }
        let event = match reusable {
            Some(event) => event,
            None => Arc::new(Event::new(&self.runtime)?),
        };
        events.push_back(Arc::clone(&event));
        drop(events);
        event.record(stream)?;
        Ok(CompletionEvent { event, sequence: None })
    }

    /// The end of the latest operation, unless that is known to have succeeded.
    pub fn latest_end(&self) -> Option<CompletionEvent> {
        let pending = self.pending.lock();
        let latest = pending.ops.back()?;
        Some(CompletionEvent {
            event: Arc::clone(&latest.end),
            sequence: Some(latest.completes_up_to),
        })
    }

    /// The latest operation whose end the device has passed. It may have been aborted.
    pub fn latest_passed(&self) -> Option<u64> {
        let pending = self.pending.lock();
        // They finish in order, so a binary search needs only a few queries for any number of them.
        let count = pending.ops.partition_point(|op| op.end.query() == Ok(true));
        Some(pending.ops[count.checked_sub(1)?].completes_up_to)
    }

    pub fn note_streams(&self, streams: &[Stream], op: QueuePosition) {
        let mut pending = self.pending.lock();
        for &stream in streams {
            pending.note_use(stream, op);
        }
    }

    /// The streams that the operations after `sequence` run in or take buffers from.
    pub fn streams_used_after(&self, sequence: u64) -> Vec<Stream> {
        let pending = self.pending.lock();
        let used = pending.streams.iter().filter(|known| known.last_op > sequence);
        used.map(|known| known.stream).collect()
    }

    /// The sequence number of the latest operation that sends and uses one of `streams`, or 0.
    pub fn last_send_from(&self, streams: &[Stream]) -> u64 {
        let pending = self.pending.lock();
        let used = pending.streams.iter().filter(|known| streams.contains(&known.stream));
        used.map(|known| known.last_send).max().unwrap_or(0)
    }

    /// Forgets the operations up to `last_completed`, and returns the oldest of the rest.
    pub fn oldest_pending(&self, last_completed: u64) -> Option<PendingOp> {
        let mut pending = self.pending.lock();
        pending.retire_up_to(last_completed);
        pending.ops.front().cloned()
    }
}
