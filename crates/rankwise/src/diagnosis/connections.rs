//! Weighs the ranks' reports of broken connections.
//!
//! One end of a connection cannot tell whose fault a break is: a rank that is cut off accuses healthy peers.
//! The store shows more. An accused rank that answers through it is alive, so the network has failed. One
//! that is silent there too has died.

use std::collections::BTreeSet;

use rankwise_backend::{Error, ErrorKind, RankList};

use super::{Evidence, RankDump};
use crate::record::OwnFailure;

/// An error lists this many reports at most, which keeps it readable in a large job.
const MAX_LISTED_REPORTS: usize = 8;

/// What the reports of broken connections add up to.
pub(super) struct BrokenConnection {
    pub error: Error,
    /// The rank whose own network has failed, if the evidence singles one out.
    pub cut_off: Option<usize>,
}

/// One rank's own error about its connections.
struct Report<'a> {
    dump: &'a RankDump<'a>,
    reporter: usize,
    /// The other members that it names, in ascending order.
    accused: Vec<usize>,
    failure: &'a OwnFailure,
}

impl Report<'_> {
    fn kind(&self) -> ErrorKind {
        self.failure.error.kind()
    }

    /// While a group forms, the members copy the first error of any of them. So such a report may not be
    /// the reporter's own.
    fn is_from_forming(&self) -> bool {
        self.dump.operations.is_empty()
    }
}

/// Whether a backend may report a broken connection with this kind of error.
pub(crate) fn may_be_broken_connection(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Unreachable | ErrorKind::PeerLost | ErrorKind::Backend)
}

/// What can be said of `reporter`'s error without the other ranks' reports: either end may be at fault.
pub(crate) fn unweighed(error: &Error, reporter: usize) -> Error {
    if error.kind() != ErrorKind::Unreachable || error.ranks().is_empty() {
        return error.clone();
    }
    error.clone().with_ranks(error.ranks().iter().copied().chain([reporter]))
}

/// The reports, earliest first.
fn reports<'a>(evidence: &'a Evidence<'a>) -> Vec<Report<'a>> {
    let mut reports = Vec::new();
    for dump in evidence.group_dumps() {
        let Some(failure) = &dump.own_failure else { continue };
        if failure.is_cause || !may_be_broken_connection(failure.error.kind()) {
            continue;
        }
        let reporter = dump.job_rank();
        let mut accused = failure.error.to_error().ranks().to_vec();
        accused.retain(|rank| *rank != reporter && dump.members.contains(rank));
        reports.push(Report { dump, reporter, accused, failure });
    }
    reports.sort_by_key(|report| report.failure.unix_ns);
    reports
}

/// The ranks that a backend has lost, and that have not answered through the store either.
///
/// Silence alone is not enough, since a rank may be merely slow.
pub(super) fn vanished_ranks(evidence: &Evidence<'_>) -> Vec<usize> {
    // A rank that leaves after another failure closes its connections, and passes that failure's blame on.
    let has_left_after_failure = |dump: &RankDump<'_>| dump.is_closed && dump.left_after.is_some();
    if evidence.group_dumps().any(has_left_after_failure) {
        return Vec::new();
    }
    let is_silent = |rank: &usize| !evidence.heard_from.contains(rank);
    let mut reports = reports(evidence);
    reports.retain(|report| !report.is_from_forming());
    let mut vanished = BTreeSet::new();
    for report in &reports {
        // A reporter that has also lost a living rank may itself be the one that is cut off.
        if report.accused.iter().all(is_silent) {
            vanished.extend(&report.accused);
        }
    }
    // NCCL does not say which peer it has lost. If only one can be meant, that is as good.
    if let Some(first) = reports.first()
        && reports.iter().all(|report| report.accused.is_empty())
        && first.kind() == ErrorKind::PeerLost
        && evidence.primary_failure().is_some_and(|primary| primary.rank == first.reporter)
        && !evidence.group_dumps().any(|dump| dump.is_closed)
        && let [only] = Vec::from_iter(first.dump.members.iter().copied().filter(is_silent))[..]
    {
        vanished.insert(only);
    }
    vanished.into_iter().collect()
}

/// Weighs the `Unreachable` reports. Each names all members that its reporter could not reach, and so
/// also tells which ones it could.
pub(super) fn weigh_probes(evidence: &Evidence<'_>) -> Option<BrokenConnection> {
    let mut reports = reports(evidence);
    reports.retain(|report| report.kind() == ErrorKind::Unreachable && !report.accused.is_empty());
    let first = reports.first()?;
    if let Some(lost) = loss_of_vanished(evidence, first) {
        return Some(lost);
    }
    if first.is_from_forming() {
        return Some(with_suspects(&reports, first.dump.members.iter().copied().collect()));
    }
    if let Some(rank) = reports.iter().find_map(isolated_rank)
        && reports.iter().all(|report| agrees_on_isolation(report, rank))
        && !has_heard_of_abort(evidence, rank)
    {
        return Some(with_cut_off_rank(&reports, rank));
    }
    Some(with_suspects(&reports, reports.iter().flat_map(suspects_of_probe).collect()))
}

/// The rank that a probe shows alone on its side of a cut, with several on the other side.
fn isolated_rank(report: &Report<'_>) -> Option<usize> {
    let peers = report.dump.members.len().saturating_sub(1);
    match report.accused[..] {
        _ if peers < 2 => None,
        [accused] => Some(accused),
        _ if report.accused.len() == peers => Some(report.reporter),
        _ => None,
    }
}

