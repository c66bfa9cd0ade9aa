//! Using a buffer on a stream other than its owner stream.

use rankwise_backend::{RawBuffer, Result, Stream};

use super::{Buffer, BufferMut, Device, Event, Memory};

impl Device {
    /// Passes the memory of `buffer` to `queue`, which queues work in this stream that reads it. That
    /// work comes after the work now in the buffer's own stream, and before later work there.
    pub fn reading<R>(
        &self,
        buffer: &(impl Buffer + ?Sized),
        queue: impl FnOnce(RawBuffer) -> Result<R>,
    ) -> Result<R> {
        buffer.with_raw(|memory| self.with_ordered_access(memory, queue))
    }

    /// Like [`reading`](Self::reading), for work that writes the buffer.
    pub fn writing<R>(
        &self,
        buffer: &mut (impl BufferMut + ?Sized),
        queue: impl FnOnce(RawBuffer) -> Result<R>,
    ) -> Result<R> {
        buffer.with_raw_mut(|memory| self.with_ordered_access(memory, queue))
    }

    pub(super) fn with_ordered_access<R>(
        &self,
        memory: Memory,
        queue: impl FnOnce(RawBuffer) -> Result<R>,
    ) -> Result<R> {
        let raw = *memory.check(self.id())?;
        let owner_stream = memory.owner_stream().unwrap_or(self.stream());
        let Some(event) = self.event_for_ordering_with(owner_stream)? else { return queue(raw) };
        event.order_streams(owner_stream, self.stream())?;
        let result = queue(raw);
        // The owner stream waits even after an error, since some work may have been queued.
        if let Err(error) = event.order_streams(self.stream(), owner_stream) {
            // SAFETY: `raw` was checked to be on this device, and its buffer is still borrowed.
            unsafe { self.drain_stream(raw) };
            return Err(error);
        }
        result
    }

    /// Returns `None` if the two streams need not or cannot be ordered.
    fn event_for_ordering_with(&self, owner_stream: Stream) -> Result<Option<Event>> {
        let Some(runtime) = self.runtime() else { return Ok(None) };
        if owner_stream == self.stream() {
            return Ok(None);
        }
        // SAFETY: the runtime needs a live stream, and `Buffer`'s contract says that this one is.
        let owner_is_capturing = unsafe { runtime.is_capturing(owner_stream) };
        // A stream that is capturing cannot be ordered with one that is not.
        if owner_is_capturing != self.is_capturing() {
            return Ok(None);
        }
        Event::new(runtime).map(Some)
    }
}
