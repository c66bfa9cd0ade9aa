//! Carries a [`Deadline`] from the host to the plugin.
//!
//! The plugin's `check` calls back into the host's, so it also sees the group's aborts.

use std::time::Duration;

use super::abi::{RankwiseDeadline, RankwiseReport, RankwiseStatus};
use super::data::WithState;
use super::report::{call_with_report, catch_and_report};
use crate::{Deadline, Result};

/// The value of `timeout_ns` that means "no limit".
const NO_TIMEOUT: u64 = u64::MAX;

pub(super) type ExportedDeadline<'a> = WithState<RankwiseDeadline, &'a Deadline<'a>>;

#[inline]
pub(super) fn export_deadline<'a>(deadline: &'a Deadline<'a>) -> ExportedDeadline<'a> {
    let timeout_ns = match deadline.timeout() {
        Some(timeout) => timeout.as_nanos().try_into().unwrap_or(NO_TIMEOUT),
        None => NO_TIMEOUT,
    };
    let table = RankwiseDeadline { size: size_of::<RankwiseDeadline>(), timeout_ns, check };
    WithState { table, state: deadline }
}

/// # Safety
/// `raw` comes from a live [`ExportedDeadline`], and `report` is null or valid.
unsafe extern "C" fn check(
    raw: *const RankwiseDeadline,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: this function is only ever put in an `ExportedDeadline`, so `raw` points to one
    // (callback rule). The call that was given it has not returned (borrow rule).
    let deadline = unsafe { *ExportedDeadline::state_of(raw) };
    // SAFETY: `report` is the one that the plugin passed to this call.
    unsafe { catch_and_report(report, || deadline.check()) }
}

/// The host's deadline, as the plugin holds it within [`with_imported_deadline`].
struct HostDeadline(*const RankwiseDeadline);

// SAFETY: any thread may call a deadline's `check` (thread rule).
unsafe impl Sync for HostDeadline {}

impl HostDeadline {
    fn check(&self) -> Result<()> {
        // SAFETY: `self` exists only within `with_imported_deadline`, whose caller keeps the pointer
        // valid. `check` gets that same pointer (callback rule).
        call_with_report(|report| unsafe { ((*self.0).check)(self.0, report) })
    }
}

/// Runs `work` with a [`Deadline`] that stands for the host's.
///
/// # Safety
/// `raw` is the host's pointer, and stays valid until this returns.
#[inline]
pub(super) unsafe fn with_imported_deadline<R>(
    raw: *const RankwiseDeadline,
    work: impl FnOnce(&Deadline<'_>) -> R,
) -> R {
    // SAFETY: the caller promises that `raw` is valid.
    let timeout = match unsafe { (*raw).timeout_ns } {
        NO_TIMEOUT => None,
        nanos => Some(Duration::from_nanos(nanos)),
    };
    let host_deadline = HostDeadline(raw);
    let check_host = || host_deadline.check();
    work(&Deadline::new(timeout).or_when(&check_host))
}
