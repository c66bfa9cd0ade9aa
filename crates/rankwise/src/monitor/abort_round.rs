//! Holds the aborts of groups on a device until every rank knows of all failures that they could spread.
//!
//! An abort lets a stuck stream go on with void data. An operation of another group behind it would send
//! that to a third rank, and succeed there. So all groups that depend on the failed one must have failed
//! first, on all their ranks, and so must those that depend on them in turn.
//!
//! 1. A rank with a held abort appends an `AbortRequest`, and so becomes the round's coordinator.
//! 2. Each rank answers once it is *settled*: it has passed every failure on to its dependent groups, and
//!    all of those are diagnosed. To get there it may have to append events.
//! 3. When all have answered, the coordinator appends `AbortsAllowed`.
//!
//! Any other event ends the round, and a new one follows. So `AbortsAllowed` comes directly after its
//! request in the log, and no rank had anything left to announce.

use std::sync::Arc;

use rankwise_backend::Result;
use rankwise_util::Stopwatch;

use super::event_log::JobEvent;
use super::heartbeat::{Heartbeat, LatestHeartbeat};
use crate::config::timeouts::RANK_REPORT_TIMEOUT;
use crate::job::JobState;
use crate::state::GroupState;
use crate::store;

pub(super) struct AbortRound {
    /// The request's number in the event log.
    number: u64,
    coordinator: usize,
    stopwatch: Stopwatch,
    has_answered: bool,
    /// On the coordinator, the position in the job's ranks of the first that has not answered.
    next_position: usize,
}

impl AbortRound {
    /// Step 1: the request that this rank should append, if any. It must be settled.
    pub fn request(job: &JobState, groups: &[Arc<GroupState>]) -> Option<JobEvent> {
        let is_needed = groups.iter().any(|group| group.lifecycle().is_abort_held());
        is_needed.then_some(JobEvent::AbortRequest { coordinator: job.info.rank })
    }

    pub fn new(job: &JobState, number: u64, coordinator: usize) -> Self {
        let stopwatch = job.poll_rate().stopwatch();
        Self { number, coordinator, stopwatch, has_answered: false, next_position: 0 }
    }

    /// Steps 2 and 3, for a rank that is settled. Returns the event that it should append, if any.
    pub fn advance(
        &mut self,
        job: &JobState,
        heartbeat: &mut Heartbeat<'_>,
    ) -> Result<Option<JobEvent>> {
        let store = job.monitors_store();
        if !self.has_answered {
            store::write(store, &job.keys().answer(self.number, job.info.rank), &())?;
            self.has_answered = true;
        }
        if self.coordinator != job.info.rank {
            return Ok(None);
        }
        let is_overdue = self.stopwatch.read() >= job.poll_rate().scale(RANK_REPORT_TIMEOUT);
        while !is_overdue && self.next_position < job.info.size() {
            heartbeat.keep_alive()?;
            let rank = job.info.ranks[self.next_position];
            let is_done = job.is_lost(rank)
                || store.get(&job.keys().answer(self.number, rank))?.is_some()
                || LatestHeartbeat::read(job, rank)?.has_left();
            if !is_done {
                return Ok(None);
            }
            self.next_position += 1;
        }
        Ok(Some(JobEvent::AbortsAllowed))
    }
}

/// Carries out `AbortsAllowed`. A group that has failed since this rank's answer has no root cause yet,
/// and waits for a later round.
pub(super) fn allow_aborts(groups: &[Arc<GroupState>]) {
    for group in groups {
        if group.lifecycle().root_cause().is_some() {
            group.allow_abort();
        }
    }
}
