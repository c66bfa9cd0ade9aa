//! One attempt to shrink a group: the requests to the store that carry out the agreement.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{Deadline, Error, ErrorKind, Result};
use rankwise_store::Store;
use rankwise_util::Stopwatch;
use serde::de::DeserializeOwned;

use super::agreement::{CheckIn, Lateness, Members, SurvivorSearch, Survivors};
use crate::config::timeouts::SHRINK_POLL_PERIOD;
use crate::dump::DepartureRecord;
use crate::record::SetupWait;
use crate::state::{CallError, GroupState};
use crate::store::{self, ShrinkKeys, WireError};

/// Whether all survivors have connected.
type Outcome = Result<(), WireError>;

pub(super) struct Attempt<'a> {
    old_group: &'a GroupState,
    /// The name of the group that this attempt makes.
    pub name: String,
    timeout: Option<Duration>,
}

/// The error of a rank that the others have left out.
pub(super) fn excluded(old_group: &GroupState) -> Error {
    let message = format!(
        "the other ranks of group {:?} have gone on without this one, which was frozen, cut off or \
         late; let it exit",
        old_group.info.name
    );
    Error::new(ErrorKind::Excluded, message).with_ranks([old_group.info.job_rank()])
}

impl<'a> Attempt<'a> {
    /// `number` counts this rank's attempts on `old_group`, from 1.
    pub fn new(old_group: &'a GroupState, number: u64, timeout: Option<Duration>) -> Self {
        let name = old_group.info.name_of_child(format_args!("shrink {number}"));
        // The keys last as long as the old group's, since a rank that was left out may read them late.
        for key in ShrinkKeys(&name).written_by(old_group.info.rank) {
            old_group.delete_with_group(key);
        }
        Self { old_group, name, timeout }
    }

    fn store(&self) -> &dyn Store {
        self.old_group.job.store()
    }

    fn keys(&self) -> ShrinkKeys<'_> {
        ShrinkKeys(&self.name)
    }

    /// Checks in, and returns the survivors that the ranks have agreed on.
    pub fn find_survivors(&self, check_in: CheckIn, wait: &SetupWait) -> Result<Survivors> {
        let info = &self.old_group.info;
        let mut stopwatch = Stopwatch::for_timeout(self.timeout.unwrap_or(Duration::MAX));
        store::write(self.store(), &self.keys().check_in(info.rank), &check_in)?;

        let key = self.keys().survivors();
        let mut search = SurvivorSearch::new(info.rank, info.size());
        let mut watched_rank = info.rank;
        loop {
            self.check_not_lost()?;
            let lateness = Lateness::after(stopwatch.read(), self.timeout, info.size());
            if let Some(proposal) = search.advance(self, lateness)? {
                return store::propose(self.store(), &key, &proposal);
            }
            if let Some(survivors) = self.wait_briefly(&key)? {
                return Ok(survivors);
            }
            // Only the leader's search shows who is missing, so each rank also looks at one in each pass.
            watched_rank = (watched_rank + 1) % info.size();
            wait.set_missing(info.members[watched_rank], self.may_still_check_in(watched_rank)?);
        }
    }

    fn may_still_check_in(&self, rank: usize) -> Result<bool> {
        Ok(self.check_in_of(rank)?.is_none() && !self.is_lost(rank) && !self.has_left(rank)?)
    }

    /// Takes this rank's result of connecting, and returns the one that all survivors agree on.
    ///
    /// The new group may fail just after it has connected. Without this step, some ranks would then
    /// return it and others would make another attempt.
    pub fn agree_on_result(
        &self,
        new_group: &Arc<GroupState>,
        survivors: &Survivors,
        connected: Result<()>,
    ) -> Result<()> {
        let outcome = match connected {
            Ok(()) => self.wait_for_other_survivors(new_group, survivors)?,
            Err(error) => self.propose(Err(error))?,
        };
        outcome.map_err(|error| error.to_error())
    }

    fn wait_for_other_survivors(
        &self,
        new_group: &Arc<GroupState>,
        survivors: &Survivors,
    ) -> Result<Outcome> {
        let deadline = Deadline::new(self.timeout);
        let store = self.store();
        let keys = self.keys();
        store::write(store, &keys.connected(self.old_group.info.rank), &())?;
        let ranks = &survivors.ranks;
        let has_connected = |index: usize| Ok(store.get(&keys.connected(ranks[index]))?.is_some());
        let is_last =
            store::count_rank(store, &keys.connected_count(), ranks.len(), has_connected)?;
        loop {
            let status = new_group
                .check_not_ended()
                .map_err(CallError::explain)
                .and_then(|()| deadline.check());
            if status.is_err() || is_last {
                return self.propose(status);
            }
            self.check_not_lost()?;
            if let Some(outcome) = self.wait_briefly(&self.keys().result())? {
                return Ok(outcome);
            }
        }
    }

    fn propose(&self, result: Result<()>) -> Result<Outcome> {
        let outcome = result.map_err(|error| WireError::from(&error));
        store::propose(self.store(), &self.keys().result(), &outcome)
    }

    /// Fails if the others have declared this rank lost, so that it can no longer take part.
    fn check_not_lost(&self) -> Result<()> {
        let job = &self.old_group.job;
        if job.is_lost(job.info.rank) { Err(excluded(self.old_group)) } else { Ok(()) }
    }

    /// Waits one polling period for `key`.
    fn wait_briefly<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let job = &self.old_group.job;
        store::wait(self.store(), key, job.poll_rate().scale(SHRINK_POLL_PERIOD))
    }
}

impl Members for Attempt<'_> {
    fn is_lost(&self, rank: usize) -> bool {
        self.old_group.job.is_lost(self.old_group.info.members[rank])
    }

    fn has_left(&self, rank: usize) -> Result<bool> {
        Ok(DepartureRecord::read(self.store(), &self.old_group.info.name, rank)?.is_some())
    }

    fn check_in_of(&self, rank: usize) -> Result<Option<CheckIn>> {
        store::read(self.store(), &self.keys().check_in(rank))
    }
}
