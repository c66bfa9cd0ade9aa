//! What a binding for another language needs: call sites, interrupts, reasons, and a second device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rankwise::ErrorKind::{Aborted, InvalidConfig, Mismatch, PeerLost, Timeout};
use rankwise::{AnyBackend, Device, DeviceBuffer, ProcessGroup, ReduceOp, Result};
use rankwise_sim_accelerator::Sim;

use crate::harness::*;

on_every_backend! {
    an_interrupt_ends_a_blocking_call
    an_interrupt_ends_a_wait_for_started_work
    a_rank_that_gives_up_tells_only_the_peers_that_need_it
}

#[test]
fn a_mismatch_shows_call_sites_that_were_given_at_run_time() {
    shm(2).run(|| {
        let group = world().with_call_site(&format!("rank {}.py", rank()), 7 + rank() as u32);
        let result =
            group.with_caller_location().all_reduce(&mut vec![0; 1 + rank()], ReduceOp::Sum);
        assert_blames(result, Mismatch, &[0, 1], &["at rank 0.py:7", "at rank 1.py:8"]);
        let last = group.dump().operations.pop().unwrap();
        assert_eq!(last.file, format!("rank {}.py", rank()));
    });
}

/// Rank 0 makes `call`, which rank 1 never matches.
fn assert_is_interrupted(make_ranks: MakeRanks, call: fn(&ProcessGroup) -> Result<()>) {
    static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
    make_ranks(2).run(|| {
        let caller = std::thread::current().id();
        let is_interrupted =
            move || std::thread::current().id() == caller && IS_INTERRUPTED.load(Ordering::Relaxed);
        let group = builder().interrupt(is_interrupted).build().unwrap();
        assert_eq!(sum(&group, 1), Ok(2));
        file_barrier("start");
        let result = if rank() == 0 {
            IS_INTERRUPTED.store(true, Ordering::Relaxed);
            call(&group)
        } else {
            rankwise_tests::wait_until(|| group.check().is_err());
            group.check()
        };
        assert_blames(result, Aborted, &[0], &["rank 0 was interrupted"]);
    });
}

fn an_interrupt_ends_a_blocking_call(make_ranks: MakeRanks) {
    assert_is_interrupted(make_ranks, |group| sum(group, 1).map(drop));
}

fn an_interrupt_ends_a_wait_for_started_work(make_ranks: MakeRanks) {
    assert_is_interrupted(make_ranks, |group| {
        let work = group
            .start()
            .all_reduce(DeviceBuffer::from_slice(group.device(), &[1])?, ReduceOp::Sum)?;
        // This leaves the operation to the worker thread.
        sleep_ms(100);
        work.wait().map(drop)
    });
}

fn a_rank_that_gives_up_tells_only_the_peers_that_need_it(make_ranks: MakeRanks) {
    make_ranks(2).run(|| {
        let group = world();
        let finished = group.subgroup(&[0, 1]).unwrap();
        assert_eq!(sum(&finished, 1), Ok(2));
        let give_up = |group: &ProcessGroup| group.destroy_with_reason("no data");
        if rank() == 1 {
            assert_eq!(give_up(&finished), Ok(()));
            // It may hear that its peer has failed for want of it.
            let _ = give_up(&group);
            return;
        }
        assert_eq!(finished.destroy(), Ok(()));
        assert_blames(sum(&group, 1), PeerLost, &[1], &["no data, at tests/faults/bindings.rs:"]);
    });
}

#[test]
fn a_rank_that_gives_up_does_not_wait_for_work_that_nobody_matches() {
    shm(2).run(|| {
        let group = world();
        let link = group.link(1 - rank()).unwrap();
        let result = if rank() == 1 {
            drop(link.start().recv([0_u8]).unwrap());
            group.destroy_with_reason("no data")
        } else {
            group.barrier()
        };
        assert_blames(result, Aborted, &[1], &["no data"]);
    });
}

#[test]
fn some_ranks_of_a_host_job_can_use_a_device_without_the_others() {
    shm(3).run(|| {
        let group = world();
        let backend = AnyBackend::new(Sim);
        let device = Device::for_backend(&backend, 0).unwrap();
        if rank() > 0 {
            let pair = group.subgroup(&[1, 2]).unwrap();
            assert_blames(pair.on_device(&Device::host(), &backend), InvalidConfig, &[], &[]);
            let on_device = pair.on_device(&device, &backend).unwrap();
            assert_eq!((on_device.members(), sum(&on_device, 1)), (&[1, 2][..], Ok(2)));

            // The link on the host is another one, so its transfer may come in a different order.
            let peer = 3 - rank();
            let link = group.link_on_device(peer, &device, &backend).unwrap();
            let mut value = DeviceBuffer::from_slice(&device, &[rank() as u32]).unwrap();
            group.link(peer).unwrap().send(&7_u8).unwrap();
            link.send(&value).unwrap();
            link.recv(&mut value).unwrap();
            let mut on_host = 0_u8;
            group.link(peer).unwrap().recv(&mut on_host).unwrap();
            link.synchronize().unwrap();
            assert_eq!((value.to_vec::<u32>().unwrap(), on_host), (vec![peer as u32], 7));
        }
        group.barrier().unwrap();
        group.destroy().unwrap();
    });
}

#[test]
fn a_jobs_groups_on_another_device_share_a_launch_order() {
    shm(2).run(|| {
        let group = world();
        let backend = AnyBackend::new(Sim);
        let device = Device::for_backend(&backend, 0).unwrap();
        let mut groups = [group.clone(), group.subgroup(&[1, 0]).unwrap()]
            .map(|parent| parent.on_device(&device, &backend).unwrap());
        // With an order for each group, these would all complete.
        groups.rotate_left(rank());
        let start = |group: &ProcessGroup| {
            let buffer = DeviceBuffer::from_slice(&device, &[1]).unwrap();
            let hasty = group.with_timeout(Duration::from_secs(2));
            hasty.start().all_reduce(buffer, ReduceOp::Sum).unwrap()
        };
        let both = start(&groups[0]).join(start(&groups[1]));
        assert_blames(both.wait(), Timeout, &[0, 1], &["in a cycle"]);
        assert_eq!(sum(&group, 1), Ok(2));
    });
}
