//! Orders the uses of one [`DeviceBuffer`](super::DeviceBuffer) across streams.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use rankwise_backend::{Result, Stream};

use super::{Device, Event};
use crate::util::error::invalid_argument;

/// Knows which events a buffer's next use has to wait for.
///
/// The owner stream waits for a use on another stream only when it next touches the buffer. Waiting
/// at once would stop the owner stream's other work from overlapping with that use.
#[derive(Debug)]
pub(super) struct UseTracker {
    /// Present if the owner stream is CUDA's per-thread stream. Each thread then uses the buffer on a
    /// different stream, so every use waits for this event and records it again.
    per_thread_use: Option<Mutex<Event>>,
    /// Most buffers never have one, and then a use takes no lock.
    foreign_use: OnceLock<Mutex<ForeignUse>>,
    has_unrecorded_use: AtomicBool,
}

/// The latest use on a stream other than the owner stream.
#[derive(Debug)]
struct ForeignUse {
    end: Event,
    /// Whether the owner stream has yet to wait for `end`.
    is_outstanding: bool,
}

impl UseTracker {
    pub fn new(owner: &Device) -> Result<Self> {
        let per_thread_use = match owner.runtime() {
            Some(runtime) if owner.has_per_thread_stream() => {
                Some(Mutex::new(Event::new(runtime)?))
            }
            _ => None,
        };
        Ok(Self {
            per_thread_use,
            foreign_use: OnceLock::new(),
            has_unrecorded_use: AtomicBool::new(false),
        })
    }

    /// Whether a use could not be recorded. Nothing then says when the buffer may be freed.
    pub fn has_unrecorded_use(&self) -> bool {
        self.has_unrecorded_use.load(Ordering::Relaxed)
    }

    fn note_if_failed(&self, recorded: Result<()>) -> Result<()> {
        if recorded.is_err() {
            self.has_unrecorded_use.store(true, Ordering::Relaxed);
        }
        recorded
    }

    /// Runs `work`, which uses the buffer on the owner stream, after the buffer's other uses.
    #[inline]
    pub fn use_on_owner<R>(&self, owner: &Device, work: impl FnOnce() -> Result<R>) -> Result<R> {
        let must_record = !owner.is_host() && self.wait_for_earlier_uses(owner)?;
        let result = work();
        if must_record {
            self.note_if_failed(self.record_per_thread_use(owner.stream()))?;
        }
        result
    }

    /// Makes the owner stream wait. Returns whether the use must be recorded afterwards.
    fn wait_for_earlier_uses(&self, owner: &Device) -> Result<bool> {
        let is_per_thread = self.per_thread_use.is_some();
        if !is_per_thread && !self.has_outstanding_use() {
            return Ok(false);
        }
        if owner.is_capturing() {
            self.check_idle_for_capture()?;
            return Ok(false);
        }
        if let Some(mut foreign_use) = self.lock_foreign_use()
            && foreign_use.is_outstanding
        {
            foreign_use.end.stream_wait(owner.stream())?;
            // With a per-thread stream, only this thread's stream has waited. A reader on another
            // thread may come before this use is recorded, and must wait for itself.
            foreign_use.is_outstanding = is_per_thread;
        }
        if let Some(event) = &self.per_thread_use {
            event.lock().stream_wait(owner.stream())?;
        }
        Ok(is_per_thread)
    }

    fn record_per_thread_use(&self, stream: Stream) -> Result<()> {
        let Some(event) = &self.per_thread_use else { return Ok(()) };
        let event = event.lock();
        // A reader on another thread may have recorded the event meanwhile. Waiting again makes the
        // new record cover that use too.
        event.stream_wait(stream)?;
        event.record(stream)
    }

    fn has_outstanding_use(&self) -> bool {
        self.lock_foreign_use().is_some_and(|foreign_use| foreign_use.is_outstanding)
    }

    fn lock_foreign_use(&self) -> Option<MutexGuard<'_, ForeignUse>> {
        self.foreign_use.get().map(Mutex::lock)
    }

    /// A capturing stream cannot wait for an event from before the capture, so none may be pending.
    pub fn check_idle_for_capture(&self) -> Result<()> {
        if let Some(foreign_use) = self.lock_foreign_use()
            && foreign_use.is_outstanding
            && !foreign_use.end.query()?
        {
            return Err(invalid_argument(
                "a buffer is still in use on another stream; synchronize the device before a capture",
            ));
        }
        Ok(())
    }

    /// Makes the stream of `other` wait for all earlier uses of the buffer.
    pub fn begin_foreign_use(&self, owner: &Device, other: &Device) -> Result<()> {
        if let Some(event) = &self.per_thread_use {
            event.lock().stream_wait(other.stream())?;
        } else if let Some(runtime) = other.runtime() {
            Event::new(runtime)?.order_streams(owner.stream(), other.stream())?;
        }
        // Recording also makes the stream wait for the previous foreign use.
        self.record_foreign_use(other)
    }

    /// Notes that the work now in the stream of `other` uses the buffer.
    pub fn record_foreign_use(&self, other: &Device) -> Result<()> {
        self.note_if_failed(self.record_end_of_foreign_use(other))
    }

    fn record_end_of_foreign_use(&self, other: &Device) -> Result<()> {
        let Some(runtime) = other.runtime() else { return Ok(()) };
        let mut foreign_use = match self.lock_foreign_use() {
            Some(foreign_use) => foreign_use,
            None => {
                let first = ForeignUse { end: Event::new(runtime)?, is_outstanding: false };
                self.foreign_use.get_or_init(|| Mutex::new(first)).lock()
            }
        };
        // There is only one event, so the new record has to come after the use that it replaces.
        if foreign_use.is_outstanding {
            foreign_use.end.stream_wait(other.stream())?;
        }
        foreign_use.is_outstanding = true;
        foreign_use.end.record(other.stream())
    }
}
