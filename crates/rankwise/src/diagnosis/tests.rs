//! Who is blamed for a broken connection, for each combination of reports.

use rankwise_backend::Error;
use rankwise_backend::ErrorKind::{self, Aborted, Backend, PeerLost, Timeout, Unreachable};
use serde_json::json;

use super::root_cause::RootCause;
use super::{Evidence, RankDump, diagnose, find_root_cause};
use crate::record::{GroupDump, OwnFailure};
use crate::store::WireError;

/// The dumps of a group whose ranks have each made one call. Failures happen in the order they are added.
struct Job(Vec<GroupDump>);

impl Job {
    fn new(size: usize) -> Self {
        let dump = |rank| {
            json!({
                "version": 1, "job": 1, "root": "world", "time_ns": 0, "group": "world", "rank": rank,
                "members": Vec::from_iter(0..size), "device": "host", "backend": "any",
                "is_closed": false, "is_stalled": false, "channels": [],
                "operations": [{
                    "sequence": 1, "call": "barrier", "file": "main.rs", "line": 1,
                    "state": "completed", "started_ns": 0,
                }],
            })
        };
        Self((0..size).map(|rank| serde_json::from_value(dump(rank)).unwrap()).collect())
    }

    fn report(mut self, reporter: usize, kind: ErrorKind, accused: &[usize]) -> Self {
        let error = Error::new(kind, "symptom").with_ranks(accused.iter().copied());
        let unix_ns = self.0.iter().filter(|dump| dump.own_failure.is_some()).count() as u64;
        let failure = OwnFailure { error: WireError::from(&error), is_cause: false, unix_ns };
        self.0[reporter].own_failure = Some(failure);
        self.failed(reporter)
    }

    fn failed(mut self, rank: usize) -> Self {
        self.0[rank].failure = Some("symptom".into());
        self
    }

    fn silent(mut self, rank: usize) -> Self {
        self.0.retain(|dump| dump.rank != rank);
        self
    }

    fn forming(mut self) -> Self {
        self.0.iter_mut().for_each(|dump| dump.operations.clear());
        self
    }

    #[track_caller]
    fn blames(&self, kind: ErrorKind, ranks: &[usize]) -> RootCause {
        let dumps = self.0.iter().map(|dump| RankDump::new(dump, &dump.members)).collect();
        let evidence = Evidence::new("world", dumps, "no answer");
        let cause = find_root_cause(&evidence, Error::new(Backend, "unused"));
        assert!(cause.error.kind() == kind && cause.error.ranks() == ranks, "{:?}", cause.error);
        cause
    }

    #[track_caller]
    fn leaves_out(&self, rank: usize) {
        assert_eq!(self.blames(Unreachable, &[rank]).cut_off, Some(rank));
    }

    #[track_caller]
    fn only_suspects(&self, kind: ErrorKind, ranks: &[usize]) {
        let cause = self.blames(kind, ranks);
        assert!(cause.cut_off.is_none() && cause.vanished.is_empty());
    }
}

#[test]
fn a_probe_from_either_side_singles_out_the_rank_that_is_cut_off() {
    Job::new(3).report(2, Unreachable, &[0, 1]).leaves_out(2);
    Job::new(3).report(0, Unreachable, &[2]).report(1, Aborted, &[0]).leaves_out(2);
    Job::new(3).report(2, Unreachable, &[0, 1]).report(0, Unreachable, &[2]).leaves_out(2);
    Job::new(9).report(2, Unreachable, &[0, 4]).report(0, Unreachable, &[2]).leaves_out(2);
    // A slow bystander does not take the blame.
    let cause = Job::new(3).report(2, Unreachable, &[0, 1]).silent(1).blames(Unreachable, &[2]);
    assert_eq!(cause.vanished, [0; 0]);
}

#[test]
fn other_cuts_give_suspects() {
    Job::new(2).report(1, Unreachable, &[0]).only_suspects(Unreachable, &[0, 1]);
    let one_link = || Job::new(3).report(0, Unreachable, &[2]);
    one_link().report(2, Unreachable, &[0]).only_suspects(Unreachable, &[0, 2]);
    one_link().report(2, Aborted, &[1]).only_suspects(Unreachable, &[0, 2]);
    Job::new(4).report(3, Unreachable, &[0, 1]).only_suspects(Unreachable, &[0, 1, 2, 3]);
    Job::new(5).report(4, Unreachable, &[0, 1, 2]).only_suspects(Unreachable, &[3, 4]);
    Job::new(5).report(0, Unreachable, &[3, 4]).only_suspects(Unreachable, &[0, 3, 4]);
}

#[test]
fn a_living_rank_is_not_lost_on_one_ranks_word() {
    Job::new(3).report(2, PeerLost, &[0]).only_suspects(Unreachable, &[0, 2]);
    Job::new(3).report(2, Backend, &[0]).only_suspects(Backend, &[0, 2]);
    let accused_twice = || Job::new(3).report(2, PeerLost, &[0]).report(1, PeerLost, &[0]);
    accused_twice().leaves_out(0);
    // The second report may be an effect of rank 0's abort.
    accused_twice().failed(0).only_suspects(Unreachable, &[0, 2]);
}

#[test]
fn a_rank_has_vanished_only_if_a_backend_has_lost_it_too() {
    for kind in [PeerLost, Unreachable, Backend] {
        let cause = Job::new(4).report(0, kind, &[2]).silent(2).silent(3).blames(PeerLost, &[2]);
        assert_eq!(cause.vanished, [2]);
    }
    let nameless = || Job::new(4).report(0, PeerLost, &[]).silent(2);
    assert_eq!(nameless().blames(PeerLost, &[]).vanished, [2]);
    nameless().silent(3).only_suspects(PeerLost, &[]);
    Job::new(3).report(0, Aborted, &[2]).silent(2).only_suspects(Aborted, &[2]);
    Job::new(3).report(0, Timeout, &[2]).silent(2).only_suspects(Timeout, &[2]);
}

#[test]
fn a_failure_to_connect_is_not_pinned_on_one_end() {
    Job::new(3).report(1, Backend, &[]).forming().only_suspects(Backend, &[]);
    let copied = Job::new(3).report(1, PeerLost, &[0]).report(2, PeerLost, &[0]);
    copied.forming().only_suspects(Unreachable, &[0, 1, 2]);
}

#[test]
fn dumps_from_before_the_diagnosis_give_the_same_blame() {
    let error = diagnose("world", &Job::new(3).report(2, Unreachable, &[0, 1]).0).unwrap();
    assert!(error.kind() == Unreachable && error.ranks() == [2], "{error}");
}
