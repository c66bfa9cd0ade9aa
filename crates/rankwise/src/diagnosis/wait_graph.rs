//! Works out who is waiting for whom.
//!
//! A rank waits for the peers that have not made the call that matches its oldest unfinished one. The
//! search starts at the stuck rank and follows those waits, also into other groups. It ends at ranks
//! that wait for nobody, or finds none because the waits form a cycle.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Evidence;
use crate::record::{Channel, GroupDump, OperationDump, OperationState, Position};

/// One rank's unfinished operation in one group.
pub(super) struct Wait<'a> {
    pub dump: &'a GroupDump,
    pub operation: &'a OperationDump,
    /// The ranks whose matching call is missing. It is never empty.
    pub on: BTreeSet<usize>,
}

impl Wait<'_> {
    pub fn rank(&self) -> usize {
        self.dump.job_rank()
    }
}

/// A rank that others wait for, and that waits for nobody itself.
pub(super) struct Blocker<'a> {
    /// The group in which its call is missing.
    pub group: &'a str,
    /// All of its dumps.
    pub dumps: Vec<&'a GroupDump>,
}

pub(super) struct WaitGraph<'a> {
    /// The waits that the search went through.
    pub waits: Vec<Wait<'a>>,
    /// Other waits in the diagnosed group, which the same ranks hold up.
    pub also_waiting: Vec<Wait<'a>>,
    /// By rank. It is empty if the waits form a cycle.
    pub blockers: BTreeMap<usize, Blocker<'a>>,
}

/// Which of a rank's calls count as made.
#[derive(Clone, Copy, PartialEq)]
enum Counting {
    AllCalls,
    /// A call that is queued on a device behind another unfinished one has not started, so it does
    /// not count.
    OnlyStartedCalls,
}

impl<'a> WaitGraph<'a> {
    /// Returns `None` if no rank of the group is waiting for another.
    pub fn search(evidence: &Evidence<'a>) -> Option<Self> {
        // A call that was never made is the likelier explanation, so the devices' queues come second.
        Search::new(evidence, Counting::AllCalls)
            .run()
            .or_else(|| Search::new(evidence, Counting::OnlyStartedCalls).run())
    }

    /// The waits that are part of a cycle, without those that are merely stuck behind one.
    pub fn cycle(&self) -> Vec<&Wait<'a>> {
        let mut waits: Vec<_> = self.waits.iter().collect();
        loop {
            let awaited: BTreeSet<_> = waits.iter().flat_map(|wait| &wait.on).collect();
            let count_before = waits.len();
            waits.retain(|wait| awaited.contains(&wait.rank()));
            if waits.len() == count_before {
                return waits;
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CollectiveId<'a> {
    group: &'a str,
    number: u64,
}

struct Search<'e, 'a> {
    evidence: &'e Evidence<'a>,
    counting: Counting,
    dumps_by_rank: HashMap<usize, Vec<&'a GroupDump>>,
    /// The ranks that have yet to make each collective. All who wait in it need the same answer.
    missing_from: HashMap<CollectiveId<'a>, Vec<usize>>,
}

impl<'e, 'a> Search<'e, 'a> {
    fn new(evidence: &'e Evidence<'a>, counting: Counting) -> Self {
        let mut dumps_by_rank: HashMap<_, Vec<_>> = HashMap::new();
        for dump in evidence.dumps {
            dumps_by_rank.entry(dump.job_rank()).or_default().push(dump);
        }
        Self { evidence, counting, dumps_by_rank, missing_from: HashMap::new() }
    }

    fn run(mut self) -> Option<WaitGraph<'a>> {
        let evidence = self.evidence;
        let mut unvisited: Vec<_> =
            evidence.group_dumps().filter_map(|dump| self.wait_in(dump)).collect();

        // Start from the rank that complained. The group's other waits may be brief and unrelated.
        let start = evidence.waiting_rank.or(evidence.primary_failure().map(|first| first.rank));
        let mut waits: Vec<_> =
            unvisited.extract_if(.., |wait| Some(wait.rank()) == start).collect();
        if waits.is_empty() {
            waits.append(&mut unvisited);
        }
        if waits.is_empty() {
            return None;
        }

        // The search is breadth first, and `waits` is its queue.
        let mut blockers = BTreeMap::new();
        let mut visited = BTreeSet::new();
        let mut next = 0;
        while let Some(wait) = waits.get(next) {
            let group = wait.dump.group.as_str();
            for rank in wait.on.clone() {
                let is_new = visited.insert(rank);
                if !is_new {
                    continue;
                }
                waits.extend(self.waits_in_other_groups(rank, group));
                waits.extend(unvisited.extract_if(.., |wait| wait.rank() == rank));
                if waits.iter().all(|wait| wait.rank() != rank) {
                    blockers.insert(rank, Blocker { group, dumps: self.dumps_of(rank).to_vec() });
                }
            }
            next += 1;
        }
        unvisited.retain(|wait| wait.on.is_subset(&visited));
        Some(WaitGraph { waits, also_waiting: unvisited, blockers })
    }

    fn dumps_of(&self, rank: usize) -> &[&'a GroupDump] {
        self.dumps_by_rank.get(&rank).map_or(&[], Vec::as_slice)
    }

    /// What keeps `rank` from making its call in `needed_in`, outside the diagnosed group.
    fn waits_in_other_groups(&mut self, rank: usize, needed_in: &str) -> Vec<Wait<'a>> {
        let mut dumps = self.dumps_of(rank).to_vec();
        // A rank that has left that group will never make the call, whatever it is doing now.
        let has_left = |dump: &&'a GroupDump| dump.is_closed && self.unfinished(dump).is_none();
        if dumps.iter().any(|dump| dump.group == needed_in && has_left(dump)) {
            return Vec::new();
        }
        dumps.retain(|dump| dump.group != self.evidence.group);
        dumps.into_iter().filter_map(|dump| self.wait_in(dump)).collect()
    }

