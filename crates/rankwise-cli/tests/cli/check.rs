//! `rankwise check`: its output and exit status. `plugins.rs` has what it catches.

use crate::rankwise;

#[test]
fn json_has_a_line_for_each_case_and_ends_with_the_totals() {
    let output = rankwise("check link --ranks 2 --json", &[]);
    assert_eq!(output.code, Some(0), "{}", output.stderr);
    let [passed, skipped, totals] = &output.json()[..] else { panic!("{}", output.stdout) };
    assert_eq!(
        (&passed["result"], &skipped["reason"]),
        (&"passed".into(), &"it needs 3 ranks".into())
    );
    assert_eq!(
        ["passed", "failed", "skipped"].map(|key| totals[key].as_u64()),
        [1, 0, 1].map(Some)
    );
}

#[test]
fn a_run_of_no_cases_fails() {
    let output = rankwise("check nothing", &[]);
    assert_eq!(output.code, Some(1));
    assert!(output.stderr.contains("no case ran"), "{}", output.stderr);
}

#[test]
fn a_case_that_is_left_out_shows_as_skipped() {
    let output = rankwise("check mismatch/ --skip transfer --skip destroy --ranks 2", &[]);
    assert_eq!(output.code, Some(0), "{}", output.stderr);
    assert!(output.stdout.contains("skipped mismatch/transfer: it was left out on request"));
    assert!(output.stdout.ends_with("2 passed, 0 failed, 2 skipped\n"), "{}", output.stdout);
}

/// `tests/host` runs the suite's other cases on `tcp`, but cannot run these.
#[test]
fn tcp_passes_the_cases_that_kill_a_process() {
    let output = rankwise("check kill/ --backend tcp --ranks 3", &[]);
    assert!(output.stdout.ends_with("4 passed, 0 failed, 0 skipped\n"), "{}", output.stdout);
}
