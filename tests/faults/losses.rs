//! Ranks and stores that die or freeze, and healthy jobs that must not be mistaken for those.

use rankwise::ErrorKind::{Aborted, PeerLost, Store};
use rankwise::{ProcessGroup, ReduceOp};
use rustix::process::Signal;

use crate::harness::*;

on_every_backend! {
    a_rank_killed_during_a_transfer_is_blamed
    an_abort_reaches_every_rank_with_its_reason
}

const HEARTBEAT_TIMEOUT: &str = "RANKWISE_HEARTBEAT_TIMEOUT";

fn a_rank_killed_during_a_transfer_is_blamed(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[1]).run(|| {
        let group = world();
        if rank() == 1 {
            kill_self_after_ms(300);
        }
        let mut large = buffer(&group, &vec![0_f32; 4 << 20]);
        let result = repeat_until_error(|| {
            group.all_reduce(&mut large, ReduceOp::Sum)?;
            group.synchronize()
        });
        assert_blames(result, PeerLost, &[1], &["rank 1 is lost", "was killed"]);
    });
}

#[test]
fn a_rank_killed_during_create_is_blamed() {
    faulty(3, "dies-in-a-create-of-three").losing(&[1]).run(|| {
        file_barrier("start");
        mark_fault();
        assert_blames(builder().build(), PeerLost, &[1], &["rank 1 is lost"]);
    });
}

#[test]
fn a_rank_killed_during_the_rendezvous_is_blamed() {
    shm(3).losing(&[1]).run(|| {
        match rank() {
            1 => kill_self_after_ms(1000),
            2 => wait_for_flag("got the error", [0]),
            _ => {}
        }
        assert_blames(builder().build(), PeerLost, &[1], &["ended while it waited"]);
        // Rank 2 joins late on purpose, so its time to the error must not be recorded.
        std::fs::write(job_file("fault"), "").unwrap();
        set_flag("got the error");
    });
}

#[test]
fn a_rank_that_exits_early_is_blamed() {
    shm(3).losing(&[2]).run(|| {
        let group = world();
        if rank() == 2 {
            mark_fault();
            std::process::exit(0);
        }
        assert_blames(
            group.barrier(),
            PeerLost,
            &[2],
            &["left with no matching call; the last was all_reduce"],
        );
    });
}

#[test]
fn a_rank_that_leaves_because_of_a_failure_is_not_blamed_for_it() {
    shm(4).run(|| {
        let group = world();
        if rank() == 3 {
            let result = group.recv(&mut [0], 0);
            assert_blames(result, PeerLost, &[2], &["rank 0: left after", "out of data"]);
            return;
        }
        let three = group.subgroup(&[0, 1, 2]).unwrap();
        if rank() == 2 {
            three.abort("out of data");
        }
        assert_blames(three.barrier(), Aborted, &[2], &[]);
    });
}

#[test]
fn a_frozen_rank_is_blamed_at_the_heartbeat_timeout() {
    shm(3).env(HEARTBEAT_TIMEOUT, "3s").run(|| {
        let group = world();
        if rank() == 1 {
            mark_fault_and_raise(Signal::STOP);
            return;
        }
        assert_blames(group.barrier(), PeerLost, &[1], &["heartbeat timeout of 3s"]);
        signal(1, Signal::CONT);
    });
}

fn an_abort_reaches_every_rank_with_its_reason(make_ranks: MakeRanks) {
    make_ranks(3).run(|| {
        let group = world();
        if rank() == 1 {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    sleep_ms(200);
                    mark_fault();
                    group.abort("the data ran out");
                });
            });
        }
        assert_blames(
            sum(&group, 1),
            Aborted,
            &[1],
            &["by rank 1 at tests/faults/losses.rs:", "the data ran out"],
        );
    });
}