    /// The oldest operation that has not completed.
    fn unfinished(&self, dump: &'a GroupDump) -> Option<&'a OperationDump> {
        // Nobody is waiting any longer in a group that has failed for an unrelated reason.
        if dump.group != self.evidence.group && dump.failure.is_some() && !dump.is_stalled {
            return None;
        }
        dump.operations.iter().find(|operation| operation.state != OperationState::Completed)
    }

    fn wait_in(&mut self, dump: &'a GroupDump) -> Option<Wait<'a>> {
        let operation = self.unfinished(dump)?;
        let needed_calls = match operation.position() {
            Some(position) => vec![position],
            // A batch or a destroy waits for every call that the peers have yet to match.
            None => dump
                .channels
                .iter()
                .map(|calls| Position { channel: calls.channel, number: calls.count })
                .collect(),
        };
        let mut on = BTreeSet::new();
        for needed in needed_calls {
            match needed.channel.peer() {
                Some(peer) => {
                    if let Some(&rank) = dump.members.get(peer)
                        && self.lacks_match(rank, dump, needed)
                    {
                        on.insert(rank);
                    }
                }
                None => on.extend(self.missing_from_collective(dump, needed)),
            }
        }
        on.remove(&dump.job_rank());
        if on.is_empty() { None } else { Some(Wait { dump, operation, on }) }
    }

    fn missing_from_collective(&mut self, waiter: &'a GroupDump, needed: Position) -> &[usize] {
        let id = CollectiveId { group: &waiter.group, number: needed.number };
        if !self.missing_from.contains_key(&id) {
            let members = waiter.members.iter().copied();
            let missing = members.filter(|&rank| self.lacks_match(rank, waiter, needed)).collect();
            self.missing_from.insert(id, missing);
        }
        &self.missing_from[&id]
    }

    /// Whether `rank` has yet to make the call that matches the waiter's call at `needed`.
    fn lacks_match(&self, rank: usize, waiter: &GroupDump, needed: Position) -> bool {
        self.calls_made(rank, &waiter.group, needed.channel.other_end(waiter.rank)) < needed.number
    }

    fn calls_made(&self, rank: usize, group: &str, channel: Channel) -> u64 {
        let dumps = self.dumps_of(rank);
        let Some(dump) = dumps.iter().find(|dump| dump.group == group) else { return 0 };
        if self.counting == Counting::OnlyStartedCalls {
            // The device runs the operations of a rank's groups in turn, so only the oldest runs.
            let unfinished = dumps.iter().filter_map(|dump| self.unfinished(dump));
            let running_since = unfinished.map(|operation| operation.started_ns).min();
            for operation in &dump.operations {
                let is_queued = operation.state != OperationState::Completed
                    && running_since < Some(operation.started_ns);
                if is_queued
                    && let Some(position) = operation.position()
                    && position.channel == channel
                {
                    return position.number.saturating_sub(1);
                }
            }
        }
        dump.channel(channel).map_or(0, |calls| calls.count)
    }
}
