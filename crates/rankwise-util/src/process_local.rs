//! Statics that start afresh in a forked child.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// A static of which each process has a value of its own.
///
/// `fork` copies memory but not threads. An ordinary static would give the child a list of the
/// parent's groups, a record of a thread that is not there, or a lock that nobody will release.
#[derive(Debug)]
pub struct ProcessLocal<T> {
    /// Null, or an entry that is never freed.
    current: AtomicPtr<Entry<T>>,
    /// Threads share the value, so this type is `Sync` only if `T` is.
    shared: PhantomData<T>,
}

#[derive(Debug)]
struct Entry<T> {
    process: u32,
    value: T,
}

impl<T: Default> ProcessLocal<T> {
    /// Each process makes its value at its first [`get`](Self::get).
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(ptr::null_mut()), shared: PhantomData }
    }

    /// The value of the calling process.
    pub fn get(&self) -> &T {
        let process = std::process::id();
        loop {
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: the only pointers stored are leaked boxes, which are never freed or written.
            if let Some(entry) = unsafe { current.as_ref() }
                && entry.process == process
            {
                return &entry.value;
            }
            // If another thread wins this race, the next pass finds its entry and ours is leaked.
            let fresh = Box::into_raw(Box::new(Entry { process, value: T::default() }));
            let _ =
                self.current.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Relaxed);
        }
    }
}
