//! A group's worker thread, which runs started operations in the order of issue.
//!
//! On the host every started operation runs here, since the backend's launch blocks. On a device a
//! launch only queues work, so only a link that is still connecting uses the thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Receiver, Sender};

use parking_lot::{Condvar, Mutex};
use rankwise_backend::Result;

use crate::util::thread;

type Task = Box<dyn FnOnce() + Send>;

/// The thread starts when it is first needed, and ends when the queue is dropped.
#[derive(Debug, Default)]
pub(crate) struct HostQueue {
    worker: Mutex<Option<Sender<Task>>>,
    pushed_count: AtomicU64,
    progress: Arc<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    /// It is written under `lock`, and is atomic so that a blocking call can read it without.
    finished_count: AtomicU64,
    lock: Mutex<()>,
    advanced: Condvar,
}

impl HostQueue {
    /// Starts the thread unless it is running. This is apart from [`push`](Self::push) so that a
    /// caller still has its buffers if it fails.
    pub fn start_thread(&self) -> Result<()> {
        let mut worker = self.worker.lock();
        if worker.is_none() {
            let (sender, tasks) = mpsc::channel();
            let progress = Arc::clone(&self.progress);
            thread::spawn("work", move || run_tasks(tasks, &progress))?;
            *worker = Some(sender);
        }
        Ok(())
    }

    /// Call [`start_thread`](Self::start_thread) first.
    pub fn push(&self, task: Task) {
        if let Some(worker) = &*self.worker.lock() {
            self.pushed_count.fetch_add(1, Release);
            // Sending cannot fail, since the thread runs for as long as the sender exists.
            let _ = worker.send(task);
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        let pushed_count = self.pushed_count.load(Acquire);
        self.progress.finished_count.load(Acquire) >= pushed_count
    }

    /// Waits for the tasks that were pushed before this call.
    #[inline]
    pub fn drain(&self) {
        if !self.is_idle() {
            self.wait_for_pushed_tasks();
        }
    }

    #[cold]
    fn wait_for_pushed_tasks(&self) {
        let pushed_count = self.pushed_count.load(Acquire);
        let mut lock = self.progress.lock.lock();
        while self.progress.finished_count.load(Acquire) < pushed_count {
            self.progress.advanced.wait(&mut lock);
        }
    }
}

fn run_tasks(tasks: Receiver<Task>, progress: &Progress) {
    for task in tasks {
        // A task reports its own panics. This catches one from dropping the application's buffer.
        let _ = catch_unwind(AssertUnwindSafe(task));
        let _lock = progress.lock.lock();
        progress.finished_count.fetch_add(1, Release);
        progress.advanced.notify_all();
    }
}
