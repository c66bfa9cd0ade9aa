//! Chooses between the possible explanations of a failure.

use rankwise_backend::{Error, ErrorKind};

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
}

/// Diagnoses a running job. `symptom` is the error that started the diagnosis.
pub(crate) fn find_root_cause(evidence: &Evidence<'_>, symptom: Error) -> RootCause {
    let primary = evidence.primary_error().unwrap_or(symptom);
    let mut groups = vec![evidence.group.to_owned()];
    // One end of a link may have failed with its parent group while the other had just connected.
    if let Some(known) = evidence.group_dumps().find_map(|dump| dump.root_cause.as_ref()) {
        return RootCause { error: known.to_error(), groups };
    }
    if evidence.has_known_cause() {
        return RootCause { error: primary, groups };
    }
    if let Some(mismatch) = find_mismatch(evidence) {
        return RootCause { error: mismatch, groups };
    }
    let primary = pass_blame_on(evidence, primary);
    let Some(stall) = find_stall(evidence) else { return RootCause { error: primary, groups } };

    let message = format!("{}{}", primary.message(), stall.details);
    let mut error = if primary.kind() == ErrorKind::Timeout {
        Error::new(ErrorKind::Timeout, message).with_ranks(stall.at_fault)
    } else if !stall.gone.is_empty() {
        // Nothing has timed out, so a rank that is merely late has done nothing wrong.
        Error::new(ErrorKind::PeerLost, message).with_ranks(stall.gone)
    } else {
        return RootCause { error: primary, groups };
    };
    if let Some(code) = primary.vendor_code() {
        error = error.with_vendor_code(code);
    }
    groups.extend(stall.deadlocked_groups);
    RootCause { error, groups }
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
        Some(ErrorKind::Timeout) | None => {
            find_mismatch(&evidence).or_else(|| stall_error(&evidence)).or(recorded)
        }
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