#[test]
fn the_death_of_the_stores_host_is_a_store_error() {
    shm(3).with_the_store_in_rank_zero().losing(&[0]).run(|| {
        let group = world();
        if rank() == 0 {
            mark_fault_and_raise(Signal::KILL);
        }
        let error =
            assert_blames(group.barrier(), Store, &[0], &["the store's host, rank 0, has died"]);
        assert_eq!(group.barrier(), Err(error));
        rankwise_tests::assert_error(group.shrink(), Store, "a store that outlives");
    });
}

#[test]
fn a_frozen_store_host_is_a_store_error() {
    shm(2).with_the_store_in_rank_zero().env(HEARTBEAT_TIMEOUT, "3s").losing(&[0]).run(|| {
        let group = world();
        if rank() == 0 {
            mark_fault_and_raise(Signal::STOP);
        }
        assert_blames(group.barrier(), Store, &[0], &["the store's host, rank 0"]);
        signal(0, Signal::KILL);
    });
}

/// Rank 0 finishes at once. The others work on for 6 s, which is longer than both the heartbeat timeout
/// and the time for which a rank that hosts the store waits for them.
fn outlive_rank_zero(group: &ProcessGroup) {
    if rank() > 0 {
        let rest = group.subgroup(&[1, 2]).unwrap();
        for _ in 0..60 {
            sleep_ms(100);
            assert_eq!(sum(&rest, 1), Ok(2));
        }
        rest.destroy().unwrap();
    }
    group.destroy().unwrap();
}

#[test]
fn a_rank_that_finishes_early_is_no_fault() {
    simulated(3).env(HEARTBEAT_TIMEOUT, "3s").run(|| outlive_rank_zero(&world()));
}

#[test]
fn a_stores_host_that_finishes_early_is_no_fault() {
    simulated(3).with_the_store_in_rank_zero().run(|| outlive_rank_zero(&world()));
}

#[test]
fn a_busy_machine_is_no_fault() {
    shm(4).env(HEARTBEAT_TIMEOUT, "3s").run(|| {
        let group = world();
        let start = std::time::Instant::now();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| while start.elapsed().as_secs() < 4 {});
            }
        });
        group.barrier().unwrap();
        group.destroy().unwrap();
    });
}

#[test]
fn a_rank_that_exits_before_joining_is_blamed() {
    shm(3).run(|| {
        file_barrier("start");
        if rank() == 1 {
            mark_fault();
            return;
        }
        assert_blames(builder().build(), PeerLost, &[1], &["(exit status: 0) before it joined"]);
    });
}

#[test]
fn a_rank_that_exits_before_a_subgroup_or_link_forms_is_blamed() {
    shm(3).run(|| {
        let group = world();
        if rank() == 2 {
            // This rank creates a link and never uses it. Rank 0 must still see that its send was lost.
            group.link(0).unwrap();
            mark_fault();
            return;
        }
        assert_blames(group.subgroup(&[rank(), 2]), PeerLost, &[2], &["without joining"]);
        group.link(2).and_then(|link| link.send(&[1])).unwrap();
        assert_blames(group.destroy(), PeerLost, &[2], &[]);
    });
}

#[test]
fn a_rank_that_panics_is_blamed_and_shrink_leaves_it_out() {
    shm(3).losing(&[1]).run(|| {
        let group = world();
        mark_fault();
        assert_ne!(rank(), 1, "on purpose");
        assert_blames(group.barrier(), PeerLost, &[1], &["rank 1 of group \"world\" panicked"]);
        assert_eq!(group.shrink().unwrap().members(), [0, 2]);
    });
}

#[test]
fn strict_mode_does_not_go_on_without_the_store() {
    faulty(3, "unchecked").with_the_store_in_rank_zero().env("RANKWISE_STRICT", "1").run(|| {
        let group = world();
        if rank() > 0 {
            let rest = group.subgroup(&[1, 2]).unwrap();
            let result = repeat_until_error(|| {
                sleep_ms(100);
                sum(&rest, 1)?;
                Ok(())
            });
            // The store's last reply may reach only one rank, whose abort then fails the other.
            let error = result.unwrap_err();
            assert!(matches!(error.kind(), Store | Aborted), "{error}");
        }
    });
}
