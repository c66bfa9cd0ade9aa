//! The flags, variables and functions of the second release that start and check jobs.

use std::time::Duration;

use rankwise::{AnyBackend, CommBackend, Tcp};
use rankwise_conformance::Suite;
use rankwise_launch::Job;

use crate::{last_line, rankwise, stdout};

/// It fails with status 7 at first, and succeeds as a newcomer.
const SCRIPT: &str =
    r#"echo "newcomer=$RANKWISE_NEWCOMER"; [ "$RANKWISE_NEWCOMER" = 1 ] || exit 7"#;

#[test]
fn run_takes_its_flags() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = rankwise();
    run.args(["run", "--ranks", "1", "--pass-exit-code", "--grace", "5s", "--tag-output"]);
    run.args(["--hint", "tcp:interface=lo", "--log-dir"]).arg(folder.path());
    assert_eq!(stdout(run.args(["--", "sh", "-c", SCRIPT]), 7), "[rank 0] newcomer=\n");
    assert!(
        std::fs::read_to_string(folder.path().join("rank-0.log")).unwrap().contains("newcomer")
    );

    let mut run = rankwise();
    let script = format!(
        r#"if [ "$RANK" = 0 ]; then until [ -e done ]; do sleep 0.05; done; else {SCRIPT}; touch done; fi"#
    );
    run.current_dir(folder.path()).args(["run", "--ranks", "2", "--respawn", "1"]);
    // No group takes the newcomer in, so the first failure still counts.
    assert!(stdout(run.args(["--", "sh", "-c", &script]), 1).contains("newcomer=1"));
}

#[test]
fn check_and_bench_take_their_flags() {
    let mut check = rankwise();
    check.args(["check", "all_reduce", "--ranks", "2", "--backend", "tcp", "--json"]);
    check.args(["--skip", "started", "--tolerance", "1%", "--hint", "interface=lo"]);
    let totals = last_line(&stdout(&mut check, 0));
    assert!(totals["failed"] == 0 && totals["skipped"].as_u64() > Some(0), "{totals}");

    let mut bench = rankwise();
    bench.args(["bench", "all_reduce", "--ranks", "2", "-b", "4K", "-e", "4K", "--json"]);
    bench.args(["-m", "2", "-R", "1", "--started"]).env("RANKWISE_HINTS", "tcp:interface=lo");
    let row = last_line(&stdout(&mut bench, 0));
    assert!(row["calls_per_launch"] == 2 && row["registered"] == true, "{row}");
    assert!(row["started"] == true && row["wrong"] == 0, "{row}");
}

#[test]
fn a_program_starts_a_job_and_runs_the_suite() -> rankwise::Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::new("sh", ["-c", SCRIPT], 1).respawn(0).grace(Duration::from_secs(5));
    assert_eq!(job.tag_output(true).log_dir(folder.path()).run()?.exit_code(), 7);

    let suite = Suite::new(Tcp::open(None)?).only("all_reduce").skip("started");
    assert!(suite.tolerance(0.01).hint("interface", "lo").run_threads(2)?.is_success());
    Ok(())
}

/// These need a GPU or a program of their own, so they are only compiled.
#[expect(dead_code)]
fn other_calls(group: &rankwise::ProcessGroup, backend: &AnyBackend) -> rankwise::Result<()> {
    let _: Option<rankwise_launch::Outcome> = rankwise_launch::run_as_ranks(2, |job| job)?;
    #[cfg(feature = "cuda")]
    let _: rankwise::Device = rankwise::Device::cuda_for_rank()?;
    let device = rankwise::Device::for_rank(backend)?;
    // SAFETY: `device` owns the stream, and outlives the link.
    let on_stream = unsafe { device.with_raw_stream(device.stream()) };
    group.link_on_device(1, &on_stream, backend)?.synchronize()
}
