//! The decisions of a shrink, without any I/O. Ranks here are ranks of the old group.
//!
//! A shrink is a series of *attempts*, each with store keys of its own. In each, a rank goes through
//! these states:
//!
//! ```text
//! check in ──▶ Searching ──────────────▶ Connecting ──────────────▶ the new group
//!    ▲            │    Decision::Connect      │      all connected
//!    │            │                           │
//!    │            ├─ Decision::Excluded       ├─ any other error ──▶ that error
//!    │            └─ Decision::GiveUp         │
//!    └────────────────────────────────────────┘ is_worth_retrying
//! ```
//!
//! - **Searching.** The lowest rank that has checked in is the *leader*. It goes through all members,
//!   and proposes the [`Survivors`]. The others only wait for that, unless the leader is lost or
//!   overdue; see [`SurvivorSearch`]. The first proposal in the store stands.
//! - **Connecting.** The survivors make their communicator. The first to meet an error proposes that
//!   as the attempt's result, and the last to connect proposes success. Again the first proposal stands.
//!
//! So all ranks that end an attempt have the same survivors and the same result.

use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::config::time_to_read_all;

/// What a rank writes to the store at the start of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct CheckIn {
    /// Whether the old communicator still works on this rank.
    pub is_comm_usable: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Survivors {
    /// In ascending order.
    pub ranks: Vec<usize>,
    /// Whether the old communicator works on all of them, so that the backend can shrink it in place.
    pub is_comm_usable: bool,
}

/// What a search can find out about the members of the old group.
pub(super) trait Members {
    /// Whether the rank has died or frozen.
    fn is_lost(&self, rank: usize) -> bool;

    /// Whether the rank has destroyed or dropped the group.
    fn has_left(&self, rank: usize) -> Result<bool>;

    fn check_in_of(&self, rank: usize) -> Result<Option<CheckIn>>;
}

/// How long this rank has been searching, measured against its handle's timeout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Lateness {
    InTime,
    /// Members that have not checked in by now are left out.
    MembersOverdue,
    /// The leader has had time to leave those out and has not, so this rank searches in its place.
    LeaderOverdue,
}

impl Lateness {
    pub fn after(elapsed: Duration, timeout: Option<Duration>, size: usize) -> Self {
        match timeout.and_then(|timeout| elapsed.checked_sub(timeout)) {
            None => Self::InTime,
            Some(overdue_by) if overdue_by <= time_to_read_all(size) => Self::MembersOverdue,
            Some(_) => Self::LeaderOverdue,
        }
    }
}

/// Goes through the members in rank order, and stops at the first that may still check in.
///
/// It also stops at a lower rank that has checked in, since that one is the leader. So only one rank
/// reads all members' keys, and the store's load grows with the group's size and not with its square.
pub(super) struct SurvivorSearch {
    own_rank: usize,
    size: usize,
    /// One entry for each rank that has been passed. `None` is for a rank that is left out.
    check_ins: Vec<Option<CheckIn>>,
}

impl SurvivorSearch {
    pub fn new(own_rank: usize, size: usize) -> Self {
        Self { own_rank, size, check_ins: Vec::new() }
    }

    /// Goes as far as it can. Returns this rank's proposal once it has passed every member.
    pub fn advance(
        &mut self,
        members: &dyn Members,
        lateness: Lateness,
    ) -> Result<Option<Survivors>> {
        while self.check_ins.len() < self.size {
            if lateness != Lateness::LeaderOverdue && self.has_found_other_leader(members) {
                return Ok(None);
            }
            let rank = self.check_ins.len();
            // This is read first. Otherwise a rank that checked in and left between the two reads would
            // seem never to have checked in.
            let is_gone = members.is_lost(rank) || members.has_left(rank)?;
            let check_in = members.check_in_of(rank)?;
            if check_in.is_none() && !is_gone && lateness == Lateness::InTime {
                return Ok(None);
            }
            self.check_ins.push(check_in);
        }
        let ranks: Vec<_> = self.survivors_so_far(members).collect();
        let is_usable = |&rank: &usize| self.check_ins[rank].is_some_and(|one| one.is_comm_usable);
        Ok(Some(Survivors { is_comm_usable: ranks.iter().all(is_usable), ranks }))
    }

    fn has_found_other_leader(&self, members: &dyn Members) -> bool {
        self.survivors_so_far(members).next().is_some_and(|leader| leader < self.own_rank)
    }

    /// A rank may be lost after it has checked in, so that is asked again each time.
    fn survivors_so_far(&self, members: &dyn Members) -> impl Iterator<Item = usize> {
        (0..self.check_ins.len())
            .filter(|&rank| self.check_ins[rank].is_some() && !members.is_lost(rank))
    }
}

/// An attempt whose survivors could not connect.
pub(super) struct FailedAttempt {
    pub ranks: Vec<usize>,
    pub error: Error,
}

/// What a rank does once the survivors are agreed.
#[derive(Debug, PartialEq)]
pub(super) enum Decision {
    Connect {
        new_rank: usize,
    },
    /// The others go on without this rank.
    Excluded,
    /// Nobody was lost since the last attempt, so its error would only come again.
    GiveUp(Error),
}

pub(super) fn decide(
    own_rank: usize,
    survivors: &Survivors,
    last_attempt: Option<FailedAttempt>,
) -> Decision {
    if let Some(FailedAttempt { ranks, error }) = last_attempt
        && ranks == survivors.ranks
    {
        return Decision::GiveUp(error);
    }
    match survivors.ranks.binary_search(&own_rank) {
        Ok(new_rank) => Decision::Connect { new_rank },
        Err(_) => Decision::Excluded,
    }
}

/// Whether an attempt's error may mean that one more rank is gone, and so the next may succeed.
pub(super) fn is_worth_retrying(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted)
}
