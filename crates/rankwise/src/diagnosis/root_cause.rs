//! Chooses between the possible explanations of a failure.

use rankwise_backend::{Error, ErrorKind};

use super::connections::{BrokenConnection, vanished_ranks, weigh_accusations, weigh_probes};
use super::mismatch::find_mismatch;
use super::stall::find_stall;
use super::{Evidence, RankDump};
use crate::record::GroupDump;
use crate::util::error::left_after;

/// The result of diagnosing a failure in a running job.
pub(crate) struct RootCause {
    /// The error that every rank gets.
    pub error: Error,
    /// The groups that it fails: the diagnosed one, and any that are in a deadlock with it.
    pub groups: Vec<String>,
    /// A living rank that the others cannot reach, and that they should go on without.
    pub cut_off: Option<usize>,
    /// The ranks that a backend has lost, and that have not answered either.
    pub vanished: Vec<usize>,
}

impl RootCause {
    fn new(evidence: &Evidence<'_>, error: Error) -> Self {
        Self { error, groups: vec![evidence.group.to_owned()], cut_off: None, vanished: Vec::new() }
    }

    fn of_broken_connection(evidence: &Evidence<'_>, broken: BrokenConnection) -> Self {
        let vanished = vanished_ranks(evidence);
        Self { cut_off: broken.cut_off, vanished, ..Self::new(evidence, broken.error) }
    }
}

/// Diagnoses a running job. `symptom` is the error that started the diagnosis.
pub(crate) fn find_root_cause(evidence: &Evidence<'_>, symptom: Error) -> RootCause {
    let primary = evidence.primary_error().unwrap_or(symptom);
    // One end of a link may have failed with its parent group while the other had just connected.
    if let Some(known) = evidence.group_dumps().find_map(|dump| dump.root_cause.as_ref()) {
        return RootCause::new(evidence, known.to_error());
    }
    if evidence.has_known_cause() {
        return RootCause::new(evidence, primary);
    }
    if let Some(mismatch) = find_mismatch(evidence) {
        return RootCause::new(evidence, mismatch);
    }
    if let Some(broken) = weigh_probes(evidence) {
        return RootCause::of_broken_connection(evidence, broken);
    }
    let primary = pass_blame_on(evidence, primary);
    // Unless something has timed out, a rank that is merely late has done nothing wrong.
    let is_timeout = primary.kind() == ErrorKind::Timeout;
    let Some(stall) = find_stall(evidence).filter(|stall| is_timeout || !stall.gone.is_empty())
    else {
        return match weigh_accusations(evidence) {
            Some(broken) => RootCause::of_broken_connection(evidence, broken),
            None => RootCause {
                vanished: vanished_ranks(evidence),
                ..RootCause::new(evidence, primary)
            },
        };
    };

    let message = format!("{}{}", primary.message(), stall.details);
    let mut error = if is_timeout {
        Error::new(ErrorKind::Timeout, message).with_ranks(stall.at_fault)
    } else {
        Error::new(ErrorKind::PeerLost, message).with_ranks(stall.gone)
    };
    if let Some(code) = primary.vendor_code() {
        error = error.with_vendor_code(code);
    }
    let mut root_cause = RootCause::new(evidence, error);
    root_cause.groups.extend(stall.deadlocked_groups);
    root_cause.vanished = vanished_ranks(evidence);
    root_cause
}

/// A rank that closes a link because of another failure looks aborted or lost to its peer's backend.
fn pass_blame_on(evidence: &Evidence<'_>, error: Error) -> Error {
    let (ErrorKind::Aborted | ErrorKind::PeerLost, &[rank]) = (error.kind(), error.ranks()) else {
        return error;
    };
    let dump = evidence.group_dumps().find(|dump| dump.job_rank() == rank && dump.is_closed);
    match dump.and_then(|dump| dump.left_after.as_ref()) {
        Some(reason) => left_after(rank, &reason.to_error()),
        None => error,
    }
}

/// What went wrong in a group, according to its stored dumps: the first call that the ranks disagree
/// about, who is waiting for whom, or else the failure that they recorded. `None` if they show none
/// of those.
///
/// `dumps` may hold several groups of one job, which shows a deadlock between groups.
pub fn diagnose(group: &str, dumps: &[GroupDump]) -> Option<Error> {
    let dumps = dumps.iter().map(|dump| RankDump::new(dump, &dump.members)).collect();
    let evidence = Evidence::new(group, dumps, "no dump");
    let recorded = evidence.group_dumps().find_map(|dump| dump.root_cause.as_ref());
    let recorded = recorded.map(|error| error.to_error());
    match recorded.as_ref().map(Error::kind) {
        Some(ErrorKind::Mismatch) => find_mismatch(&evidence).or(recorded),
        Some(ErrorKind::Timeout) => {
            find_mismatch(&evidence).or_else(|| stall_error(&evidence)).or(recorded)
        }
        None => find_mismatch(&evidence)
            .or_else(|| weigh_probes(&evidence).map(|broken| broken.error))
            .or_else(|| stall_error(&evidence)),
        // Any other failure stops the ranks wherever they happen to be, so their calls say nothing.
        Some(_) => recorded,
    }
}

fn stall_error(evidence: &Evidence<'_>) -> Option<Error> {
    let stall = find_stall(evidence)?;
    let kind = if stall.gone == stall.at_fault { ErrorKind::PeerLost } else { ErrorKind::Timeout };
    let message = format!("group {:?} is stuck{}", evidence.group, stall.details);
    Some(Error::new(kind, message).with_ranks(stall.at_fault))
}
