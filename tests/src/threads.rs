//! Runs a test, or its ranks, on threads of the test's own process.

use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use rankwise::{CommBackend, Device, MemoryStore, ProcessGroup};

use crate::timeouts::DEADLINE;

/// Runs `body` on another thread, and fails if it hangs.
pub fn within_deadline<R: Send + 'static>(body: impl FnOnce() -> R + Send + 'static) -> R {
    let (sender, receiver) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        // The channel disconnects when `body` returns or panics.
        let _sender = sender;
        body()
    });
    let waited = receiver.recv_timeout(DEADLINE);
    assert_ne!(waited, Err(mpsc::RecvTimeoutError::Timeout), "the test hung");
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Wakes an executor by sending it a message.
struct ChannelWaker(mpsc::Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        // Sending fails only if the future has completed already.
        let _ = self.0.send(());
    }
}

/// A minimal executor. It polls again only when it is woken, so a lost wakeup hangs the test.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let (sender, wakeups) = mpsc::channel();
    let waker = Waker::from(Arc::new(ChannelWaker(sender)));
    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => wakeups.recv().unwrap(),
        }
    }
}

/// Runs `body` on `size` threads with a group each, and returns their results in rank order.
///
/// Unlike `rankwise::local`, it leaves the other ranks alone when one fails.
pub fn threads<B: CommBackend + Clone, R: Send + 'static>(
    backend: B,
    size: usize,
    body: impl Fn(ProcessGroup<B>) -> R + Send + Sync + 'static,
) -> Vec<R> {
    within_deadline(move || {
        let store = Arc::new(MemoryStore::new());
        let run = |rank| {
            // Tests that run at once could deadlock if they shared the devices' default streams.
            let device = Device::for_backend(&backend, rank).unwrap().with_new_stream().unwrap();
            let builder = ProcessGroup::builder(device);
            body(builder.rank(rank, size, store.clone()).build_with(backend.clone()).unwrap())
        };
        std::thread::scope(|scope| {
            let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    })
}
