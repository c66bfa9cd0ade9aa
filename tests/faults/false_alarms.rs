//! Healthy jobs that are stopped, debugged, or cannot write their warnings.

use std::time::Duration;

use rankwise::{Device, FileStore, ProcessGroup, Store};
use rankwise_tests::{Ranks, stop_job_for};
use rustix::process::Signal;

use crate::harness::*;

const HEARTBEAT_TIMEOUT: &str = "RANKWISE_HEARTBEAT_TIMEOUT";

on_every_backend! {
    time_in_which_a_job_is_stopped_counts_towards_no_timeout
}

fn process_of(rank: usize) -> String {
    std::fs::read_to_string(job_file(&format!("process {rank}"))).unwrap()
}

/// Rank 0 makes `call` at once. Both ranks are stopped for 4 s while it waits, and then rank 1 makes it.
fn stop_job_during(call: impl FnOnce()) {
    file_barrier("ready to stop");
    if rank() == 1 {
        sleep_ms(200);
        stop_job_for(2, Duration::from_secs(4));
        sleep_ms(200);
    }
    call();
}

fn time_in_which_a_job_is_stopped_counts_towards_no_timeout(make_ranks: MakeRanks) {
    make_ranks(2).run(|| {
        let group = world().with_timeout(Duration::from_secs(3));
        stop_job_during(|| assert_eq!(sum(&group, 1), Ok(2)));
        group.destroy().unwrap();
    });
}

#[test]
fn a_job_can_be_stopped_while_it_forms() {
    shm(2).env("RANKWISE_TIMEOUT", "3s").run(|| {
        stop_job_during(|| builder().build().unwrap().destroy().unwrap());
    });
}

#[test]
fn a_job_can_be_stopped_while_it_shrinks() {
    shm(2).run(|| {
        let group = world().with_timeout(Duration::from_secs(3));
        stop_job_during(|| assert_eq!(group.shrink().unwrap().size(), 2));
    });
}

#[test]
fn a_subscriber_that_blocks_does_not_stop_the_heartbeats() {
    shm(2).env(HEARTBEAT_TIMEOUT, "3s").run(|| {
        let blocked_writer = || -> std::io::Sink {
            loop {
                std::thread::park();
            }
        };
        let level = tracing_subscriber::filter::LevelFilter::WARN;
        tracing_subscriber::fmt().with_max_level(level).with_writer(blocked_writer).init();
        let group = world();
        // The monitor logs this failure's root cause.
        let other = group.subgroup(&[0, 1]).unwrap();
        other.abort("on purpose");
        sleep_ms(4000);
        assert_eq!(sum(&group, 1), Ok(2));
        group.destroy().unwrap();
    });
}

#[test]
fn a_program_that_holds_the_lock_of_stderr_does_not_stop_the_heartbeats() {
    shm(2).env(HEARTBEAT_TIMEOUT, "3s").env("RANKWISE_LOG", "warn").run(|| {
        let group = world();
        let other = group.subgroup(&[0, 1]).unwrap();
        let lock = std::io::stderr().lock();
        // The monitor logs this failure's root cause.
        other.abort("on purpose");
        sleep_ms(4000);
        drop(lock);
        assert_eq!(sum(&group, 1), Ok(2));
        group.destroy().unwrap();
    });
}

/// Stops every thread of `process` as a debugger does. They go on when the calling thread ends.
fn hold_like_a_debugger(process: &str) {
    for task in std::fs::read_dir(format!("/proc/{process}/task")).unwrap() {
        let thread: libc::pid_t = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
        for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
            // SAFETY: neither request reads or writes memory of this process.
            let status = unsafe { libc::ptrace(request, thread, 0_usize, 0_usize) };
            assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
        }
    }
}

fn assert_debugged_rank_is_waited_for(ranks: Ranks, debugged: usize) {
    ranks.env(HEARTBEAT_TIMEOUT, "3s").run(|| {
        let log = capture_logs();
        // SAFETY: this takes no pointer. It lets a process that is not an ancestor trace this one.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY) };
        let group = world();
        if rank() != debugged {
            let debugger = std::thread::spawn(move || {
                hold_like_a_debugger(&process_of(debugged));
                sleep_ms(5000);
            });
            debugger.join().unwrap();
            assert!(log().contains(&format!("a debugger holds rank {debugged}")), "{}", log());
        }
        assert_eq!(sum(&group, 1), Ok(2));
        group.destroy().unwrap();
    });
}

#[test]
fn a_rank_in_a_debugger_is_waited_for() {
    assert_debugged_rank_is_waited_for(shm(2), 1);
}

#[test]
fn a_stores_host_in_a_debugger_is_waited_for() {
    assert_debugged_rank_is_waited_for(shm(2).with_the_store_in_rank_zero(), 0);
}

#[test]
fn a_rank_that_was_killed_while_it_waited_can_be_replaced() {
    // Process 2 is the next life of process 1.
    shm(3).losing(&[1]).run(|| {
        let store = std::sync::Arc::new(FileStore::open(job_file("store")).unwrap());
        let join =
            |rank| ProcessGroup::builder(Device::host()).rank(rank, 2, store.clone()).build();
        let has_first_life_arrived = || store.get("rankwise/world/arrived").unwrap().is_some();
        match rank() {
            1 => drop(join(1)),
            2 => {
                wait_until(has_first_life_arrived);
                signal(1, Signal::KILL);
                wait_until(|| !std::path::Path::new("/proc").join(process_of(1)).exists());
                set_flag("replaced");
                assert_eq!(sum(&join(1).unwrap(), 1), Ok(2));
            }
            _ => {
                wait_for_flag("replaced", [2]);
                wait_until(|| store.get("rankwise/world#1/arrived").unwrap().is_some());
                assert_eq!(sum(&join(0).unwrap(), 1), Ok(2));
            }
        }
    });
}
