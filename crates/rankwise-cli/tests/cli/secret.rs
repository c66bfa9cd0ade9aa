//! The program with `RANKWISE_SECRET` set.

use std::path::Path;

use crate::{PROGRAM, RunOutput, rankwise_with};

fn with_a_secret(flags: &str, rest: &[&str]) -> RunOutput {
    let variables =
        [("RANKWISE_SECRET", Path::new("swordfish")), ("RANKWISE_LOG", Path::new("trace"))];
    let output = rankwise_with(&variables, flags, rest);
    assert!(!output.stdout.contains("swordfish") && !output.stderr.contains("swordfish"));
    output
}

#[test]
fn jobs_run_and_nothing_shows_the_secret() {
    for flags in ["check --ranks 2 --backend tcp kill", "doctor", "doctor --json"] {
        let output = with_a_secret(flags, &[]);
        assert_eq!(output.code, Some(0), "{flags}: {}{}", output.stdout, output.stderr);
        assert!(!output.stdout.contains("means nothing"), "{}", output.stdout);
    }
}

#[test]
fn the_launchers_store_refuses_a_rank_without_the_secret() {
    let rank = ["env", "-u", "RANKWISE_SECRET", PROGRAM, "bench", "barrier"];
    let output = with_a_secret("run --ranks 2 --", &rank);
    assert!(output.stderr.contains("asks for the job's secret"), "{}", output.stderr);
    assert_ne!(output.code, Some(0));
}
