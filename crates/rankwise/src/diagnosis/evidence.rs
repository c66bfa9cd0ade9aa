//! The input of a diagnosis.

use std::collections::BTreeSet;
use std::ops::Deref;

use rankwise_backend::{Error, ErrorKind};

use crate::record::{GroupDump, OwnFailure};
use crate::util::error::may_be_either_ends_fault;

/// One rank's dump of one group. The members come separately, so that all ranks' dumps can share them.
pub(crate) struct RankDump<'a> {
    dump: &'a GroupDump,
    pub members: &'a [usize],
}

impl<'a> RankDump<'a> {
    pub fn new(dump: &'a GroupDump, members: &'a [usize]) -> Self {
        Self { dump, members }
    }

    pub fn job_rank(&self) -> usize {
        self.members.get(self.rank).copied().unwrap_or(self.rank)
    }
}

impl Deref for RankDump<'_> {
    type Target = GroupDump;

    fn deref(&self) -> &GroupDump {
        self.dump
    }
}

/// What is known about one group.
pub(crate) struct Evidence<'a> {
    /// The group that is being diagnosed.
    pub group: &'a str,
    /// The dumps of that group and of the ranks' other groups, in which they may be stuck.
    pub dumps: Vec<RankDump<'a>>,
    /// The ranks that were heard from. One that has left the job may have no dumps.
    pub heard_from: BTreeSet<usize>,
    /// What a diagnosis says about a rank that was not heard from.
    pub text_for_silent_rank: &'a str,
    /// The rank whose wait is to be explained. By default it is the first rank that failed.
    pub waiting_rank: Option<usize>,
}

/// An error that one rank met itself.
pub(super) struct RankFailure<'a> {
    pub rank: usize,
    failure: &'a OwnFailure,
}

impl<'a> Evidence<'a> {
    pub fn new(group: &'a str, dumps: Vec<RankDump<'a>>, text_for_silent_rank: &'a str) -> Self {
        let heard_from = dumps.iter().map(RankDump::job_rank).collect();
        Self { group, dumps, heard_from, text_for_silent_rank, waiting_rank: None }
    }

    /// The dumps of the group that is being diagnosed.
    pub(super) fn group_dumps(&self) -> impl Iterator<Item = &RankDump<'a>> {
        self.dumps.iter().filter(|dump| dump.group == self.group)
    }

    /// The failure that is least likely to be an effect of another, and the earliest of those.
    pub(super) fn primary_failure(&self) -> Option<RankFailure<'_>> {
        let failures = self.group_dumps().filter_map(|dump| {
            Some(RankFailure { rank: dump.job_rank(), failure: dump.own_failure.as_ref()? })
        });
        failures.min_by_key(|one| (distance_from_cause(one.failure), one.failure.unix_ns))
    }

    /// The error of the primary failure.
    pub fn primary_error(&self) -> Option<Error> {
        let RankFailure { rank, failure } = self.primary_failure()?;
        let error = failure.error.to_error();
        // A rank that timed out or lost a peer is a victim. Any other error is the rank's own, unless
        // it came up while the rank connected.
        let is_victim = matches!(
            error.kind(),
            ErrorKind::PeerLost | ErrorKind::Unreachable | ErrorKind::Timeout
        );
        let has_launched =
            self.group_dumps().any(|dump| dump.job_rank() == rank && !dump.operations.is_empty());
        let may_be_peers_fault = !has_launched && may_be_either_ends_fault(error.kind());
        if error.ranks().is_empty() && !is_victim && !may_be_peers_fault {
            return Some(error.with_ranks([rank]));
        }
        Some(error)
    }

    /// Whether some rank knows the root cause, so that the other ranks' dumps are not needed.
    pub fn has_known_cause(&self) -> bool {
        self.primary_failure().is_some_and(|primary| primary.failure.is_cause)
    }
}

/// A failure spreads: the rank that meets it aborts its backend, and the peers then see a lost or an
/// aborted connection. A lower number is an earlier link of that chain.
fn distance_from_cause(failure: &OwnFailure) -> u8 {
    match failure.error.kind() {
        _ if failure.is_cause => 0,
        ErrorKind::Mismatch | ErrorKind::Timeout => 1,
        ErrorKind::PeerLost => 3,
        ErrorKind::Aborted => 4,
        _ => 2,
    }
}
