//! A small dump, which a rank sends through the store for a diagnosis.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::snapshot::dump_from;
use crate::config::limits::MAX_RANKS;
use crate::diagnosis::RankDump;
use crate::record::{GroupDump, OperationState};
use crate::state::GroupState;
use crate::store::WireError;

/// One rank's report on one group: its unfinished operations, and the two before them.
#[derive(Serialize, Deserialize)]
pub(crate) struct RankReport {
    /// Its list of members is empty.
    dump: GroupDump,
    /// Every rank writes a report, so a full list in each would fill the store of a large job.
    members: Vec<RankRun>,
}

/// How much of the call log a report holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Detail {
    /// Every unverified call, which a search for a mismatch needs.
    Calls,
    /// Only how many calls each channel has, which is enough to tell who waits for whom.
    Counts,
}

/// Evenly spaced ranks.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct RankRun {
    first: usize,
    step: isize,
    len: usize,
}

impl RankReport {
    pub fn new(group: &GroupState, detail: Detail) -> Self {
        let mut dump = dump_from(group, group.recorder.last_completed().saturating_sub(1));
        if detail == Detail::Counts {
            for channel in &mut dump.channels {
                channel.latest.clear();
                channel.calls.clear();
            }
        }
        // A rank that has just had a failure in another group is about to leave this one. It is not to
        // blame for the missing call, though the group in which it failed may be gone already.
        if dump.left_after.is_none() && dump.root_cause.is_none() {
            let reason = group.job.failure_since(group.last_used_ticks());
            dump.left_after = reason.as_ref().map(WireError::from);
        }
        let members = compress(&std::mem::take(&mut dump.members));
        Self { dump, members }
    }

    /// The report of a rank that is leaving the group, with or without having destroyed it.
    pub(super) fn on_leaving(group: &GroupState) -> Self {
        let mut report = Self::new(group, Detail::Calls);
        report.dump.is_closed = true;
        // A link that has failed on standby was never destroyed, so it has not noted a reason.
        if group.lifecycle().is_on_standby() && report.dump.left_after.is_none() {
            report.dump.left_after = group.reason_to_leave().as_ref().map(WireError::from);
        }
        report
    }

    pub fn group(&self) -> &str {
        &self.dump.group
    }

    pub(super) fn into_dump(self) -> GroupDump {
        GroupDump { members: expand(&self.members), ..self.dump }
    }
}

/// Many ranks' reports. Each group's members are listed once, or memory would grow with ranks squared.
#[derive(Default)]
pub(crate) struct CollectedReports {
    dumps: Vec<GroupDump>,
    members_by_group: HashMap<String, Vec<usize>>,
}

/// One member of one group.
pub(crate) struct Member<'a> {
    pub group: &'a str,
    pub group_rank: usize,
    pub job_rank: usize,
}

impl CollectedReports {
    pub fn extend(&mut self, reports: Vec<RankReport>) {
        for RankReport { dump, members } in reports {
            self.members_by_group.entry(dump.group.clone()).or_insert_with(|| expand(&members));
            self.dumps.push(dump);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.dumps.is_empty()
    }

    /// The members without a report, of `first_group` and of each group with an unfinished operation.
    pub fn unreported_members<'a>(&'a self, first_group: &str) -> Vec<Member<'a>> {
        let reported: HashSet<_> = self.dumps.iter().map(|dump| (&dump.group, dump.rank)).collect();
        let mut groups = BTreeSet::new();
        for dump in &self.dumps {
            let is_waiting =
                dump.operations.iter().any(|one| one.state != OperationState::Completed);
            if is_waiting || dump.group == first_group {
                groups.insert(&dump.group);
            }
        }
        let mut members = Vec::new();
        for group in groups {
            for (group_rank, &job_rank) in self.members_by_group[group].iter().enumerate() {
                if !reported.contains(&(group, group_rank)) {
                    members.push(Member { group, group_rank, job_rank });
                }
            }
        }
        members
    }

    pub fn dumps(&self) -> Vec<RankDump<'_>> {
        self.dumps
            .iter()
            .map(|dump| RankDump::new(dump, &self.members_by_group[&dump.group]))
            .collect()
    }
}

fn compress(mut ranks: &[usize]) -> Vec<RankRun> {
    let mut runs = Vec::new();
    while let [first, rest @ ..] = ranks {
        let step = rest.first().map_or(0, |second| second.wrapping_sub(*first));
        let steps = ranks.windows(2).take_while(|pair| pair[1].wrapping_sub(pair[0]) == step);
        let len = 1 + steps.count();
        runs.push(RankRun { first: *first, step: step as isize, len });
        ranks = &ranks[len..];
    }
    runs
}

fn expand(runs: &[RankRun]) -> Vec<usize> {
    let ranks_of = |&RankRun { first, step, len }: &RankRun| {
        std::iter::successors(Some(first), move |rank| rank.checked_add_signed(step)).take(len)
    };
    // The limit keeps a damaged value from exhausting memory.
    runs.iter().flat_map(ranks_of).take(MAX_RANKS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_come_back_as_they_were() {
        for ranks in [&[][..], &[3], &[0, 1, 2, 7], &[9, 6, 3, 4, 5, 0]] {
            assert_eq!(expand(&compress(ranks)), ranks);
        }
        let every_eighth = Vec::from_iter((1..16_000).step_by(8));
        assert_eq!(compress(&every_eighth), [RankRun { first: 1, step: 8, len: 2000 }]);
    }
}
