use std::cell::Cell;
use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Result};

use super::agreement::Lateness::{InTime, LeaderOverdue, MembersOverdue};
use super::agreement::{
    CheckIn, Decision, FailedAttempt, Lateness, Members, SurvivorSearch, Survivors, decide,
    is_worth_retrying,
};

#[derive(Clone, Copy, PartialEq)]
enum Member {
    /// It is alive, and has not called `shrink`.
    Silent,
    CheckedIn,
    CheckedInWithFailedComm,
    Left,
    Lost,
    LostAfterCheckIn,
}

use Member::{CheckedIn, CheckedInWithFailedComm, Left, Lost, LostAfterCheckIn, Silent};

/// A stand-in for the store and the monitor.
struct Group {
    members: Vec<Member>,
    check_ins_read: Cell<usize>,
}

fn group(members: &[Member]) -> Group {
    Group { members: members.to_vec(), check_ins_read: Cell::new(0) }
}

impl Members for Group {
    fn is_lost(&self, rank: usize) -> bool {
        matches!(self.members[rank], Lost | LostAfterCheckIn)
    }

    fn has_left(&self, rank: usize) -> Result<bool> {
        Ok(self.members[rank] == Left)
    }

    fn check_in_of(&self, rank: usize) -> Result<Option<CheckIn>> {
        self.check_ins_read.set(self.check_ins_read.get() + 1);
        Ok(match self.members[rank] {
            CheckedIn | LostAfterCheckIn => Some(CheckIn { is_comm_usable: true }),
            CheckedInWithFailedComm => Some(CheckIn { is_comm_usable: false }),
            Silent | Left | Lost => None,
        })
    }
}

fn proposed_ranks(
    search: &mut SurvivorSearch,
    group: &Group,
    lateness: Lateness,
) -> Option<Vec<usize>> {
    search.advance(group, lateness).unwrap().map(|survivors| survivors.ranks)
}

#[test]
fn the_leader_leaves_out_ranks_that_are_lost_or_have_left() {
    let group = group(&[Lost, CheckedIn, Left, LostAfterCheckIn, CheckedIn]);
    assert_eq!(proposed_ranks(&mut SurvivorSearch::new(1, 5), &group, InTime), Some(vec![1, 4]));
}

#[test]
fn the_leader_waits_for_a_silent_rank_until_it_checks_in() {
    let mut group = group(&[CheckedIn, Silent, CheckedIn]);
    let mut search = SurvivorSearch::new(0, 3);
    assert_eq!(proposed_ranks(&mut search, &group, InTime), None);
    group.members[1] = CheckedIn;
    assert_eq!(proposed_ranks(&mut search, &group, InTime), Some(vec![0, 1, 2]));
}

#[test]
fn the_leader_leaves_out_a_silent_rank_after_the_timeout() {
    let group = group(&[CheckedIn, Silent, CheckedIn]);
    let mut search = SurvivorSearch::new(0, 3);
    assert_eq!(proposed_ranks(&mut search, &group, InTime), None);
    assert_eq!(proposed_ranks(&mut search, &group, MembersOverdue), Some(vec![0, 2]));
}

#[test]
fn other_ranks_read_only_as_far_as_the_leader() {
    let mut members = vec![CheckedIn; 100];
    members[0] = Lost;
    let group = group(&members);
    let mut search = SurvivorSearch::new(50, 100);
    assert_eq!(proposed_ranks(&mut search, &group, InTime), None);
    assert_eq!(proposed_ranks(&mut search, &group, MembersOverdue), None);
    assert_eq!(group.check_ins_read.get(), 2);
}

#[test]
fn the_next_rank_takes_over_from_a_leader_that_is_lost() {
    let mut group = group(&[CheckedIn, CheckedIn, CheckedIn]);
    let mut second = SurvivorSearch::new(1, 3);
    let mut third = SurvivorSearch::new(2, 3);
    assert_eq!(proposed_ranks(&mut second, &group, InTime), None);
    group.members[0] = LostAfterCheckIn;
    assert_eq!(proposed_ranks(&mut third, &group, InTime), None);
    assert_eq!(proposed_ranks(&mut second, &group, InTime), Some(vec![1, 2]));
}

#[test]
fn any_rank_takes_over_from_a_leader_that_is_overdue() {
    let group = group(&[CheckedIn, Silent, CheckedIn]);
    let mut search = SurvivorSearch::new(2, 3);
    assert_eq!(proposed_ranks(&mut search, &group, LeaderOverdue), Some(vec![0, 2]));
}

#[test]
fn the_old_communicator_is_used_only_if_it_works_on_every_survivor() {
    let is_usable = |members: &[Member]| {
        let mut search = SurvivorSearch::new(0, members.len());
        search.advance(&group(members), InTime).unwrap().unwrap().is_comm_usable
    };
    assert!(is_usable(&[CheckedIn, Left, CheckedIn]));
    assert!(!is_usable(&[CheckedIn, Left, CheckedInWithFailedComm]));
}

#[test]
fn lateness_follows_the_timeout() {
    let timeout = Duration::from_secs(10);
    let after = |millis| Lateness::after(Duration::from_millis(millis), Some(timeout), 100);
    assert_eq!(
        [after(9_999), after(10_000), after(10_201)],
        [InTime, MembersOverdue, LeaderOverdue]
    );
    assert_eq!(Lateness::after(Duration::MAX, None, 100), InTime);
}

#[test]
fn a_survivor_connects_and_any_other_rank_is_excluded() {
    let survivors = Survivors { ranks: vec![0, 2, 3], is_comm_usable: false };
    assert_eq!(decide(2, &survivors, None), Decision::Connect { new_rank: 1 });
    assert_eq!(decide(1, &survivors, None), Decision::Excluded);
}

#[test]
fn an_attempt_is_repeated_only_with_fewer_survivors() {
    let error = Error::new(ErrorKind::PeerLost, "a connection broke");
    let failed =
        |ranks: &[usize]| Some(FailedAttempt { ranks: ranks.to_vec(), error: error.clone() });
    let survivors = Survivors { ranks: vec![0, 2], is_comm_usable: false };
    assert_eq!(decide(2, &survivors, failed(&[0, 2, 3])), Decision::Connect { new_rank: 1 });
    assert_eq!(decide(2, &survivors, failed(&[0, 2])), Decision::GiveUp(error.clone()));
}

#[test]
fn only_errors_that_a_further_loss_explains_are_retried() {
    let is_retried = |kind| is_worth_retrying(&Error::new(kind, "the attempt failed"));
    assert!(is_retried(ErrorKind::PeerLost) && is_retried(ErrorKind::Aborted));
    assert!(!is_retried(ErrorKind::Timeout) && !is_retried(ErrorKind::Store));
}
