//! What the dumps show about each group, as text or as JSON.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::UNIX_EPOCH;

use rankwise::GroupDump;
use rankwise_backend::RankList;
use serde::Serialize;

use super::folder::SkippedFile;
use super::straggler::{self, Straggler};

#[derive(Serialize)]
pub struct Report {
    groups: Vec<GroupReport>,
    skipped: Vec<SkippedFile>,
}

#[derive(Serialize)]
struct GroupReport {
    name: String,
    /// The group's members, as ranks of the job.
    members: Vec<usize>,
    /// How many seconds ago the group's lowest rank wrote its dump.
    age_s: u64,
    /// The members without a dump.
    missing: Vec<usize>,
    /// The error that the job recorded while it ran.
    failure: Option<String>,
    #[serde(rename = "parting")]
    divergence: Option<Divergence>,
    #[serde(rename = "late")]
    straggler: Option<Straggler>,
}

/// The first operation at which the ranks' calls differ, or which some rank never reached.
#[derive(Serialize)]
struct Divergence {
    message: String,
    /// The ranks at fault.
    ranks: Vec<usize>,
    /// The whole error, as the job would have printed it.
    #[serde(skip)]
    text: String,
}

impl Report {
    pub fn new(dumps: &[GroupDump], skipped: Vec<SkippedFile>) -> Self {
        let mut by_group = BTreeMap::<&str, Vec<&GroupDump>>::new();
        for dump in dumps {
            by_group.entry(&dump.group).or_default().push(dump);
        }
        let groups = by_group.values().map(|group| GroupReport::new(group, dumps)).collect();
        Self { groups, skipped }
    }

    /// Whether no group has failed or diverged. A straggler is no failure.
    pub fn is_healthy(&self) -> bool {
        self.groups.iter().all(|group| group.failure.is_none() && group.divergence.is_none())
    }
}

impl GroupReport {
    /// `group_dumps` must not be empty. The diagnosis needs `all_dumps`, because a rank that is missing
    /// from this group may be blocked in another.
    fn new(group_dumps: &[&GroupDump], all_dumps: &[GroupDump]) -> Self {
        let first = group_dumps[0];
        let mut members = first.members.clone();
        members.sort_unstable();
        let dumped: HashSet<_> = group_dumps.iter().map(|dump| dump.job_rank()).collect();
        let missing = members.iter().copied().filter(|rank| !dumped.contains(rank)).collect();
        let now_s = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let root_cause = rankwise::__private::diagnose(&first.group, all_dumps);
        Self {
            name: first.group.clone(),
            members,
            age_s: now_s.saturating_sub(first.time_ns / 1_000_000_000),
            missing,
            failure: group_dumps.iter().find_map(|dump| dump.failure.clone()),
            divergence: root_cause.map(|error| Divergence {
                message: error.message().into(),
                ranks: error.ranks().into(),
                text: error.to_string(),
            }),
            straggler: straggler::find(group_dumps),
        }
    }

    /// The paragraphs that go under the group's heading.
    fn findings(&self) -> Vec<String> {
        let mut findings = Vec::new();
        if !self.missing.is_empty() {
            findings.push(format!("no dump from {}", RankList(&self.missing)));
        }
        if let Some(divergence) = &self.divergence {
            findings.push(divergence.text.clone());
        } else if self.failure.is_none() && self.members.len() > self.missing.len() + 1 {
            findings.push("the calls match".into());
        }
        if let Some(failure) = &self.failure {
            let is_repeat = self.divergence.as_ref().is_some_and(|found| found.text == *failure);
            if !is_repeat {
                findings.push(format!("the job said: {failure}"));
            }
        }
        if let Some(straggler) = &self.straggler {
            findings.push(straggler.to_string());
        }
        findings
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = Vec::new();
        for group in &self.groups {
            let GroupReport { name, members, age_s, .. } = group;
            lines.push(format!("group {name:?}, {}, dumped {age_s} s ago", RankList(members)));
            for finding in group.findings() {
                lines.push(format!("  {}", finding.replace('\n', "\n  ")));
            }
        }
        lines.extend(self.skipped.iter().map(ToString::to_string));
        f.write_str(&lines.join("\n"))
    }
}
