//! An owned device event.

use std::sync::Arc;

use rankwise_backend::{DeviceRuntime, Event as RawEvent, Result, Stream};

/// A point in a stream, as a `cudaEvent_t` is.
///
/// The methods take raw streams. Callers get those only from a `Device` or a buffer's `Memory` on the
/// event's device, and both of those guarantee that their stream is alive.
#[derive(Debug)]
pub(crate) struct Event {
    runtime: Arc<dyn DeviceRuntime>,
    raw: RawEvent,
}

impl Event {
    pub fn new(runtime: &Arc<dyn DeviceRuntime>) -> Result<Self> {
        Ok(Self { raw: runtime.create_event()?, runtime: Arc::clone(runtime) })
    }

    /// Moves the event to the present end of `stream`.
    #[inline]
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the runtime needs live handles. `self` owns the event, and the type's doc says why
        // the stream is alive.
        unsafe { self.runtime.record(self.raw, stream) }
    }

    /// Makes later work in `stream` wait for the event. It does not block the host.
    #[inline]
    pub fn stream_wait(&self, stream: Stream) -> Result<()> {
        // SAFETY: the runtime needs live handles. `self` owns the event, and the type's doc says why
        // the stream is alive.
        unsafe { self.runtime.wait(stream, self.raw) }
    }

    /// Makes later work in `second` wait for the work that is now in `first`.
    #[inline]
    pub fn order_streams(&self, first: Stream, second: Stream) -> Result<()> {
        if first != second {
            self.record(first)?;
            self.stream_wait(second)?;
        }
        Ok(())
    }

    /// Whether the device has passed the event.
    pub fn query(&self) -> Result<bool> {
        // SAFETY: the runtime needs a live event, and `self` owns it.
        unsafe { self.runtime.is_done(self.raw) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: an event may be destroyed once, and only this drop does so.
        unsafe { self.runtime.destroy_event(self.raw) }
    }
}
