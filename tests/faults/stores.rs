//! Stores that freeze, are locked by a frozen rank, or lose a reply.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use rankwise::ErrorKind::{PeerLost, Store as StoreError};
use rankwise::{Device, Env, Error, FileStore, ProcessGroup, Result, Store};
use rankwise_tests::{DEADLINE, InterceptedStore, Ranks};
use rustix::process::Signal;

use crate::harness::*;

const HEARTBEAT_TIMEOUT: &str = "RANKWISE_HEARTBEAT_TIMEOUT";

fn jobs_store() -> Arc<dyn Store> {
    Env::read().unwrap().store(DEADLINE * 2).unwrap()
}

fn join(store: Arc<dyn Store>) -> ProcessGroup {
    let size = Env::read().unwrap().size();
    ProcessGroup::builder(Device::host()).rank(rank(), size, store).build().unwrap()
}

/// Rank 0 hosts the store, and gets `signal` at its first request for a key that contains `key_part`.
fn lose_stores_host_during(
    key_part: &'static str,
    fault: Signal,
    call: fn(&ProcessGroup) -> Result<()>,
) {
    shm(3).with_the_store_in_rank_zero().env(HEARTBEAT_TIMEOUT, "3s").losing(&[0]).run(|| {
        let group = join(InterceptedStore::with_hook(jobs_store(), move |key| {
            if rank() == 0 && key.contains(key_part) {
                // The others get time to reach their wait.
                sleep_ms(300);
                mark_fault_and_raise(fault);
            }
        }));
        assert_blames(call(&group), StoreError, &[0], &["the store's host, rank 0"]);
        set_flag("checked");
        wait_for_flag("checked", [1, 2]);
        signal(0, Signal::KILL);
    });
}

#[test]
fn a_store_in_a_file_works_with_a_secret_and_warns_once() {
    tcp(2).env("RANKWISE_SECRET", "swordfish").run(|| {
        let log = std::fs::File::create(job_file(&format!("log {}", rank()))).unwrap();
        tracing_subscriber::fmt().with_writer(log).init();
        let open = || rankwise::FileStore::open(job_file("store")).unwrap();
        drop(open());
        let builder = rankwise::ProcessGroup::builder(rankwise::Device::host());
        let group = builder.rank(rank(), 2, std::sync::Arc::new(open())).build().unwrap();
        assert_eq!(sum(&group, 1), Ok(2));
        let text = || std::fs::read_to_string(job_file(&format!("log {}", rank()))).unwrap();
        wait_until(|| text().contains("does not guard a store in a file"));
        assert_eq!(text().matches("does not guard").count(), 1);
    });
}

#[test]
fn a_split_ends_when_the_stores_host_freezes() {
    lose_stores_host_during("/color", Signal::STOP, |group| group.split(Some(0), 0).map(drop));
}

#[test]
fn a_shrink_ends_when_the_stores_host_freezes() {
    lose_stores_host_during("/shrink", Signal::STOP, |group| group.shrink().map(drop));
}

#[test]
fn a_receive_on_a_new_link_ends_when_the_stores_host_freezes() {
    lose_stores_host_during("/link", Signal::STOP, |group| {
        group.link(if rank() == 0 { 1 } else { 0 })?.recv(&mut [0])
    });
}

#[test]
fn a_subgroup_names_the_stores_host_when_that_is_killed() {
    lose_stores_host_during("/[", Signal::KILL, |group| group.subgroup(&[0, 1, 2]).map(drop));
}

#[test]
fn a_rank_that_freezes_with_the_lock_of_a_file_store_is_named_and_left_out() {
    // The rank holds the lock most of the time, so nearly every job has it frozen with the lock.
    Ranks::processes(&[3; 3]).env(HEARTBEAT_TIMEOUT, "3s").losing(&[2]).run(|| {
        let store = Arc::new(FileStore::open(job_file("store")).unwrap());
        let group = join(store.clone());
        group.barrier().unwrap();
        if rank() == 2 {
            set_flag("writing");
            loop {
                store.add("busy", 1).unwrap();
            }
        }
        if rank() == 0 {
            wait_for_flag("writing", [2]);
            sleep_ms(20);
            mark_fault();
            signal(2, Signal::STOP);
        }
        assert_blames(group.barrier(), PeerLost, &[2], &["heartbeat timeout"]);
        assert_eq!(sum(&group.shrink().unwrap(), 1), Ok(2));
        signal(2, Signal::KILL);
    });
}

#[test]
fn a_connection_may_break_before_or_after_any_increment() {
    shm(3).run(|| {
        let store = jobs_store();
        let broken_at = Mutex::new(HashSet::new());
        // Rank 0 loses the first request to each counter, and rank 1 the first reply.
        let group = join(InterceptedStore::new(store.clone(), move |request| {
            let breaks = request.method == "add"
                && rank() < 2
                && broken_at.lock().unwrap().insert(request.key.to_owned());
            if !breaks || rank() == 1 {
                request.send();
            }
            if breaks { Err(Error::new(StoreError, "the connection broke")) } else { Ok(()) }
        }));
        for late_rank in 0..3 {
            if rank() == late_rank {
                sleep_ms(200);
            }
            let child = group.subgroup(&[0, 1, 2]).unwrap().shrink().unwrap();
            assert_eq!(sum(&child, 1), Ok(3));
        }
        group.destroy().unwrap();
        wait_until(|| store.get("rankwise/world/result") == Ok(None));
    });
}
