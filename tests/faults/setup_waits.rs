//! Waits that are no operation: forming a group, connecting a link, and shrinking.

use std::time::Duration;

use rankwise::ErrorKind::Timeout;
use rankwise::{ProcessGroup, Result};

use crate::harness::*;

const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

/// Rank 2 sleeps, rank 1 waits for it in `wait_for_rank_2`, and rank 0 waits for both in a barrier.
fn assert_only_the_sleeper_is_blamed(wait_for_rank_2: fn(&ProcessGroup), waiting_call: &str) {
    shm(3).run(|| {
        let group = world();
        match rank() {
            0 => {
                let texts = [&format!("rank 1: waiting for rank 2 in {waiting_call}")[..]];
                assert_blames(group.with_timeout(SHORT_TIMEOUT).barrier(), Timeout, &[2], &texts);
            }
            1 => wait_for_rank_2(&group),
            _ => {}
        }
        file_barrier("checked");
    });
}

#[test]
fn a_rank_that_waits_in_subgroup_is_not_blamed() {
    assert_only_the_sleeper_is_blamed(
        |group| drop(assert_blames(group.subgroup(&[1, 2]), Timeout, &[2], &[])),
        "subgroup at tests/faults/setup_waits.rs:",
    );
}

#[test]
fn a_rank_that_waits_for_a_link_is_not_blamed() {
    assert_only_the_sleeper_is_blamed(
        |group| drop(assert_blames(group.link(2).unwrap().recv(&mut [0]), Timeout, &[2], &[])),
        "recv at tests/faults/setup_waits.rs:",
    );
}

#[test]
fn a_rank_that_waits_in_a_shrink_is_not_blamed() {
    shm(3).run(|| {
        let group = world();
        if rank() == 0 {
            let texts = ["rank 1: waiting for rank 2 in shrink at"];
            assert_blames(group.with_timeout(SHORT_TIMEOUT).barrier(), Timeout, &[2], &texts);
            return set_flag("checked");
        }
        let pair = group.subgroup(&[1, 2]).unwrap();
        if rank() == 2 {
            wait_for_flag("checked", [0]);
        }
        assert_eq!(pair.shrink().unwrap().size(), 2);
    });
}

#[test]
fn a_rank_that_waits_in_a_second_build_is_not_blamed() {
    shm(2).run(|| {
        let group = world().with_timeout(SHORT_TIMEOUT);
        if rank() == 0 {
            let texts =
                ["in a cycle", "rank 1: waiting for rank 0 in the build of group \"second\""];
            assert_blames(group.barrier(), Timeout, &[0, 1], &texts);
        }
        builder().name("second").build().unwrap().barrier().unwrap();
    });
}

#[test]
fn a_subgroup_that_times_out_blames_the_rank_that_its_missing_member_waits_for() {
    shm(3).run(|| {
        let group = world();
        match rank() {
            0 => {
                let result = group.with_timeout(SHORT_TIMEOUT).subgroup(&[0, 1]);
                assert_blames(result, Timeout, &[2], &["rank 1: waiting for rank 2 in recv"]);
                set_flag("checked");
            }
            1 => group.recv(&mut [0], 2).unwrap(),
            _ => {
                wait_for_flag("checked", [0]);
                group.send(&[0], 1).unwrap();
            }
        }
    });
}

#[test]
fn two_orders_of_one_subgroup_are_reported_as_a_cycle() {
    shm(2).run(|| {
        // The first rank to time out blames the other, which passes that on. With equal timeouts, chance
        // would decide which that is.
        let group = world().with_timeout(SHORT_TIMEOUT * [1, 3][rank()]);
        let result = group.subgroup(&[rank(), 1 - rank()]);
        assert_blames(result, Timeout, &[1], &["in a cycle", "world/[0,1]", "world/[1,0]"]);
        file_barrier("checked");
        assert_eq!(sum(&group, 1), Ok(2));
    });
}

#[test]
fn each_long_wait_logs_a_warning_and_can_still_succeed() {
    shm(2).run(|| {
        let log = capture_logs();
        let group = world();
        let to_shrink = group.subgroup(&[1, 0]).unwrap();
        let calls: [&(dyn Fn() -> Result<()> + Sync); 4] = [
            &|| group.subgroup(&[0, 1]).map(drop),
            &|| to_shrink.shrink().map(drop),
            &|| builder().name("second").build().map(drop),
            &|| {
                let link = group.link(1 - rank())?;
                if rank() == 0 { link.recv(&mut [0]) } else { link.send(&[0]) }
            },
        ];
        if rank() == 1 {
            wait_for_flag("warned", [0]);
        }
        std::thread::scope(|scope| {
            for call in calls {
                scope.spawn(move || call().unwrap());
            }
            if rank() == 0 {
                let warning = "waiting for 30s; no matching call from rank 1";
                wait_until(|| log().matches(warning).count() == calls.len());
                set_flag("warned");
            }
        });
        group.destroy().unwrap();
    });
}

#[test]
fn members_that_have_not_yet_found_who_is_missing_are_not_blamed() {
    // In two seconds a member looks at twenty others.
    const SIZE: usize = 48;
    let finished = std::sync::Barrier::new(SIZE);
    rankwise_tests::threads(rankwise::Shm::default(), SIZE, move |group| {
        if group.rank() == 0 {
            let result = group.with_timeout(SHORT_TIMEOUT).barrier();
            assert_eq!(result.unwrap_err().ranks(), [1]);
        } else if group.rank() > 1 {
            assert_eq!(group.subgroup(&Vec::from_iter(1..SIZE)).unwrap_err().ranks(), [1]);
        }
        finished.wait();
    });
}

#[test]
fn a_failure_that_a_rank_has_got_over_does_not_excuse_it_later() {
    shm(3).run(|| {
        let group = world().with_timeout(SHORT_TIMEOUT);
        let _idle = group.split(Some(0), 0).unwrap();
        if rank() == 0 {
            assert_blames(group.subgroup(&[0, 2]), Timeout, &[2], &[]);
        }
        file_barrier("got over it");
        group.barrier().unwrap();
        if rank() == 1 {
            assert_blames(group.subgroup(&[0, 1]), Timeout, &[0], &[]);
        }
        file_barrier("checked");
    });
}
