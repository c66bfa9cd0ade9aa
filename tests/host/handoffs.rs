//! Which thread runs a started operation or a link's send, and that neither depends on the application's help.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rankwise::ReduceOp::Sum;
use rankwise::{AnyBackend, CommBackend, OperationState, Result, Shm};
use rankwise_backend::{Init, Launch, Layer, LayerComm, Layered};
use rankwise_tests::{block_on, threads, wait_until};

/// Counts the launches on the application's threads.
#[derive(Clone, Default)]
struct CountInline(Arc<AtomicUsize>);

// SAFETY: it overrides only `launch`, which passes everything on.
unsafe impl Layer for CountInline {
    const NAME: &str = "count-inline";
    type State = ();

    fn open() -> Result<Self> {
        Ok(Self::default())
    }

    fn new_state(&self, _: &Init<'_>) -> Result<()> {
        Ok(())
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<()>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        if std::thread::current().name().is_none_or(|name| !name.starts_with("rankwise")) {
            self.0.fetch_add(1, SeqCst);
        }
        // SAFETY: the launch is passed on unchanged.
        unsafe { inner.launch(&comm.inner, launch) }
    }
}

#[test]
fn work_that_is_waited_for_at_once_comes_to_run_on_the_waiting_thread() {
    let counter = CountInline::default();
    threads(Layered::new(counter.clone(), Shm::default()), 1, move |group| {
        while counter.0.load(SeqCst) < 1000 {
            assert_eq!(group.start().all_reduce([1_u8], Sum).unwrap().wait(), Ok([1]));
        }
    });
}

/// After a series of prompt waits, the worker thread is not woken for each operation.
#[test]
fn work_progresses_by_itself_after_any_series_of_prompt_waits() {
    threads(Shm::default(), 2, |group| {
        for round in 0..120 {
            for _ in 0..round {
                group.start().barrier().unwrap().wait().unwrap();
            }
            let work = group.start().all_reduce([1_u8], Sum).unwrap();
            match round % 4 {
                0 => wait_until(|| {
                    let last = group.dump().operations.pop();
                    last.is_some_and(|last| {
                        last.call.starts_with("all_reduce")
                            && last.state == OperationState::Completed
                    })
                }),
                1 => group.barrier().unwrap(),
                2 => group.start().barrier().unwrap().wait().unwrap(),
                _ => {}
            }
            assert_eq!(block_on(work), Ok([2]));
        }
    });
}

#[test]
fn threads_that_start_and_wait_on_one_group_all_finish() {
    threads(Shm::default(), 2, |group| {
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for _ in 0..2000 {
                        assert_eq!(group.start().all_reduce([1_u8], Sum).unwrap().wait(), Ok([2]));
                    }
                });
            }
        });
    });
}

#[test]
fn a_links_send_runs_on_the_calling_thread_once_the_receive_is_posted() {
    let counter = CountInline::default();
    threads(Layered::new(counter.clone(), Shm::default()), 2, move |group| {
        let link = group.link(1 - group.rank()).unwrap();
        // An awaited receive always runs on the worker thread, so only rank 0's sends are counted.
        let mut is_last = false;
        while !is_last {
            if group.rank() == 0 {
                is_last = counter.0.load(SeqCst) >= 3;
                std::thread::sleep(std::time::Duration::from_millis(5));
                link.send(&is_last).unwrap();
            } else {
                is_last = block_on(link.start().recv(false).unwrap()).unwrap();
            }
        }
    });
}

#[test]
fn a_links_messages_keep_their_order_whichever_way_each_is_sent() {
    threads(Shm::default(), 2, |group| {
        let link = group.link(1 - group.rank()).unwrap();
        for number in 0..3000_u32 {
            let len = if number % 100 == 0 { 100_000 } else { 3 };
            // Now and then both send first, and otherwise they take turns.
            let sends_first = group.rank() == 0 || number % 7 == 0;
            let mut received = vec![0; len];
            if sends_first {
                link.send(&vec![number; len]).unwrap();
            }
            link.recv(&mut received).unwrap();
            if !sends_first {
                link.send(&vec![number; len]).unwrap();
            }
            assert_eq!(received, vec![number; len]);
        }
        link.synchronize().unwrap();
    });
}
