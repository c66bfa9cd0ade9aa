//! `shrink`: the surviving ranks form a new group after a failure.

use rankwise::ErrorKind::{Excluded, PeerLost};
use rankwise::ProcessGroup;
use rustix::process::Signal;

use crate::harness::*;

on_every_backend! { the_survivors_go_on_without_rank_zero }

/// Shrinks until an all-reduce succeeds, and checks that the group then consists of `members`.
fn recover(mut group: ProcessGroup, members: &[usize]) -> ProcessGroup {
    loop {
        group = group.shrink().unwrap();
        match sum(&group, 1 << rank()) {
            Ok(rank_bits) => {
                assert_eq!(group.members(), members);
                assert_eq!(rank_bits, members.iter().map(|rank| 1 << rank).sum::<i32>());
                return group;
            }
            Err(error) => {
                assert!(error.kind() == PeerLost && group.members() != members, "{error}")
            }
        }
    }
}

fn the_survivors_go_on_without_rank_zero(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[0]).run(|| {
        let group = world();
        if rank() == 0 {
            mark_fault_and_raise(Signal::KILL);
        }
        assert_blames(sum(&group, 1), PeerLost, &[0], &[]);
        let rest = recover(group, &[1, 2]);
        record_detection_time();
        rest.destroy().unwrap();
    });
}

#[test]
fn shrink_survives_a_death_before_the_members_are_agreed() {
    shm(4).losing(&[1, 3]).run(|| {
        let group = world();
        if rank() == 3 {
            mark_fault_and_raise(Signal::KILL);
        }
        assert!(group.barrier().is_err());
        if rank() == 1 {
            // This rank enters the shrink, and dies at about the time that rank 2 enters it.
            kill_self_after_ms(200);
            let _shrunk = group.shrink();
            sleep_ms(100_000);
            return;
        }
        if rank() == 2 {
            sleep_ms(200);
        }
        recover(group, &[0, 2]).destroy().unwrap();
    });
}

#[test]
fn shrink_survives_a_death_while_the_new_group_connects() {
    faulty(4, "dies-in-a-create-of-three").losing(&[0, 2]).run(|| {
        let group = world();
        if rank() == 0 {
            mark_fault_and_raise(Signal::KILL);
        }
        assert!(group.barrier().is_err());
        let rest = group.shrink().unwrap();
        assert_eq!(rest.members(), [1, 3]);
        assert_eq!(sum(&rest, 1), Ok(2));
    });
}

#[test]
fn a_frozen_rank_that_wakes_afterwards_is_excluded() {
    shm(3).env("RANKWISE_HEARTBEAT_TIMEOUT", "3s").run(|| {
        let group = world();
        if rank() == 1 {
            mark_fault_and_raise(Signal::STOP);
            // The others had come to the first barrier, so that one may succeed.
            let barriers = group.barrier().and_then(|()| group.barrier());
            rankwise_tests::assert_error(barriers, PeerLost, "rank 1");
            let error = rankwise_tests::assert_error(group.shrink(), Excluded, "gone on");
            assert_eq!(error.ranks(), [1]);
            set_flag("got the error");
            return;
        }
        assert_blames(group.barrier(), PeerLost, &[1], &[]);
        let rest = recover(group, &[0, 2]);
        if rank() == 0 {
            signal(1, Signal::CONT);
        }
        wait_for_flag("got the error", [1]);
        assert_eq!(sum(&rest, 1), Ok(2));
        assert_eq!(rest.destroy(), Ok(()));
    });
}

#[test]
fn a_late_rank_stays_excluded() {
    shm(3).run(|| {
        let group = world();
        if rank() < 2 {
            let rest = group.with_timeout(std::time::Duration::from_secs(3)).shrink().unwrap();
            drop(group);
            set_flag("gone on");
            assert_eq!(rest.members(), [0, 1]);
        } else {
            wait_for_flag("gone on", [0, 1]);
            for _ in 0..2 {
                assert_blames(group.shrink(), Excluded, &[2], &[]);
            }
        }
    });
}

#[test]
fn a_survivor_that_waits_in_a_subgroup_is_released() {
    shm(3).losing(&[2]).run(|| {
        let group = world();
        let pair = group.split((rank() < 2).then_some(0), 0).unwrap();
        file_barrier("split");
        if rank() == 2 {
            mark_fault_and_raise(Signal::KILL);
        }
        let waiting_in = if rank() == 0 { pair.as_ref().unwrap() } else { &group };
        assert_blames(waiting_in.barrier(), PeerLost, &[2], &[]);
        recover(group, &[0, 1]);
    });
}
