//! The replay of a graph is one step in its group's order.

use std::convert::Infallible;
use std::sync::mpsc;
use std::time::Duration;

use rankwise::{DeviceBuffer, ErrorKind, ReduceOp};
use rankwise_sim_accelerator::Sim;
use rankwise_tests::{assert_error, within_deadline};

use crate::hooked::Hooked;

#[test]
fn another_threads_operation_waits_until_the_graph_is_queued() {
    within_deadline(|| {
        let (log, queued) = mpsc::channel();
        let launch_log = log.clone();
        let backend = Hooked::new(Sim).after_launch(move |_| {
            launch_log.send("all_reduce").unwrap();
            Ok(())
        });
        let group = backend.into_group();
        let other = group.with_stream(&group.device().with_new_stream().unwrap()).unwrap();
        let mut buffer = DeviceBuffer::from_slice(other.device(), &[1_u32]).unwrap();

        std::thread::scope(|scope| {
            let replay = group.replay(|| {
                scope.spawn(move || other.all_reduce(&mut buffer, ReduceOp::Sum).unwrap());
                std::thread::sleep(Duration::from_millis(200));
                log.send("graph").unwrap();
                Ok::<(), Infallible>(())
            });
            assert_eq!(replay, Ok(()));
        });
        assert_eq!(Vec::from_iter(queued.try_iter()), ["graph", "all_reduce"]);
        group.destroy().unwrap();
    });
}

#[test]
fn another_threads_destroy_waits_until_the_graph_is_queued() {
    within_deadline(|| {
        let group = Hooked::new(Sim).into_group();
        std::thread::scope(|scope| {
            let replay = group.replay(|| {
                scope.spawn(|| group.destroy().unwrap());
                std::thread::sleep(Duration::from_millis(200));
                Ok::<(), Infallible>(())
            });
            assert_eq!(replay, Ok(()));
        });
    });
}

#[test]
fn an_abort_releases_a_call_that_waits_for_a_replay() {
    within_deadline(|| {
        let group = Hooked::new(Sim).into_group();
        let replay = group.replay(|| {
            std::thread::scope(|scope| {
                scope.spawn(|| assert_error(group.barrier(), ErrorKind::Aborted, "on purpose"));
                std::thread::sleep(Duration::from_millis(200));
                group.abort("on purpose");
            });
            Ok::<(), Infallible>(())
        });
        assert_error(replay, ErrorKind::Aborted, "on purpose");
    });
}
