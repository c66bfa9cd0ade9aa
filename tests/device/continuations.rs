//! Continuations, several groups and graphs, on the simulated accelerator.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use rankwise::ErrorKind::{Aborted, Timeout};
use rankwise::ReduceOp::Sum;
use rankwise::{Device, DeviceBuffer, ProcessGroup, Result};
use rankwise_sim_accelerator::{Sim, SimDevice};
use rankwise_tests::{assert_error, threads};

use crate::stream_order::{delay, produce_slowly};

/// Enqueues a slow kernel that adds one to the buffer's first element.
fn add_one(buffer: DeviceBuffer, device: &Device) -> Result<DeviceBuffer> {
    buffer.use_on(device, |raw| {
        let address = raw.ptr().expose_provenance();
        delay(device);
        // SAFETY: `use_on` orders this stream's work before any later use of the buffer and before it
        // is freed, so the address is valid, and nothing else accesses it, while the kernel runs.
        SimDevice(device.id())
            .enqueue(device.stream(), move || unsafe { *(address as *mut u32) += 1 })
    })?;
    Ok(buffer)
}

fn first(buffer: &DeviceBuffer) -> u32 {
    buffer.to_vec().unwrap()[0]
}

#[test]
fn a_continuation_comes_between_its_operation_and_the_consumer() {
    threads(Sim, 2, |group| {
        let start = || group.start().all_reduce(produce_slowly(group.device(), 2), Sum).unwrap();
        assert_eq!(first(&start().then(add_one).then(add_one).wait().unwrap()), 6);
        let consumer = group.device().with_new_stream().unwrap();
        let buffer = start().then(add_one).stream_wait(&consumer).unwrap();
        assert_eq!(first(&add_one(buffer, &consumer).unwrap()), 6);
        assert_eq!(start().then(|buffer, _| Ok(first(&buffer))).wait(), Ok(4));
    });
}

#[test]
fn a_continuation_does_not_hold_up_the_callers_stream() {
    let computed = Arc::new(Barrier::new(2));
    threads(Sim, 2, move |group| {
        let start = || {
            group.start().all_reduce(produce_slowly(group.device(), 2), Sum).unwrap().then(add_one)
        };
        let early = (group.rank() == 0).then(start);
        assert_eq!(first(&produce_slowly(group.device(), 9)), 9);
        computed.wait();
        assert_eq!(first(&early.unwrap_or_else(start).wait().unwrap()), 5);
    });
}

/// The group and a subgroup of both its ranks, each on a new stream.
fn two_groups(group: &ProcessGroup<Sim>) -> [ProcessGroup<Sim>; 2] {
    let other = group.subgroup(&[0, 1]).unwrap();
    [group, &other]
        .map(|group| group.with_stream(&group.device().with_new_stream().unwrap()).unwrap())
}

#[test]
fn derived_groups_share_one_launch_order_until_run_apart() {
    let checked = Barrier::new(2);
    threads(Sim, 2, move |group| {
        let [parent, child] = two_groups(&group);
        let start = |group: &ProcessGroup<Sim>| group.start().barrier().unwrap();

        // The parent's operation is stuck on rank 0 until rank 1 starts it, and holds up the child's.
        if group.rank() == 0 {
            let stuck = start(&parent);
            let mut behind = start(&child);
            assert_eq!(behind.wait_for(Duration::from_millis(300)), Ok(false));
            checked.wait();
            stuck.join(behind).wait().unwrap();
        } else {
            checked.wait();
            start(&parent).join(start(&child)).wait().unwrap();
        }

        // Now the child's operation completes on both ranks while the parent's is stuck.
        child.run_apart().unwrap();
        let stuck = (group.rank() == 0).then(|| start(&parent));
        let mut independent = start(&child);
        assert_eq!(independent.wait_for(Duration::MAX), Ok(true));
        checked.wait();
        stuck.unwrap_or_else(|| start(&parent)).join(independent).wait().unwrap();
    });
}

#[test]
fn derived_groups_that_are_called_in_opposite_orders_deadlock() {
    threads(Sim, 2, |group| {
        let groups = two_groups(&group.with_timeout(Duration::from_secs(1)));
        let works =
            [group.rank(), 1 - group.rank()].map(|index| groups[index].start().barrier().unwrap());
        for work in works {
            assert_error(work.wait(), Timeout, "in a cycle");
        }
    });
}

#[test]
fn a_failure_ends_the_groups_that_share_an_order_and_no_others() {
    let both_ranks = Barrier::new(2);
    threads(Sim, 2, move |group| {
        let [world, child] = two_groups(&group);
        let independent = group.subgroup(&[1, 0]).unwrap();
        independent.run_apart().unwrap();
        child.barrier().unwrap();
        independent.barrier().unwrap();
        both_ranks.wait();
        if group.rank() == 1 {
            child.abort("on purpose");
        }
        let error = assert_error(world.barrier(), Aborted, "on purpose");
        assert_eq!(error.ranks(), [1]);
        independent.barrier().unwrap();
        // A shrink ends all derived groups, on the other rank too.
        both_ranks.wait();
        world.shrink().unwrap().barrier().unwrap();
    });
}

#[test]
fn a_captured_operation_runs_at_its_replay_which_has_a_deadline() {
    threads(Sim, 2, |group| {
        let [group, _] = two_groups(&group);
        let device = SimDevice(group.device().id());
        let stream = group.device().stream();
        let mut buffer = Some(produce_slowly(group.device(), 1));
        let mut capture = || {
            device.capture(stream, || {
                group.all_reduce(buffer.as_mut().unwrap(), Sum).unwrap();
                let work = group.start().all_reduce(buffer.take().unwrap(), Sum).unwrap();
                buffer = work.map(Some).stream_wait(group.device()).unwrap();
            })
        };
        let graph = capture();
        let unmatched_graph = capture();
        group.synchronize().unwrap();
        assert_eq!(first(buffer.as_ref().unwrap()), 1);
        group.replay(|| device.enqueue(stream, graph)).unwrap();
        group.synchronize().unwrap();
        assert_eq!(first(buffer.as_ref().unwrap()), 4);

        if group.rank() == 0 {
            group
                .with_timeout(Duration::from_millis(200))
                .replay(|| device.enqueue(stream, unmatched_graph))
                .unwrap();
        }
        while group.check().is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        let error =
            assert_error(group.check(), Timeout, "replay at tests/device/continuations.rs:");
        assert_eq!(error.ranks(), [1]);
    });
}
