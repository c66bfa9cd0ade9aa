//! What a backend reports of its connections, weighed against what the store shows.

use rankwise::ErrorKind::{Aborted, Backend, Excluded, PeerLost, Unreachable};
use rankwise::{AnyBackend, CommBackend, ProcessGroup};
use rankwise_tests::{CutReport, Cuttable, wait_until};
use rustix::process::Signal;

use crate::harness::*;

on_every_backend! {
    a_rank_that_is_cut_off_is_named_and_left_out
    a_rank_that_answers_is_not_lost_on_one_ranks_word
}

/// Like `world`, but `reporter` then finds its network cut.
fn world_with_a_cut(reporter: usize, report: CutReport) -> ProcessGroup {
    let network = Cuttable::default();
    let group = builder().build_with(network.around(AnyBackend::open(None).unwrap())).unwrap();
    assert_eq!(sum(&group, 1), Ok(group.size() as i32));
    file_barrier("start");
    if rank() == reporter {
        mark_fault();
        network.cut(report);
    }
    group
}

/// Stops this rank if it is `stopped`, and otherwise waits until that has happened.
fn stop_rank(stopped: usize) {
    if rank() == stopped {
        return rankwise_tests::raise(Signal::STOP);
    }
    let id = std::fs::read_to_string(job_file(&format!("process {stopped}"))).unwrap();
    wait_until(|| std::fs::read_to_string(format!("/proc/{id}/stat")).unwrap().contains(") T "));
}

fn a_rank_that_is_cut_off_is_named_and_left_out(make_ranks: MakeRanks) {
    // Rank 0 would lead the shrink, if it did not know that it is out.
    make_ranks(3).run(|| {
        let group = world_with_a_cut(0, CutReport::AllUnreachable);
        let texts = ["rank 0 is alive, but cut off", "rank 0 cannot reach ranks 1-2", "cuts.rs"];
        let error = assert_blames(sum(&group, 1), Unreachable, &[0], &texts);
        let traced = rankwise::__private::diagnose("world", &[group.dump()]);
        assert_eq!(traced, Some(error));
        if rank() == 0 {
            assert_blames(group.shrink(), Excluded, &[0], &[]);
            return;
        }
        let rest = group.shrink().unwrap();
        assert_eq!(rest.members(), [1, 2]);
        assert_eq!(sum(&rest, 1), Ok(2));
    });
}

fn a_rank_that_answers_is_not_lost_on_one_ranks_word(make_ranks: MakeRanks) {
    make_ranks(3).run(|| {
        let group = world_with_a_cut(2, CutReport::Accuses(PeerLost, 0));
        assert_blames(sum(&group, 1), Unreachable, &[0, 2], &["rank 2 cannot reach rank 0"]);
        assert_eq!(group.shrink().unwrap().members(), [0, 1, 2]);
    });
}

/// Neighbours see no process end when a rank is stopped, so it looks like one killed on another machine.
#[test]
fn a_rank_that_a_backend_has_lost_is_left_out_before_the_heartbeat_timeout() {
    shm(3).env("RANKWISE_HEARTBEAT_TIMEOUT", "1h").run(|| {
        let group = world_with_a_cut(0, CutReport::Accuses(PeerLost, 2));
        stop_rank(2);
        assert_blames(group.barrier().and_then(|()| group.barrier()), PeerLost, &[2], &[]);
        if rank() == 2 {
            assert_blames(group.shrink(), Excluded, &[2], &[]);
            return;
        }
        let rest = group.shrink().unwrap();
        record_detection_time();
        assert_eq!(rest.members(), [0, 1]);
        signal(2, Signal::CONT);
    });
}

#[test]
fn the_rank_that_reported_the_loss_need_not_stay_for_that() {
    shm(3).env("RANKWISE_HEARTBEAT_TIMEOUT", "1h").losing(&[2]).run(|| {
        let group = world_with_a_cut(0, CutReport::Accuses(PeerLost, 2));
        stop_rank(2);
        assert_blames(group.barrier(), PeerLost, &[2], &[]);
        if rank() == 1 {
            assert_eq!(group.shrink().unwrap().members(), [1]);
            signal(2, Signal::KILL);
        }
    });
}

#[test]
fn a_rank_that_has_aborted_and_is_then_slow_is_not_left_out() {
    shm(3).run(|| {
        let group = world_with_a_cut(0, CutReport::Accuses(Aborted, 2));
        stop_rank(2);
        assert_eq!(group.barrier().and_then(|()| group.barrier()).unwrap_err().ranks(), [2]);
        if rank() == 0 {
            sleep_ms(2000);
            signal(2, Signal::CONT);
        }
        assert_eq!(group.shrink().unwrap().members(), [0, 1, 2]);
    });
}

#[test]
fn a_failure_to_connect_that_names_no_rank_is_not_pinned_on_its_reporter() {
    faulty(3, "rank-1-cannot-connect").run(|| {
        assert_blames(builder().build(), Backend, &[], &["no route"]);
    });
}
