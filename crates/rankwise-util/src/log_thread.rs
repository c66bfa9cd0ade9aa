//! A thread that writes log messages for the library's other threads.
//!
//! Writing one can block for any time: stderr may be a pipe that nobody reads, the application may hold
//! its lock, and a `tracing` subscriber is the application's code. A thread that sends heartbeats or
//! serves the store must not wait for that.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::{ProcessLocal, thread};

/// While the thread is blocked, messages beyond this many are dropped.
const MAX_QUEUED_MESSAGES: usize = 1024;

type Message = Box<dyn FnOnce() + Send>;

/// It is empty until the first message.
static QUEUE: ProcessLocal<Mutex<Option<SyncSender<Message>>>> = ProcessLocal::new();

/// Has the log thread call `write`. It never blocks.
pub fn submit(write: impl FnOnce() + Send + 'static) {
    let mut queue = QUEUE.get().lock().unwrap_or_else(PoisonError::into_inner);
    if queue.is_none() {
        *queue = start_thread();
    }
    if let Some(queue) = &*queue {
        let _ = queue.try_send(Box::new(write));
    }
}

/// Waits up to `timeout` until the messages so far are written.
pub fn flush(timeout: Duration) {
    let Some(queue) = QUEUE.get().lock().unwrap_or_else(PoisonError::into_inner).clone() else {
        return;
    };
    let (sender, dropped) = mpsc::channel::<()>();
    if queue.try_send(Box::new(move || drop(sender))).is_ok() {
        let _ = dropped.recv_timeout(timeout);
    }
}

fn start_thread() -> Option<SyncSender<Message>> {
    let (queue, messages) = mpsc::sync_channel::<Message>(MAX_QUEUED_MESSAGES);
    let write_all = move || {
        for write in messages {
            // A subscriber that panics must not end all logging.
            let _ = catch_unwind(AssertUnwindSafe(write));
        }
    };
    thread::spawn("log", write_all).ok()?;
    Some(queue)
}
