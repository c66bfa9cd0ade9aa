//! Ranks that are alive but never make the call that the others wait for.

use std::time::Duration;

use rankwise::ErrorKind::{InvalidConfig, Timeout};
use rankwise::{Device, Env, ProcessGroup};

use crate::harness::*;

on_every_backend! {
    a_rank_that_never_calls_is_blamed_at_the_timeout
    a_deadlock_between_two_groups_is_reported_as_a_cycle
}

const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
const RANK_2_NEVER_CALLED: &str =
    "rank 2: no matching call; the last was all_reduce(sum) i32[1] at tests/faults/harness.rs:";

fn a_rank_that_never_calls_is_blamed_at_the_timeout(make_ranks: MakeRanks) {
    make_ranks(3).run(|| {
        let group = world();
        mark_fault();
        if rank() == 2 {
            wait_until(|| group.check().is_err());
        }
        assert_blames(
            sum(&group.with_timeout(SHORT_TIMEOUT), 1),
            Timeout,
            &[2],
            &["timed out after 2s", RANK_2_NEVER_CALLED],
        );
    });
}

#[test]
fn a_long_wait_logs_a_warning_and_can_still_succeed() {
    shm(3).run(|| {
        let log = capture_logs();
        let group = world();
        mark_fault();
        if rank() == 2 {
            wait_until(|| log().contains("WARN"));
            record_detection_time();
        }
        assert_eq!(sum(&group, 1), Ok(3));
        wait_until(|| log().contains("WARN"));
        assert!(
            log().contains("waiting for 30s") && log().contains(RANK_2_NEVER_CALLED),
            "{}",
            log()
        );
    });
}

#[test]
fn a_rank_that_never_joins_is_blamed_at_the_timeout() {
    shm(3).run(|| {
        file_barrier("start");
        mark_fault();
        if rank() != 1 {
            assert_blames(
                builder().timeout(SHORT_TIMEOUT).build(),
                Timeout,
                &[1],
                &["never joined"],
            );
        }
        file_barrier("end");
    });
}

#[test]
fn two_processes_that_claim_one_rank_both_fail() {
    shm(2).run(|| {
        let store = Env::read().unwrap().store(rankwise_tests::DEADLINE).unwrap();
        file_barrier("start");
        mark_fault();
        let result = ProcessGroup::builder(Device::host()).rank(1, 3, store).build();
        assert_blames(
            result,
            InvalidConfig,
            &[1],
            &["both claim", &std::process::id().to_string()],
        );
    });
}

#[test]
fn a_rank_that_comes_after_two_have_claimed_one_rank_is_told_so() {
    shm(4).run(|| {
        let store = Env::read().unwrap().store(rankwise_tests::DEADLINE).unwrap();
        if rank() == 3 {
            wait_for_flag("refused", 0..3);
        }
        let result =
            ProcessGroup::builder(Device::host()).rank([0, 1, 1, 2][rank()], 3, store).build();
        assert_blames(result, InvalidConfig, &[1], &["both claim"]);
        set_flag("refused");
    });
}

fn a_deadlock_between_two_groups_is_reported_as_a_cycle(make_ranks: MakeRanks) {
    make_ranks(2).run(|| {
        let first = world();
        let second = first.subgroup(&[1, 0]).unwrap();
        assert_eq!(sum(&second, 1), Ok(2));
        file_barrier("ready");
        mark_fault();
        let own = [&first, &second][rank()].with_timeout(SHORT_TIMEOUT);
        let texts = [
            "in a cycle",
            "rank 0: waiting for rank 1",
            "rank 1: waiting for rank 0",
            "\"world\"",
            "\"world/[1,0]\"",
        ];
        assert_blames(sum(&own, 1), Timeout, &[0, 1], &texts);
    });
}

#[test]
fn a_ring_of_blocking_sends_is_reported_as_a_cycle() {
    shm(3).run(|| {
        let group = world().with_timeout(SHORT_TIMEOUT);
        mark_fault();
        let texts = [
            "in a cycle",
            "rank 2: waiting for rank 0 in send(to 0) i32[1] at tests/faults/stalls.rs:",
            "in one batch",
        ];
        assert_blames(group.send(&[0], (rank() + 1) % 3), Timeout, &[0, 1, 2], &texts);
    });
}

#[test]
fn ranks_that_wait_briefly_or_behind_a_cycle_are_not_blamed() {
    shm(6).run(|| {
        let group = world();
        // Ranks 0 and 1 deadlock, 2 and 3 wait behind them, and 4 and 5 keep making progress.
        let result = match rank() {
            0 | 1 => group.recv(&mut [0], 1 - rank()),
            2 => group.recv(&mut [0], 1),
            3 => group.with_timeout(SHORT_TIMEOUT).recv(&mut [0], 2),
            4 => repeat_until_error(|| group.recv(&mut [0], 5)),
            _ => repeat_until_error(|| {
                sleep_ms(300);
                group.send(&[0], 4)
            }),
        };
        assert_blames(result, Timeout, &[0, 1], &["in a cycle"]);
    });
}

#[test]
fn ranks_must_have_one_heartbeat_timeout_and_can_try_again() {
    shm(2).run(|| {
        let result = builder().heartbeat_timeout(SHORT_TIMEOUT * (rank() as u32 + 1)).build();
        assert_blames(result, InvalidConfig, &[0, 1], &["heartbeat timeout of"]);
        file_barrier("refused");
        world();
    });
}

#[test]
fn a_rank_that_has_just_failed_in_another_group_is_not_blamed_for_a_missing_call() {
    shm(3).run(|| {
        let group = world();
        if rank() == 1 {
            wait_for_flag("dropped the pair", [0, 2]);
            let result = group.with_timeout(SHORT_TIMEOUT).barrier();
            assert_blames(result, Timeout, &[2], &["made no call after this"]);
            return;
        }
        let pair = group.subgroup(&[0, 2]).unwrap().with_timeout(SHORT_TIMEOUT);
        if rank() == 2 {
            wait_until(|| pair.check().is_err());
        }
        assert_blames(pair.barrier(), Timeout, &[2], &[]);
        drop(pair);
        set_flag("dropped the pair");
        wait_until(|| group.check().is_err());
    });
}

#[test]
fn a_chain_of_waits_passes_through_a_rank_that_has_left_after_a_failure() {
    // This backend's `destroy` tells nobody, so rank 1 goes on waiting for rank 2.
    faulty(4, "hides-destroy").run(|| {
        let group = world();
        let pair = group.subgroup(if rank() < 2 { &[0, 1] } else { &[2, 3] }).unwrap();
        match rank() {
            0 => {
                wait_for_flag("left", [2]);
                let result = pair.with_timeout(SHORT_TIMEOUT).barrier();
                assert_blames(result, Timeout, &[3], &["rank 2: left after this"]);
                group.abort("checked");
                set_flag("checked");
            }
            1 => drop(group.recv(&mut [0], 2)),
            2 => {
                assert_blames(pair.with_timeout(SHORT_TIMEOUT).barrier(), Timeout, &[3], &[]);
                // The group is not dropped, since freeing its communicator would tell rank 1.
                drop(pair);
                group.destroy().unwrap();
                set_flag("left");
                wait_for_flag("checked", [0]);
            }
            _ => wait_for_flag("checked", [0]),
        }
    });
}
