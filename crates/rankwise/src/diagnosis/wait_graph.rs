//! Works out who is waiting for whom.
//!
//! A rank waits for the peers that have not made the call that matches its oldest unfinished one. The
//! search starts at the stuck rank and follows those waits, also into other groups. It ends at ranks
//! that wait for nobody, or finds none because the waits form a cycle.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use rankwise_backend::RankList;

use super::{Evidence, RankDump};
use crate::record::{Channel, OperationDump, OperationState, Position, SetupWaitDump};

/// One rank's unfinished call in one group.
pub(super) struct Wait<'a> {
    pub dump: &'a RankDump<'a>,
    pub call: WaitingCall<'a>,
    /// It is never empty. All who wait in one collective share it, or memory would grow with ranks squared.
    pub on: Rc<MissingRanks>,
}

pub(super) enum WaitingCall<'a> {
    Operation(&'a OperationDump),
    Setup(&'a SetupWaitDump),
}

/// The ranks whose matching call is missing.
pub(super) struct MissingRanks {
    pub ranks: BTreeSet<usize>,
    /// Such as `ranks 1-3`.
    pub text: String,
}

impl MissingRanks {
    fn new(ranks: BTreeSet<usize>) -> Rc<Self> {
        let text = RankList(&Vec::from_iter(ranks.iter().copied())).to_string();
        Rc::new(Self { ranks, text })
    }
}

impl Wait<'_> {
    pub fn rank(&self) -> usize {
        self.dump.job_rank()
    }

    pub fn is_setup(&self) -> bool {
        matches!(self.call, WaitingCall::Setup(_))
    }
}

/// A rank that others wait for, and that waits for nobody itself.
pub(super) struct Blocker<'a> {
    /// The group in which its call is missing.
    pub group: &'a str,
    /// All of its dumps.
    pub dumps: Vec<&'a RankDump<'a>>,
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
    pub fn search(evidence: &'a Evidence<'a>) -> Option<Self> {
        // A call that was never made is the likelier explanation, so the devices' queues come second.
        Search::new(evidence, Counting::AllCalls)
            .run()
            .or_else(|| Search::new(evidence, Counting::OnlyStartedCalls).run())
    }

    /// The waits that are part of a cycle, without those that are merely stuck behind one.
    pub fn cycle(&self) -> Vec<&Wait<'a>> {
        let mut waits: Vec<_> = self.waits.iter().collect();
        loop {
            let mut seen = HashSet::new();
            let distinct = waits.iter().filter(|wait| seen.insert(Rc::as_ptr(&wait.on)));
            let awaited: BTreeSet<_> = distinct.flat_map(|wait| &wait.on.ranks).collect();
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

struct Search<'a> {
    evidence: &'a Evidence<'a>,
    counting: Counting,
    dumps_by_rank: HashMap<usize, Vec<&'a RankDump<'a>>>,
    /// The ranks that have yet to make each collective. All who wait in it need the same answer.
    missing_from: HashMap<CollectiveId<'a>, Rc<MissingRanks>>,
}

