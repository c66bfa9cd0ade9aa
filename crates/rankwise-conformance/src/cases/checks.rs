//! Comparisons of a buffer with what it should hold, shared by all cases.

use std::fmt::Debug;

use rankwise::{DeviceBuffer, Element, ErrorKind, ProcessGroup};

use crate::failure::{CaseResult, Failure, ensure};
use crate::workload::{Trial, Workload};

/// Runs `workload` as a blocking call, and checks the result, or that it is refused if the backend lacks it.
pub fn run_and_check(group: &ProcessGroup, workload: Workload) -> CaseResult {
    let mut trial = workload.prepare(group)?;
    let result = trial.call(group);
    if workload.is_refused_by(group.backend_info()) {
        let kind = result.map_err(|error| error.kind());
        ensure!(
            kind == Err(ErrorKind::Unsupported),
            "{workload}: it is not listed, but gave {kind:?}"
        );
        return Ok(group.check()?);
    }
    result?;
    check_trial(group, workload, &trial)
}

/// Checks that the call has produced the right output, and has left its input alone.
pub fn check_trial(group: &ProcessGroup, workload: Workload, trial: &Trial) -> CaseResult {
    let [wrong_outputs, changed_inputs] = trial.wrong(group)?;
    if let Some(&index) = wrong_outputs.first() {
        return Err(Failure::Assertion(format!(
            "{workload}: {} elements are wrong, first at index {index}, which holds {}",
            wrong_outputs.len(),
            trial.describe_mismatch(index)?
        )));
    }
    if let Some(index) = changed_inputs.first() {
        let message = format!("{workload}: the input was changed at index {index}");
        return Err(Failure::Assertion(message));
    }
    Ok(())
}

/// Checks that `buffer` holds `expected`. `what` names the buffer in the failure.
pub fn check_buffer<T: Element + PartialEq + Debug>(
    what: &str,
    buffer: &DeviceBuffer,
    expected: &[T],
) -> CaseResult {
    let actual = buffer.to_vec::<T>()?;
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        ensure!(
            actual == expected,
            "{what}: wrong data; index {index} holds {actual:?}, not {expected:?}"
        );
    }
    Ok(())
}
