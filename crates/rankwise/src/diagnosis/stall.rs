//! Turns a [`WaitGraph`] into the ranks at fault, and the lines that explain why.

use std::collections::BTreeSet;

use rankwise_backend::RankList;

use super::wait_graph::{Blocker, Wait, WaitGraph, WaitingCall};
use super::{Evidence, RankDump};
use crate::store::WireError;

/// Why a group makes no progress.
#[derive(Default)]
pub(crate) struct Stall {
    /// Text that goes straight after a headline, with a line for each rank involved.
    pub details: String,
    pub at_fault: Vec<usize>,
    /// The ranks at fault that have left or fallen silent, as opposed to being late.
    pub gone: Vec<usize>,
    /// If the waits form a cycle, the groups that it runs through.
    pub deadlocked_groups: Vec<String>,
}

/// Returns `None` if no rank of the group is waiting for another.
pub(crate) fn find_stall(evidence: &Evidence<'_>) -> Option<Stall> {
    let graph = WaitGraph::search(evidence)?;
    let mut lines = Lines::default();
    for wait in graph.waits.iter().chain(&graph.also_waiting) {
        lines.add(wait.rank(), describe_wait(wait));
    }
    if graph.blockers.is_empty() {
        return Some(deadlock(evidence.group, &graph.cycle(), &lines));
    }
    let mut stall = Stall::default();
    for (&rank, blocker) in &graph.blockers {
        let absence = explain_absence(evidence, rank, blocker);
        lines.add(rank, absence.text);
        if absence.is_gone {
            stall.gone.extend(&absence.at_fault);
        }
        stall.at_fault.extend(absence.at_fault);
    }
    stall.details = format!(":{}", lines.text());
    Some(stall)
}

fn deadlock(diagnosed_group: &str, cycle: &[&Wait<'_>], lines: &Lines) -> Stall {
    let mut details = format!("; these calls wait on each other, in a cycle:{}", lines.text());
    let is_transfer = |wait: &&Wait<'_>| match wait.call {
        WaitingCall::Operation(operation) => operation.transfer.is_some(),
        WaitingCall::Setup(_) => false,
    };
    if cycle.iter().all(is_transfer) {
        details += "\n  transfers run one after another, started ones too; put those that must \
                    progress together in one batch, or use links";
    }
    if let Some(wait) = wait_to_form(diagnosed_group, cycle) {
        // The end of that wait breaks the cycle, so the other groups can go on.
        let at_fault = Vec::from_iter(wait.on.ranks.iter().copied());
        return Stall { details, at_fault, ..Stall::default() };
    }
    let operations = cycle.iter().filter(|wait| !wait.is_setup());
    let groups: BTreeSet<_> = operations.map(|wait| wait.dump.group.clone()).collect();
    Stall {
        details,
        at_fault: cycle.iter().map(|wait| wait.rank()).collect(),
        gone: Vec::new(),
        deadlocked_groups: groups.into_iter().collect(),
    }
}

/// A wait in the cycle for `group` to form, unless that group has an operation in the cycle.
fn wait_to_form<'a>(group: &str, cycle: &[&'a Wait<'a>]) -> Option<&'a Wait<'a>> {
    let in_group: Vec<_> = cycle.iter().copied().filter(|wait| wait.dump.group == group).collect();
    if in_group.iter().all(|wait| wait.is_setup()) { in_group.first().copied() } else { None }
}

fn describe_wait(Wait { dump, call, on }: &Wait<'_>) -> String {
    let operation = match call {
        WaitingCall::Operation(operation) => operation,
        WaitingCall::Setup(setup) => return format!("waiting for {} in {}", on.text, setup.call),
    };
    let place = match operation.collective {
        Some(number) => format!(", operation {number} of"),
        None => " in".to_owned(),
    };
    format!("waiting for {} in {operation}{place} group {:?}", on.text, dump.group)
}

/// What a rank did in place of the call that others are waiting for.
struct Absence {
    text: String,
    is_gone: bool,
    at_fault: Vec<usize>,
}

fn explain_absence(evidence: &Evidence<'_>, rank: usize, blocker: &Blocker<'_>) -> Absence {
    if !evidence.heard_from.contains(&rank) {
        let text = evidence.text_for_silent_rank.to_owned();
        return Absence { text, is_gone: true, at_fault: vec![rank] };
    }
    let dump = blocker.dumps.iter().find(|dump| dump.group == blocker.group);
    let has_left = dump.is_some_and(|dump| dump.is_closed);
    // A rank that stopped because of another failure passes the blame on to that failure's ranks.
    let reason = match dump {
        Some(dump) => dump.left_after.as_ref(),
        None => failure_since_last_call(&blocker.dumps),
    };
    if let Some(reason) = reason {
        let reason = reason.to_error();
        let what = if has_left { "left" } else { "made no call" };
        let text = format!("{what} after this: {}", reason.message().replace('\n', "\n  "));
        let at_fault = if reason.ranks().is_empty() { vec![rank] } else { reason.ranks().into() };
        return Absence { text, is_gone: has_left, at_fault };
    }
    let what = if has_left { "left with no matching call" } else { "no matching call" };
    let text = format!("{what}; {}", describe_last_call(&blocker.dumps));
    Absence { text, is_gone: has_left, at_fault: vec![rank] }
}

/// A failure after which the rank has made no call in any group that still works.
fn failure_since_last_call<'a>(dumps: &[&'a RankDump<'_>]) -> Option<&'a WireError> {
    let mut working = dumps.iter().filter(|dump| dump.root_cause.is_none());
    let first = working.next()?.left_after.as_ref()?;
    working.all(|dump| dump.left_after.is_some()).then_some(first)
}

fn describe_last_call(dumps: &[&RankDump<'_>]) -> String {
    let last = dumps
        .iter()
        .flat_map(|dump| dump.operations.iter().map(|operation| (&dump.group, operation)))
        .filter(|(_, operation)| operation.call != "destroy")
        .max_by_key(|(_, operation)| operation.started_ns);
    match last {
        Some((group, operation)) => format!("the last was {operation} in group {group:?}"),
        None => "there was none before".to_owned(),
    }
}

/// Lines about ranks. Ranks with the same text share one line, which keeps a large job readable.
#[derive(Default)]
struct Lines(Vec<Line>);

struct Line {
    /// In ascending order.
    ranks: Vec<usize>,
    text: String,
}

impl Lines {
    fn add(&mut self, rank: usize, text: String) {
        match self.0.iter_mut().find(|line| line.text == text) {
            Some(line) => {
                line.ranks.insert(line.ranks.partition_point(|&other| other < rank), rank)
            }
            None => self.0.push(Line { ranks: vec![rank], text }),
        }
    }

    fn text(&self) -> String {
        self.0.iter().map(|line| format!("\n  {}: {}", RankList(&line.ranks), line.text)).collect()
    }
}
