//! A group's queue of started operations, and the worker thread that runs them in the order of issue.
//!
//! On the host every started operation comes here, since the backend's launch blocks. On a device a
//! launch only queues work, so the queue is used only by a link that is still connecting, and by a started
//! `_bytes` form.
//!
//! Waking the worker and hearing back from it takes many times as long as a small operation. Two rules
//! spare a program that cost when it would gain nothing from the worker:
//!
//! - A thread that waits for the task at the front runs it itself, unless the worker has begun it.
//! - After a series of tasks that were each waited for at once, a push does not wake the worker. The
//!   worker polls instead, and takes a task that has been left for longer. That ends the series.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use rankwise_backend::Result;

use crate::config::timeouts::{PROMPT_WAIT, WORKER_POLL_PERIOD};
use crate::state::GroupState;
use crate::util::sync::{Condvar, Mutex, MutexGuard};
use crate::util::thread;

/// The length of the series. With a short one, a program that overlaps some of its operations and waits
/// for others at once would often have its work begin late.
const MIN_PROMPT_WAITS: u64 = 16;

type Task = Box<dyn FnOnce() + Send>;

/// The thread starts when it is first needed, and ends when the queue is dropped.
#[derive(Default)]
pub(crate) struct HostQueue {
    /// It is set under the lock.
    has_thread: AtomicBool,
    shared: Arc<Shared>,
}

/// A task's place in its queue.
pub(crate) struct Ticket {
    shared: Arc<Shared>,
    /// Tasks count from 1.
    number: u64,
    /// When the push returned.
    issued: Instant,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    /// Both counts are written under the lock, and are atomic so that a blocking call can read them without.
    pushed_count: AtomicU64,
    finished_count: AtomicU64,
    worker_wakeup: Condvar,
    task_finished: Condvar,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<QueuedTask>,
    /// Whether some thread is running a task.
    is_running: bool,
    worker: Worker,
    /// How many tasks in a row were waited for within [`PROMPT_WAIT`].
    prompt_waits: u64,
    /// The number of threads in `drain`. Notifying is a system call, even if nobody waits.
    draining_threads: usize,
    is_closed: bool,
}

struct QueuedTask {
    task: Task,
    pushed: Instant,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Worker {
    /// It will look at the queue before it next waits.
    #[default]
    Awake,
    /// It will look within [`WORKER_POLL_PERIOD`].
    Polling,
    Asleep,
}

impl State {
    fn expects_prompt_wait(&self) -> bool {
        self.prompt_waits >= MIN_PROMPT_WAITS
    }

    fn has_task_for_worker(&self) -> bool {
        let Some(front) = self.tasks.front() else { return false };
        !self.is_running && (!self.expects_prompt_wait() || front.pushed.elapsed() > PROMPT_WAIT)
    }
}

impl HostQueue {
    /// Starts the thread unless it is running. This is apart from [`push`](Self::push) so that a
    /// caller still has its buffers if it fails.
    pub fn start_thread(&self) -> Result<()> {
        if self.has_thread.load(Relaxed) {
            return Ok(());
        }
        let _state = self.shared.state.lock();
        if !self.has_thread.load(Relaxed) {
            let shared = Arc::clone(&self.shared);
            thread::spawn("work", move || shared.run_worker())?;
            self.has_thread.store(true, Relaxed);
        }
        Ok(())
    }

    /// Call [`start_thread`](Self::start_thread) first.
    pub fn push(&self, task: Task) -> Ticket {
        let shared = &self.shared;
        let pushed = Instant::now();
        let mut state = shared.state.lock();
        if !state.tasks.is_empty() {
            state.prompt_waits = 0;
        }
        state.tasks.push_back(QueuedTask { task, pushed });
        let number = shared.pushed_count.load(Relaxed) + 1;
        shared.pushed_count.store(number, Release);
        // The worker may take this thread's core when it wakes, which must not make the wait seem late.
        let issued = if shared.wake_worker_if_needed(state) { Instant::now() } else { pushed };
        Ticket { shared: Arc::clone(shared), number, issued }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        let pushed_count = self.shared.pushed_count.load(Acquire);
        self.shared.finished_count.load(Acquire) >= pushed_count
    }

