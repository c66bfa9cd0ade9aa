//! Keeps the buffers of a `Work` that was dropped, until the device has finished with them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::memory::Event;

#[derive(Default)]
pub(crate) struct Stash {
    /// Oldest first.
    entries: Mutex<Vec<Entry>>,
}

struct Entry {
    ends: Vec<Arc<Event>>,
    _buffers: Box<dyn Send>,
}

impl Entry {
    fn is_finished(&self) -> bool {
        self.ends.iter().all(|end| end.query() == Ok(true))
    }
}

impl Stash {
    /// Keeps `buffers` until the device has passed all of `ends`.
    pub fn keep(&self, buffers: Box<dyn Send>, ends: Vec<Arc<Event>>) {
        self.entries.lock().push(Entry { ends, _buffers: buffers });
    }

    /// Drops the buffers that the device has finished with.
    ///
    /// The watchdog must not call this. A free is work in the buffer's stream, and that stream may be
    /// capturing, or may be a different one on each thread.
    pub fn release_finished(&self) {
        let mut entries = self.entries.lock();
        // Entries finish roughly in order. Stopping at the first busy one keeps a long list cheap.
        let count = entries.iter().take_while(|entry| entry.is_finished()).count();
        let finished: Vec<_> = entries.drain(..count).collect();
        // A buffer's drop is the application's code, so it runs outside the lock.
        drop(entries);
        drop(finished);
    }
}

impl Drop for Stash {
    fn drop(&mut self) {
        for entry in self.entries.get_mut().drain(..) {
            // The device may still write a buffer that is not finished, so it is leaked.
            if !entry.is_finished() {
                std::mem::forget(entry);
            }
        }
    }
}
