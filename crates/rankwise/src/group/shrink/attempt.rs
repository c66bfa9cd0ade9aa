//! One attempt to shrink a group: the requests to the store that carry out the agreement.

use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::Store;
use rankwise_util::Stopwatch;
use serde::de::DeserializeOwned;

use super::agreement::{CheckIn, Lateness, Members, SurvivorSearch, Survivors};
use crate::config::timeouts::SHRINK_POLL_PERIOD;
use crate::dump::DepartureRecord;
use crate::record::SetupWait;
use crate::state::GroupState;
use crate::store::{self, ShrinkKeys};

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
        let check_in_key = self.keys().check_in(info.rank);
        let key = self.keys().survivors();
        // The keys last as long as the old group's, since a rank that was left out may read them late.
        self.old_group.delete_with_group_even_if_lost(vec![check_in_key.clone(), key.clone()])?;
        store::write(self.store(), &check_in_key, &check_in)?;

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
