//! The two polling threads that serve a whole process.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_backend::Result;
use rankwise_util::ProcessLocal;

use super::thread;

/// Enforces the timeouts of all groups and stores, so that no call has to time itself.
pub(crate) static WATCHDOG: Poller = Poller::new("watch");

/// Wakes futures whose work is on a device or has failed.
pub(crate) static WAKER: Poller = Poller::new("wake");

/// Something that a [`Poller`] looks at again and again.
///
/// All entries share one thread. So neither `poll` nor the entry's drop may block, and an entry must
/// not be the last owner of anything whose drop does.
pub(crate) trait Polled: Send {
    /// Returns `Break` to be removed.
    fn poll(&mut self) -> ControlFlow<()>;

    /// The longest that the thread should sleep before the next poll.
    fn pause(&self) -> Duration;
}

/// A thread that starts with its first entry, and ends when it has none left.
pub(crate) struct Poller {
    name: &'static str,
    inbox: ProcessLocal<Mutex<Inbox>>,
}

#[derive(Default)]
struct Inbox {
    new_entries: Vec<Box<dyn Polled>>,
    has_thread: bool,
}

impl Poller {
    const fn new(name: &'static str) -> Self {
        Self { name, inbox: ProcessLocal::new() }
    }

    pub fn add(&'static self, entry: Box<dyn Polled>) -> Result<()> {
        let mut inbox = self.inbox.get().lock();
        if !inbox.has_thread {
            thread::spawn(self.name, || run(self.inbox.get()))?;
            inbox.has_thread = true;
        }
        inbox.new_entries.push(entry);
        Ok(())
    }
}

fn run(inbox: &Mutex<Inbox>) {
    let mut entries = Vec::new();
    loop {
        let mut locked = inbox.lock();
        entries.append(&mut locked.new_entries);
        if entries.is_empty() {
            locked.has_thread = false;
            return;
        }
        drop(locked);

        // A panic in one backend or one executor's waker must not stop the polling of the others.
        let is_finished = |entry: &mut Box<dyn Polled>| {
            catch_unwind(AssertUnwindSafe(|| entry.poll())).is_ok_and(|flow| flow.is_break())
        };
        for finished in entries.extract_if(.., is_finished) {
            let _ = catch_unwind(AssertUnwindSafe(|| drop(finished)));
        }
        if let Some(pause) = entries.iter().map(|entry| entry.pause()).min() {
            std::thread::sleep(pause);
        }
    }
}