/// In a large group a backend probes only some members, so the isolated rank may not name them all.
fn agrees_on_isolation(report: &Report<'_>, rank: usize) -> bool {
    report.accused == [rank] || (report.reporter == rank && report.accused.len() > 1)
}

/// If a peer's abort has got through to `rank`, then only some of its connections are broken.
fn has_heard_of_abort(evidence: &Evidence<'_>, rank: usize) -> bool {
    let kind = own_failure_of(evidence, rank).map(|failure| failure.error.kind());
    matches!(kind, Some(ErrorKind::Aborted | ErrorKind::PeerLost))
}

/// The smaller side of the cut, and always the reporter: a member that it does not name may not have been
/// probed.
fn suspects_of_probe(report: &Report<'_>) -> Vec<usize> {
    let mut reached = report.dump.members.to_vec();
    reached.retain(|rank| report.accused.binary_search(rank).is_err());
    match reached.len().cmp(&report.accused.len()) {
        std::cmp::Ordering::Less => reached,
        std::cmp::Ordering::Equal => report.dump.members.to_vec(),
        std::cmp::Ordering::Greater => [&report.accused[..], &[report.reporter]].concat(),
    }
}

/// Weighs the reports of a backend that does not probe, if the primary failure is one that accuses a rank.
pub(super) fn weigh_accusations(evidence: &Evidence<'_>) -> Option<BrokenConnection> {
    let primary = evidence.primary_failure()?.rank;
    let mut reports = reports(evidence);
    reports.retain(|report| !report.accused.is_empty());
    let first = reports.iter().find(|report| report.reporter == primary)?;
    if let Some(lost) = loss_of_vanished(evidence, first) {
        return Some(lost);
    }
    // A rank that has left has closed its connections itself.
    let is_present = |&rank: &usize| evidence.group_dumps().any(|dump| dump.job_rank() == rank);
    if !first.accused.iter().any(is_present) || evidence.group_dumps().any(|dump| dump.is_closed) {
        return None;
    }
    if first.is_from_forming() {
        return Some(with_suspects(&reports, first.dump.members.iter().copied().collect()));
    }
    // A rank that has failed aborts, and its peers then lose it too. So several accusations single a rank
    // out only if it has not failed. For that reason an accused rank is not failed before the diagnosis.
    if let [rank] = first.accused[..]
        && reports.len() > 1
        && reports.iter().all(|report| report.accused == [rank])
        && evidence.group_dumps().any(|dump| dump.job_rank() == rank && dump.failure.is_none())
    {
        return Some(with_cut_off_rank(&reports, rank));
    }
    let ends = first.accused.iter().copied().chain([first.reporter]).collect();
    Some(with_suspects(&reports, ends))
}

fn own_failure_of<'a>(evidence: &'a Evidence<'a>, rank: usize) -> Option<&'a OwnFailure> {
    evidence.group_dumps().find(|dump| dump.job_rank() == rank)?.own_failure.as_ref()
}

fn loss_of_vanished(evidence: &Evidence<'_>, first: &Report<'_>) -> Option<BrokenConnection> {
    let vanished = vanished_ranks(evidence);
    if vanished.is_empty() {
        return None;
    }
    let symptom = first.failure.error.to_error();
    let silence = evidence.text_for_silent_rank;
    let message = format!("{}:\n  {}: {silence}", symptom.message(), RankList(&vanished));
    let error = in_place_of(&symptom, ErrorKind::PeerLost, message).with_ranks(vanished);
    Some(BrokenConnection { error, cut_off: None })
}

fn with_cut_off_rank(reports: &[Report<'_>], rank: usize) -> BrokenConnection {
    let headline = format!("rank {rank} is alive, but cut off from the other ranks");
    BrokenConnection { error: describe(reports, &headline).with_ranks([rank]), cut_off: Some(rank) }
}

fn with_suspects(reports: &[Report<'_>], suspects: BTreeSet<usize>) -> BrokenConnection {
    let headline = "a connection between living ranks is broken, and either end may be at fault";
    BrokenConnection { error: describe(reports, headline).with_ranks(suspects), cut_off: None }
}

/// `reports` must not be empty.
fn describe(reports: &[Report<'_>], headline: &str) -> Error {
    let mut message = format!("{headline}; check the network and its firewalls:");
    for Report { reporter, accused, failure, .. } in reports.iter().take(MAX_LISTED_REPORTS) {
        let symptom = failure.error.to_error();
        let accused = RankList(accused);
        message += &format!("\n  rank {reporter} cannot reach {accused}: {}", symptom.message());
    }
    if reports.len() > MAX_LISTED_REPORTS {
        message += &format!("\n  and {} more reports", reports.len() - MAX_LISTED_REPORTS);
    }
    // A `Backend` error may be about something other than the network, so it keeps its kind.
    let symptom = reports[0].failure.error.to_error();
    let is_backend = symptom.kind() == ErrorKind::Backend;
    let kind = if is_backend { ErrorKind::Backend } else { ErrorKind::Unreachable };
    in_place_of(&symptom, kind, message)
}

fn in_place_of(symptom: &Error, kind: ErrorKind, message: String) -> Error {
    let error = Error::new(kind, message);
    match symptom.vendor_code() {
        Some(code) => error.with_vendor_code(code),
        None => error,
    }
}
