//! How the `nccl` backend aborts and destroys communicators, against the stand-in for each NCCL.
//!
//! The stand-in fails a test that frees a communicator while a thread is inside it.

use std::sync::OnceLock;

use rankwise::ErrorKind::{Aborted, Unsupported};
use rankwise::{CommBackend, ReduceOp};
use rankwise_tests::{Ranks, assert_error, capture_logs, within_deadline};

use crate::nccl_stand_in::{BLOCK, HANG, StandIn, bare_comm, floats, split_bare_comm};

const ALL_REDUCE: &str = "all_reduce count=1 type=7 arg=0";

/// The calls after the first `call`, joined.
fn calls_after(nccl: &StandIn, call: &str) -> String {
    let journal = nccl.journal();
    let position = journal.iter().position(|line| line == call).unwrap();
    journal[position + 1..].join("; ")
}

#[test]
fn a_stuck_call_is_released_by_an_abort_within_a_group() {
    within_deadline(|| {
        let nccl = StandIn::new(&["-DVERSION=22203"]);
        let group = nccl.solo();
        nccl.inject("all_reduce", BLOCK);
        std::thread::scope(|scope| {
            let stuck = scope.spawn(|| group.all_reduce(&mut floats(&group, 1), ReduceOp::Sum));
            nccl.wait_for(ALL_REDUCE);
            group.abort("on purpose");
            assert_error(stuck.join().unwrap(), Aborted, "on purpose");
        });
        drop(group);
        assert_eq!(calls_after(&nccl, ALL_REDUCE), "group {; abort; }");
    });
}

#[test]
fn before_2_22_a_stuck_call_is_released_through_a_child_that_shares_the_flag() {
    within_deadline(|| {
        let nccl = StandIn::new(&["-DVERSION=21803"]);
        let [group, peer] = nccl.pair([0, 1]).map(Result::unwrap);
        nccl.inject("all_reduce", BLOCK);
        std::thread::scope(|scope| {
            let stuck = scope.spawn(|| group.all_reduce(&mut floats(&group, 1), ReduceOp::Sum));
            nccl.wait_for(ALL_REDUCE);
            peer.abort("on purpose");
            assert_error(stuck.join().unwrap(), Aborted, "on purpose");
        });
        drop((group, peer));
        let calls = calls_after(&nccl, ALL_REDUCE);
        let mut calls = Vec::from_iter(calls.split("; "));
        calls.sort();
        assert_eq!(calls, ["abort", "abort", "abort child", "abort child"]);
    });
}

#[test]
fn before_2_22_the_child_is_destroyed_first_and_other_splits_are_left_to_create() {
    let nccl = StandIn::new(&["-DVERSION=21803"]);
    let [group, peer] = nccl.pair([0, 1]).map(Result::unwrap);
    group.destroy().unwrap();
    assert_eq!(calls_after(&nccl, "finalize"), "destroy child; destroy");
    drop(peer);

    let nccl = StandIn::new(&["-DVERSION=21803"]);
    let backend = nccl.backend();
    let result = split_bare_comm(&backend, &bare_comm(&backend, "parent"), "child");
    assert_error(result, Unsupported, "a split before NCCL 2.22");
}

#[test]
fn a_communicator_is_leaked_for_as_long_as_a_thread_ignores_the_abort() {
    within_deadline(|| {
        let nccl = StandIn::new(&[]);
        let group = nccl.solo();
        nccl.inject("all_reduce", HANG);
        std::thread::scope(|scope| {
            let stuck = scope.spawn(|| group.all_reduce(&mut floats(&group, 1), ReduceOp::Sum));
            nccl.wait_for(ALL_REDUCE);
            group.abort("on purpose");
            nccl.wait_for("abort");
            assert_eq!(calls_after(&nccl, ALL_REDUCE), "group {; abort");
            nccl.release();
            assert_error(stuck.join().unwrap(), Aborted, "on purpose");
        });
        nccl.wait_for("}");
    });
}

#[test]
fn on_one_machine_a_finalize_that_waits_for_other_ranks_is_aborted_without_a_warning() {
    Ranks::processes(&[1]).run(|| {
        let log = capture_logs();
        let nccl = StandIn::new(&["-DVERSION=23207"]);
        let group = nccl.solo();
        nccl.inject("finalize", BLOCK);
        group.destroy().unwrap();
        assert_eq!(calls_after(&nccl, "finalize"), "group {; abort; }");
        drop(group);
        assert!(!log().contains("WARN"), "{}", log());
    });
}

#[test]
fn with_a_network_that_finalize_goes_on_in_the_background() {
    Ranks::processes(&[1]).env("NCCL_SHM_DISABLE", "1").run(|| {
        let log = capture_logs();
        let nccl = StandIn::new(&["-DVERSION=23207"]);
        let group = nccl.solo();
        nccl.inject("finalize", BLOCK);
        group.destroy().unwrap();
        drop(group);
        assert_eq!(calls_after(&nccl, "finalize"), "");
        nccl.release();
        nccl.wait_for("destroy");
        assert!(!log().contains("WARN"), "{}", log());
    });
}

#[test]
fn after_an_operation_whose_data_may_be_in_flight_it_does_so_on_one_machine_too() {
    let nccl = StandIn::new(&["-DVERSION=23207"]);
    let group = nccl.solo();
    group.broadcast(&mut floats(&group, 1), 0).unwrap();
    nccl.inject("finalize", BLOCK);
    group.destroy().unwrap();
    drop(group);
    assert_eq!(calls_after(&nccl, "finalize"), "");
    nccl.release();
    nccl.wait_for("destroy");
}

#[test]
fn the_exit_of_the_process_ends_a_finalize_that_is_in_the_background() {
    static NCCL: OnceLock<StandIn> = OnceLock::new();
    extern "C" fn check_after_the_backends_handler() {
        // A panic cannot unwind from here, and so fails the rank.
        assert_eq!(calls_after(NCCL.get().unwrap(), "finalize"), "group {; abort; }");
        std::fs::remove_dir_all(NCCL.get().unwrap().path.parent().unwrap()).unwrap();
    }
    Ranks::processes(&[1]).env("NCCL_SHM_DISABLE", "1").run(|| {
        let nccl = NCCL.get_or_init(|| StandIn::new(&["-DVERSION=23207"]));
        // SAFETY: the handler is a C function without arguments, and a panic in it aborts.
        unsafe { libc::atexit(check_after_the_backends_handler) };
        let backend = nccl.backend();
        let comm = bare_comm(&backend, "world");
        nccl.inject("finalize", BLOCK);
        backend.destroy(&comm).unwrap();
    });
}