    /// Waits for the tasks that were pushed before this call. An interrupt fails `group`, which ends them.
    #[inline]
    pub fn drain(&self, group: &Arc<GroupState>) {
        if !self.is_idle() {
            self.wait_for_pushed_tasks(group);
        }
    }

    #[cold]
    fn wait_for_pushed_tasks(&self, group: &Arc<GroupState>) {
        let shared = &self.shared;
        let pushed_count = shared.pushed_count.load(Acquire);
        shared.end_prompt_waits();
        let mut state = shared.state.lock();
        state.draining_threads += 1;
        while shared.finished_count.load(Acquire) < pushed_count {
            let Some(period) = group.interrupt_period() else {
                state = shared.task_finished.wait(state);
                continue;
            };
            // The check is the application's code, so it does not run under the lock.
            drop(shared.task_finished.wait_for(state, period));
            group.fail_if_interrupted();
            state = shared.state.lock();
        }
        state.draining_threads -= 1;
    }
}

impl Drop for HostQueue {
    fn drop(&mut self) {
        if *self.has_thread.get_mut() {
            self.shared.state.lock().is_closed = true;
            self.shared.worker_wakeup.notify_all();
        }
    }
}

impl Ticket {
    /// For a thread that will block until the task has finished. It runs the task now if that is next.
    pub fn run_if_next(&self) {
        let is_prompt = self.issued.elapsed() <= PROMPT_WAIT;
        let shared = &self.shared;
        let mut state = shared.state.lock();
        state.prompt_waits = if is_prompt { state.prompt_waits + 1 } else { 0 };
        if !state.is_running && shared.finished_count.load(Relaxed) + 1 == self.number {
            state = shared.run_front(state);
        }
        shared.wake_worker_if_needed(state);
    }

    /// For a thread that wants the task's result, but may not block for as long as the task takes.
    pub fn leave_to_worker(&self) {
        self.shared.end_prompt_waits();
    }
}

impl Shared {
    fn end_prompt_waits(&self) {
        let mut state = self.state.lock();
        state.prompt_waits = 0;
        self.wake_worker_if_needed(state);
    }

    /// Makes sure that the worker will look at the queued tasks, and returns whether it had to be woken.
    fn wake_worker_if_needed(&self, mut state: MutexGuard<'_, State>) -> bool {
        let would_miss_task = match state.worker {
            Worker::Awake => false,
            Worker::Polling => !state.expects_prompt_wait(),
            Worker::Asleep => true,
        };
        // A thread that is running a task calls this again afterwards.
        if !would_miss_task || state.tasks.is_empty() || state.is_running {
            return false;
        }
        state.worker = Worker::Awake;
        drop(state);
        self.worker_wakeup.notify_all();
        true
    }

    /// Runs the task at the front, without holding the lock.
    fn run_front<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let Some(QueuedTask { task, .. }) = state.tasks.pop_front() else { return state };
        state.is_running = true;
        drop(state);
        // A task reports its own panics. This catches one from dropping the application's buffer.
        let _ = catch_unwind(AssertUnwindSafe(task));
        let mut state = self.state.lock();
        state.is_running = false;
        self.finished_count.store(self.finished_count.load(Relaxed) + 1, Release);
        if state.draining_threads > 0 {
            self.task_finished.notify_all();
        }
        state
    }

    fn run_worker(&self) {
        let mut last_seen_count = 0;
        let mut state = self.state.lock();
        while !state.is_closed {
            if state.has_task_for_worker() {
                if state.expects_prompt_wait() {
                    state.prompt_waits = 0;
                }
                state = self.run_front(state);
                continue;
            }
            // Polling goes on only while tasks keep coming, so an idle group uses no processor time.
            let pushed_count = self.pushed_count.load(Relaxed);
            let is_in_use = pushed_count != last_seen_count || !state.tasks.is_empty();
            last_seen_count = pushed_count;
            if state.expects_prompt_wait() && is_in_use {
                state.worker = Worker::Polling;
                state = self.worker_wakeup.wait_for(state, WORKER_POLL_PERIOD);
            } else {
                state.worker = Worker::Asleep;
                state = self.worker_wakeup.wait(state);
            }
            state.worker = Worker::Awake;
        }
    }
}
