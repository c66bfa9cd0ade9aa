//! How a process finds its place in a job, or says why it cannot.

use std::process::Command;
use std::time::Duration;

use rankwise::ErrorKind::{InvalidConfig, Timeout};
use rankwise::{Device, Env, ProcessGroup, ReduceOp};
use rankwise_launch::run_as_ranks;
use rankwise_tests::{Ranks, announce, assert_error, await_news};

const IS_CHILD: &str = "RANKWISE_TEST_IS_CHILD";

/// The command that runs the current test again, in a child process.
fn this_test_as_a_child() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.env(IS_CHILD, "1").stdin(std::process::Stdio::null());
    command
}

fn is_child() -> bool {
    std::env::var_os(IS_CHILD).is_some()
}

#[track_caller]
fn assert_passes(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success() && stdout.contains("1 passed"), "{output:?}");
    stdout
}

fn count_ranks() -> usize {
    let mut count = [1_u32];
    ProcessGroup::from_env(Device::host()).unwrap().all_reduce(&mut count, ReduceOp::Sum).unwrap();
    count[0] as usize
}

fn assert_a_lone_child_is_told_why_it_cannot_join(ranks: Ranks) {
    if is_child() {
        let error =
            assert_error(ProcessGroup::from_env(Device::host()), InvalidConfig, "has inherited");
        return assert!(error.ranks().is_empty(), "{error}");
    }
    ranks.run(|| {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        if group.rank() == 1 {
            assert_passes(&mut this_test_as_a_child());
        }
        // The child must not take its parent's place in this second group.
        assert_eq!(count_ranks(), 2);
    });
}

#[test]
fn a_ranks_child_that_inherits_its_variables_is_told_so() {
    assert_a_lone_child_is_told_why_it_cannot_join(Ranks::processes(&[2]));
}

#[test]
fn a_ranks_child_is_told_so_too_if_rank_zero_hosts_the_store() {
    assert_a_lone_child_is_told_why_it_cannot_join(
        Ranks::processes(&[2]).with_the_store_in_rank_zero(),
    );
}

#[test]
fn children_of_all_ranks_make_a_job() {
    assert_children_make_a_job(Ranks::processes(&[2]));
}

#[test]
fn children_make_a_job_in_the_store_that_their_rank_zero_hosts() {
    assert_children_make_a_job(Ranks::processes(&[2]).with_the_store_in_rank_zero());
}

fn assert_children_make_a_job(ranks: Ranks) {
    if is_child() {
        return assert_eq!(count_ranks(), 2);
    }
    ranks.run(|| {
        assert_eq!(count_ranks(), 2);
        assert_passes(&mut this_test_as_a_child());
        announce("the child has ended");
        await_news("the child has ended", 0..2);
    });
}

#[test]
fn a_rank_with_only_a_schedulers_variables_joins() {
    if is_child() {
        return assert_eq!(count_ranks(), 2);
    }
    Ranks::processes(&[2]).with_the_store_in_rank_zero().run(|| {
        let index = Env::read().unwrap().rank().to_string();
        let mut command = this_test_as_a_child();
        assert_passes(
            command.env_remove("RANK").env_remove("LOCAL_RANK").env("JOB_COMPLETION_INDEX", index),
        );
    });
}

#[test]
fn rank_zero_says_that_it_listens_on_loopback_only() {
    Ranks::processes(&[2]).with_the_store_in_rank_zero().run(|| {
        if Env::read().unwrap().rank() == 0 {
            let builder = ProcessGroup::builder(Device::host()).env(Env::read().unwrap());
            let result = builder.timeout(Duration::from_millis(300)).build();
            assert_error(result, Timeout, "rank 0 listens on loopback only");
            announce("checked");
        }
        await_news("checked", [0]);
    });
}

#[test]
fn a_program_starts_its_own_ranks_with_one_call() {
    if !is_child() {
        let stdout = assert_passes(&mut this_test_as_a_child());
        return assert_eq!(stdout.matches("one of 3 ranks").count(), 3, "{stdout}");
    }
    match run_as_ranks(3, |job| job.time_limit(rankwise_tests::DEADLINE)).unwrap() {
        Some(outcome) => assert!(outcome.is_success(), "{outcome}"),
        None => println!("one of {} ranks", count_ranks()),
    }
}

#[test]
fn a_program_that_a_launcher_has_started_starts_no_more_ranks() {
    Ranks::processes(&[2]).run(|| {
        assert!(run_as_ranks(2, |job| job).unwrap().is_none());
        assert_error(run_as_ranks(8, |job| job), InvalidConfig, "is itself one of 2");
    });
}
