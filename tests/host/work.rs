//! Started work, and groups that are shared between threads.

use std::sync::{Arc, Barrier};

use rankwise::ReduceOp::Sum;
use rankwise::{Buffer, ErrorKind, Memory, Result, Shm};
use rankwise_tests::{assert_error, threads};

#[test]
fn handles_can_cross_threads() {
    fn is_shareable(_: &(impl Clone + Send + Sync)) {}
    threads(Shm::default(), 2, |group| {
        is_shareable(&group.link(1 - group.rank()).unwrap());
        let start = || group.start().all_reduce([1], Sum).unwrap().wait().unwrap();
        let borrow = || {
            let mut one = [1];
            group.all_reduce(&mut one, Sum).unwrap();
            one
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..200 {
                    assert_eq!(start(), [2]);
                }
            });
            scope.spawn(|| {
                for _ in 0..200 {
                    assert_eq!(borrow(), [2]);
                }
            });
        });
    });
}

#[test]
fn work_progresses_when_dropped_or_forgotten() {
    let finished = Arc::new(Barrier::new(2));
    threads(Shm::default(), 2, move |group| {
        if group.rank() == 0 {
            drop(group.start().all_reduce(vec![1; 100_000], Sum));
            std::mem::forget(group.start().all_reduce([2; 3], Sum));
        } else {
            let mut long = vec![10; 100_000];
            let mut short = [10; 3];
            group.all_reduce(&mut long, Sum).unwrap();
            group.all_reduce(&mut short, Sum).unwrap();
            assert!(long == [11; 100_000] && short == [12; 3]);
        }
        finished.wait();
    });
}

#[test]
fn work_outlives_its_group() {
    threads(Shm::default(), 2, |group| {
        let work = group.start().all_gather([group.rank() as u8], [0; 2]).unwrap();
        drop(group);
        assert_eq!(work.wait().unwrap().1, [0_u8, 1]);
    });
}

#[test]
fn a_buffer_that_panics_in_the_background_fails_the_group() {
    /// Its first use is the check in `start`.
    #[derive(Default)]
    struct PanicsInBackground {
        was_used: std::cell::Cell<bool>,
    }
    // SAFETY: the memory that `access` gets is an array that outlives the call, and the panic
    // comes before any memory is handed out.
    unsafe impl Buffer for PanicsInBackground {
        fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
            assert!(!self.was_used.replace(true));
            [0_u8].with_raw(access)
        }
    }
    threads(Shm::default(), 2, |group| {
        if group.rank() == 0 {
            assert_error(
                group.start().send(PanicsInBackground::default(), 1).unwrap().wait(),
                ErrorKind::Panicked,
                "panicked",
            );
        } else {
            let error = assert_error(group.recv(&mut [0_u8], 0), ErrorKind::Panicked, "panicked");
            assert_eq!(error.ranks(), [0]);
        }
    });
}
