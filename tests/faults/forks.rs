//! Ranks that fork, as a data loader does.

use std::sync::Arc;

use rankwise::ErrorKind::{InvalidArgument, PeerLost, Store};
use rankwise::{Error, FileStore, ReduceOp};
use rankwise_tests::{DEADLINE, assert_error, fork};
use rustix::process::Signal;

use crate::harness::*;

#[track_caller]
fn assert_refused<T>(result: Result<T, impl Into<Error>>) {
    assert_error(result, InvalidArgument, "forked from");
}

#[test]
fn a_forked_child_that_drops_its_copy_of_a_group_is_no_fault() {
    shm(2).run(|| {
        let mut group = Some(world());
        fork(|| drop(group.take())).assert_succeeds();
        let group = group.unwrap();
        sleep_ms(300);
        assert_eq!(sum(&group, 1), Ok(2));
        assert_eq!(group.destroy(), Ok(()));
    });
}

#[test]
fn every_call_on_an_inherited_handle_is_refused_and_leaves_the_parent_alone() {
    shm(2).run(|| {
        let group = world();
        let peer = 1 - rank();
        let link = group.link(peer).unwrap();
        if rank() == 0 {
            wait_for_flag("the child has ended", [1]);
        }
        let mut work = Some(group.start().all_reduce([1], ReduceOp::Sum).unwrap());
        if rank() == 1 {
            fork(|| {
                assert_refused(group.all_reduce(&mut [100], ReduceOp::Sum));
                assert_refused(group.start().barrier());
                assert_refused(group.broadcast_bytes(b"", 0));
                assert_refused(group.synchronize());
                assert_refused(group.check());
                assert_refused(group.run_apart());
                assert_refused(group.replay(|| Ok::<(), Error>(())));
                assert_refused(group.split(Some(0), 0));
                assert_refused(group.subgroup(&[1]));
                assert_refused(group.link(peer));
                assert_refused(group.shrink());
                assert_refused(group.save_dump());
                assert_refused(link.send(&[100]));
                assert_refused(link.recv(&mut [0]));
                assert_refused(link.synchronize());
                assert_refused(work.take().unwrap().wait());
                assert_refused(group.destroy());
                group.abort("from the child");
            })
            .assert_succeeds();
            set_flag("the child has ended");
        }
        assert_eq!(work.unwrap().wait(), Ok([2]));
        let mut received = [0];
        link.send(&[7]).unwrap();
        link.recv(&mut received).unwrap();
        assert_eq!(received, [7]);
        assert_eq!(group.destroy(), Ok(()));
    });
}

/// Rank 0 forks a child that outlives it, and is killed. Returns what rank 1's barrier gives.
fn barrier_after_a_forking_rank_is_killed() -> rankwise::Result<()> {
    let group = world();
    if rank() == 0 {
        fork(|| wait_for_flag("got the error", [1]));
        mark_fault_and_raise(Signal::KILL);
    }
    let result = group.barrier();
    set_flag("got the error");
    result
}

#[test]
fn a_child_does_not_hide_its_parents_death() {
    shm(2).env("RANKWISE_HEARTBEAT_TIMEOUT", "600s").losing(&[0]).run(|| {
        assert_blames(barrier_after_a_forking_rank_is_killed(), PeerLost, &[0], &["was killed"]);
    });
}

#[test]
fn a_child_does_not_hide_the_death_of_the_stores_host() {
    let ranks = shm(2).with_the_store_in_rank_zero().env("RANKWISE_HEARTBEAT_TIMEOUT", "600s");
    ranks.losing(&[0]).run(|| {
        assert_blames(barrier_after_a_forking_rank_is_killed(), Store, &[0], &["has died"]);
    });
}

#[test]
fn a_parent_and_its_child_can_use_one_store_at_once() {
    shm(1).run(|| {
        let file_store = Arc::new(FileStore::open(job_file("store")).unwrap());
        let tcp_server = rankwise::TcpServer::bind("127.0.0.1:0").unwrap();
        let tcp_store =
            Arc::new(rankwise::TcpStore::connect(tcp_server.address(), DEADLINE).unwrap());
        let stores: [Arc<dyn rankwise::Store>; 2] = [tcp_store, file_store];
        for store in stores {
            let count = |key| {
                for expected in 1..=2000 {
                    assert_eq!(store.add(key, 1), Ok(expected));
                }
            };
            let child = fork(|| count("child"));
            count("parent");
            child.assert_succeeds();
        }
    });
}
