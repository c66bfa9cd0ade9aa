//! An allocator that keeps accounts for each thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, Ordering};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// What this thread has allocated, less what it has freed.
    static BYTES: Cell<isize> = const { Cell::new(0) };
}

/// The most `BYTES` that any thread has had.
static PEAK_BYTES: AtomicIsize = AtomicIsize::new(0);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// The default `alloc_zeroed` and `realloc` call `alloc`, so they are counted too.
// SAFETY: every block comes from `System` and goes back to it unchanged, so `System` upholds the
// trait's contract. The counters are constant thread-locals, which neither allocate nor unwind.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size() as isize);
        PEAK_BYTES.fetch_max(BYTES.get(), Ordering::Relaxed);
        // SAFETY: `System` needs a layout of non-zero size, which this method's caller guarantees.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: the caller got `ptr` from `alloc` with this layout, so `System` allocated it.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// How often `work` allocates on this thread.
pub fn allocations_of(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

/// The most memory that one thread of this process has held at once.
pub fn peak_bytes_of_any_thread() -> usize {
    PEAK_BYTES.load(Ordering::Relaxed) as usize
}
