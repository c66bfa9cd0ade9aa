//! Carries errors across the ABI, and keeps panics from crossing it.
//!
//! A call that can fail takes a `RankwiseReport`. The callee passes the error's details to the
//! report's `fail`, which copies them into the caller's memory, and then returns the error's kind as
//! its status. [`call_with_report`] is the caller's half, and [`catch_and_report`] the callee's.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use rankwise_util::panic_message;

use super::abi::{RANKWISE_OK, RankwiseBytes, RankwiseError, RankwiseReport, RankwiseStatus};
use super::data::{WithState, read_sized, slice_or_empty};
use crate::{Error, ErrorKind, Result};

/// A report whose state is the last error that the callee passed to it.
type Report = WithState<RankwiseReport, Option<Error>>;

/// Runs `call`, which calls the other side with the given report, and turns its status into a result.
#[inline]
pub(super) fn call_with_report(
    call: impl FnOnce(*mut RankwiseReport) -> RankwiseStatus,
) -> Result<()> {
    let table = RankwiseReport { size: size_of::<RankwiseReport>(), fail: store_error };
    let mut report = Report { table, state: None };
    match call(report.as_mut_ptr()) {
        RANKWISE_OK => Ok(()),
        status => Err(error_for_status(status, report.state)),
    }
}

#[cold]
fn error_for_status(status: RankwiseStatus, reported: Option<Error>) -> Error {
    let kind = ErrorKind::from_code(status);
    match reported {
        Some(error) if error.kind() == kind => error,
        // A reported error of another kind is about an earlier failure, from which the callee
        // recovered.
        _ => Error::new(kind, format!("the plugin returned status {status}, and did not say why")),
    }
}

/// The `fail` callback of a [`Report`].
///
/// # Safety
/// `report` comes from a live [`Report`], and `error` follows the borrow and size rules.
unsafe extern "C" fn store_error(
    report: *mut RankwiseReport,
    error: *const RankwiseError,
) -> RankwiseStatus {
    // SAFETY: the error and what it points to are valid during this call (borrow rule).
    let error = unsafe { import_error(error) };
    let status = error.kind().code();
    // SAFETY: this function is only ever put in a `Report`, so `report` points to one (callback
    // rule). No other thread is using it (thread rule).
    unsafe { *Report::state_of(report) = Some(error) };
    status
}

/// # Safety
/// `raw`, and the pointers in it that are not null, are valid.
unsafe fn import_error(raw: *const RankwiseError) -> Error {
    // SAFETY: the struct starts with its size, and its fields are integers and raw pointers.
    let raw = unsafe { read_sized(raw) };
    // SAFETY: the caller promises that the message is valid.
    let message = unsafe { raw.message.to_string_lossy() };
    // SAFETY: the caller promises that `ranks` is null or has `rank_count` elements.
    let ranks = unsafe { slice_or_empty(raw.ranks, raw.rank_count) };
    let error =
        Error::new(ErrorKind::from_code(raw.kind), message).with_ranks(ranks.iter().copied());
    // SAFETY: the caller promises that `vendor_code` is null or valid.
    match unsafe { raw.vendor_code.as_ref() } {
        Some(&code) => error.with_vendor_code(code),
        None => error,
    }
}

/// Runs `work` on behalf of the other side, and passes its error or panic to `report`.
///
/// # Safety
/// `report` is null, or is the report that the other side passed to the current call.
#[inline]
pub(super) unsafe fn catch_and_report(
    report: *mut RankwiseReport,
    work: impl FnOnce() -> Result<()>,
) -> RankwiseStatus {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return RANKWISE_OK,
        Ok(Err(error)) => error,
        Err(payload) => error_for_panic(payload),
    };
    // SAFETY: the caller promises that `report` is null or belongs to the current call.
    unsafe { report_error(report, &error) }
}

/// Runs `work` on behalf of the other side, in a call that has no way to fail. A panic is logged, and
/// the call then returns the default value.
pub(super) fn catch_and_log<T: Default>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        log_panic(payload);
        T::default()
    })
}

#[cold]
fn log_panic(payload: Box<dyn Any + Send>) {
    let error = error_for_panic(payload);
    tracing::error!("{error}");
}

/// # Safety
/// `report` is null, or is the report that the other side passed to the current call.
#[cold]
unsafe fn report_error(report: *mut RankwiseReport, error: &Error) -> RankwiseStatus {
    if report.is_null() {
        return error.kind().code();
    }
    let vendor_code = error.vendor_code();
    let raw = RankwiseError {
        size: size_of::<RankwiseError>(),
        kind: error.kind().code(),
        message: RankwiseBytes::borrowed(error.message()),
        ranks: error.ranks().as_ptr(),
        rank_count: error.ranks().len(),
        vendor_code: vendor_code.as_ref().map_or(ptr::null(), ptr::from_ref),
    };
    // SAFETY: the report is valid during the current call (borrow rule), and `fail` gets the same
    // pointer (callback rule). `raw` points into `error` and `vendor_code`, which outlive the call.
    unsafe { ((*report).fail)(report, &raw) }
}

#[cold]
fn error_for_panic(payload: Box<dyn Any + Send>) -> Error {
    let message = format!("the backend panicked: {}", panic_message(&*payload));
    // Dropping the payload could panic again, and nothing would catch that.
    std::mem::forget(payload);
    Error::new(ErrorKind::Backend, message)
}
