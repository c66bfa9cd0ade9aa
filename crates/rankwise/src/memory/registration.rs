//! Keeps registered memory until the device has finished with it.

use std::mem::ManuallyDrop;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use rankwise_backend::{RegisteredMemory, Result};

use super::{Device, Event};
use crate::config::timeouts::{DEFAULT_TIMEOUT, TEARDOWN_POLL_PERIOD};
use crate::util::error::invalid_argument;
use crate::util::thread;

/// The memory behind a buffer from `alloc`. On a device the buffer shares it with its group, since the ranks
/// have to free it in one order. It is freed by [`free_now`](Self::free_now), or when both have let go.
#[derive(Debug)]
pub(crate) struct Registration {
    /// It is empty only on the way to this value's drop.
    memory: Option<RegisteredMemory>,
    device: Device,
    /// The end of the buffer's owner stream when the buffer was dropped. Unlike other device memory, this is
    /// not freed in the order of a stream.
    last_use: OnceLock<Event>,
    has_group_failed: AtomicBool,
}

impl Registration {
    pub fn new(memory: RegisteredMemory, device: &Device) -> Self {
        Self {
            memory: Some(memory),
            device: device.clone(),
            last_use: OnceLock::new(),
            has_group_failed: AtomicBool::new(false),
        }
    }

    /// On a device, an abort does not stop a late peer's kernel from writing the memory.
    pub fn note_group_failure(&self) {
        self.has_group_failed.store(true, Relaxed);
    }

    /// Fails if the memory's contents could change at any time.
    pub(super) fn check_not_exposed(&self) -> Result<()> {
        if !self.has_group_failed.load(Relaxed) {
            return Ok(());
        }
        Err(invalid_argument(
            "a buffer is from the alloc of a group that has failed, whose late ranks may still write it; \
             allocate a new one",
        ))
    }

    /// Notes that only the work that is now in the owner stream may still use the memory. If this fails or is
    /// never called, memory on a device is leaked.
    pub(super) fn record_last_use(&self) -> Result<()> {
        // An event of a capture says nothing of when the graph runs.
        if let Some(runtime) = self.device.runtime()
            && !self.device.is_capturing()
        {
            let event = Event::new(runtime)?;
            event.record(self.device.stream())?;
            self.last_use.get_or_init(|| event);
        }
        Ok(())
    }

    /// Whether the buffer on a device was dropped, and the device has finished with it.
    pub fn is_unused(&self) -> bool {
        self.last_use.get().is_some_and(|event| event.query() == Ok(true))
    }

    /// Frees memory that [is unused](Self::is_unused), on this thread.
    pub fn free_now(mut self) {
        drop(self.memory.take());
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        if self.device.is_host() {
            return drop(memory);
        }
        let Some(last_use) = self.last_use.take() else { return std::mem::forget(memory) };
        // If no thread can be started, the closure is dropped unrun, and the memory is leaked.
        let pending =
            ManuallyDrop::new(PendingFree { memory, device: self.device.clone(), last_use });
        let _ = thread::spawn("free", move || ManuallyDrop::into_inner(pending).run());
    }
}

struct PendingFree {
    memory: RegisteredMemory,
    device: Device,
    last_use: Event,
}

impl PendingFree {
    fn run(self) {
        let start = Instant::now();
        while self.last_use.query() == Ok(false) && start.elapsed() < DEFAULT_TIMEOUT {
            std::thread::sleep(TEARDOWN_POLL_PERIOD);
        }
        if self.last_use.query() != Ok(true) || self.device.bind().is_err() {
            std::mem::forget(self.memory);
        }
    }
}