impl<'a> Search<'a> {
    fn new(evidence: &'a Evidence<'a>, counting: Counting) -> Self {
        let mut dumps_by_rank: HashMap<_, Vec<_>> = HashMap::new();
        for dump in &evidence.dumps {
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
        let mut followed = HashSet::new();
        let mut next = 0;
        while let Some(wait) = waits.get(next) {
            next += 1;
            let group = wait.dump.group.as_str();
            let on = Rc::clone(&wait.on);
            if !followed.insert(Rc::as_ptr(&on)) {
                continue;
            }
            for &rank in &on.ranks {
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
        }
        // In a large group, a rank may be in a setup wait for a while before it finds who is missing.
        let is_in_setup =
            |blocker: &Blocker<'_>| blocker.dumps.iter().any(|dump| dump.setup_wait.is_some());
        if !blockers.values().all(is_in_setup) {
            blockers.retain(|_, blocker| !is_in_setup(blocker));
        }
        unvisited.retain(|wait| {
            followed.contains(&Rc::as_ptr(&wait.on)) || wait.on.ranks.is_subset(&visited)
        });
        Some(WaitGraph { waits, also_waiting: unvisited, blockers })
    }

    fn dumps_of(&self, rank: usize) -> &[&'a RankDump<'a>] {
        self.dumps_by_rank.get(&rank).map_or(&[], Vec::as_slice)
    }

    /// What keeps `rank` from making its call in `needed_in`, outside the diagnosed group.
    fn waits_in_other_groups(&mut self, rank: usize, needed_in: &str) -> Vec<Wait<'a>> {
        let mut dumps = self.dumps_of(rank).to_vec();
        // A rank that has left that group will never make the call, whatever it is doing now.
        let has_left = |dump: &&'a RankDump<'a>| dump.is_closed && self.unfinished(dump).is_none();
        if dumps.iter().any(|dump| dump.group == needed_in && has_left(dump)) {
            return Vec::new();
        }
        dumps.retain(|dump| dump.group != self.evidence.group);
        dumps.into_iter().filter_map(|dump| self.wait_in(dump)).collect()
    }

    /// The oldest operation that has not completed.
    fn unfinished(&self, dump: &'a RankDump<'a>) -> Option<&'a OperationDump> {
        // Nobody is waiting any longer in a group that has failed for an unrelated reason.
        if dump.group != self.evidence.group && dump.failure.is_some() && !dump.is_stalled {
            return None;
        }
        dump.operations.iter().find(|operation| operation.state != OperationState::Completed)
    }

    fn wait_in(&mut self, dump: &'a RankDump<'a>) -> Option<Wait<'a>> {
        if let Some(wait) = self.wait_in_operation(dump) {
            return Some(wait);
        }
        let setup = dump.setup_wait.as_ref().filter(|setup| !setup.missing.is_empty())?;
        let on = MissingRanks::new(setup.missing.iter().copied().collect());
        Some(Wait { dump, call: WaitingCall::Setup(setup), on })
    }

    fn wait_in_operation(&mut self, dump: &'a RankDump<'a>) -> Option<Wait<'a>> {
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
        let mut peers = BTreeSet::new();
        let mut from_collective = None;
        for needed in needed_calls {
            match needed.channel.peer() {
                Some(peer) => {
                    if let Some(&rank) = dump.members.get(peer)
                        && self.lacks_match(rank, dump, needed)
                    {
                        peers.insert(rank);
                    }
                }
                None => from_collective = Some(self.missing_from_collective(dump, needed)),
            }
        }
        let own_rank = dump.job_rank();
        let on = match from_collective {
            Some(shared) if peers.is_subset(&shared.ranks) && !shared.ranks.contains(&own_rank) => {
                shared
            }
            from_collective => {
                peers.extend(from_collective.iter().flat_map(|shared| &shared.ranks));
                peers.remove(&own_rank);
                MissingRanks::new(peers)
            }
        };
        let call = WaitingCall::Operation(operation);
        if on.ranks.is_empty() { None } else { Some(Wait { dump, call, on }) }
    }

    fn missing_from_collective(
        &mut self,
        waiter: &'a RankDump<'a>,
        needed: Position,
    ) -> Rc<MissingRanks> {
        let id = CollectiveId { group: &waiter.group, number: needed.number };
        if !self.missing_from.contains_key(&id) {
            let members = waiter.members.iter().copied();
            let missing = members.filter(|&rank| self.lacks_match(rank, waiter, needed)).collect();
            self.missing_from.insert(id, MissingRanks::new(missing));
        }
        Rc::clone(&self.missing_from[&id])
    }

    /// Whether `rank` has yet to make the call that matches the waiter's call at `needed`.
    fn lacks_match(&self, rank: usize, waiter: &RankDump<'_>, needed: Position) -> bool {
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
