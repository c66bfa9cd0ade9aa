//! `rankwise check`: runs the conformance suite on a backend.

use std::ffi::OsString;
use std::time::Duration;

use rankwise::{AnyBackend, CommBackend, Error, Result, Store};
use rankwise_conformance::workload::check_tolerance;
use rankwise_conformance::{CaseReport, Report, Suite, Verdict, run_child};
use rankwise_store::__private::parse_duration;
use serde_json::json;

use crate::job::{self, RankContext};
use crate::output::{print_error, print_line};

/// How long the rank that hosts the store waits for the others to finish with it. They have only one
/// read left, so a rank that takes longer has died.
const STORE_RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only the cases whose names contain this
    #[arg(value_name = "FILTER")]
    filter: Option<String>,
    /// Skip the cases whose names contain this; repeatable
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// How long a case may take before it counts as hung
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    timeout: Duration,
    /// For a lossy backend: the error that a floating-point reduction may have, such as 0.01 or 1%,
    /// relative to the larger of the exact result and the largest input
    #[arg(long, value_name = "FRACTION", default_value = "0", value_parser = parse_tolerance)]
    #[arg(allow_negative_numbers = true)]
    tolerance: f64,
    /// This process is a rank's child, which the suite may kill or freeze.
    #[arg(long, hide = true)]
    as_child: bool,
    #[command(flatten)]
    job: job::Args,
}

fn parse_tolerance(text: &str) -> Result<f64, String> {
    let fraction = match text.trim().strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.trim().parse(),
    };
    let fraction = fraction.map_err(|_| "expected a fraction such as 0.01, 1e-2 or 1%")?;
    check_tolerance(fraction).map_err(|error| error.message().to_owned())?;
    Ok(fraction)
}

pub fn main(args: &Args, as_rank: bool) -> Result<bool> {
    if args.as_child {
        run_child(|| AnyBackend::open(args.job.backend.as_deref()))?;
        return Ok(true);
    }
    args.job.run(as_rank, |_| Ok(()), |rank| check(args, rank, as_rank))
}

fn check(args: &Args, context: RankContext, as_rank: bool) -> Result<bool> {
    let RankContext { env, backend, device, hints } = context;
    let info = backend.info();
    let is_rank_zero = env.rank() == 0;
    let filter = args.filter.as_deref().unwrap_or_default().trim();
    let mut suite =
        Suite::new(backend).timeout(args.timeout).tolerance(args.tolerance).only(filter);
    let program =
        std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
    suite = suite.child_command(program, child_args(args));
    for text in &args.skip {
        suite = suite.skip(text.trim());
    }
    for (name, value) in hints {
        suite = suite.hint(name, value);
    }
    let store = env.store(args.timeout)?;
    if is_rank_zero && !args.job.json {
        print_line(format_args!("checking {info} with {} ranks on {}", env.size(), device.id()))?;
    }
    let report = suite.run_rank(env.rank(), env.size(), store.clone(), device, |case| {
        if is_rank_zero {
            // If stdout is closed, printing the totals fails too, and reports it.
            let _ = if args.job.json { print_line(to_json(case)) } else { print_line(case) };
        }
    })?;
    release_store(&*store, env.size())?;

    if !is_rank_zero {
        // Under `--ranks`, only rank 0 exits with a failure. The launcher reports the first rank to
        // fail, which would otherwise look like the rank at fault.
        return Ok(as_rank || report.is_success());
    }
    print_hints(&report, filter, env.size());
    if args.job.json {
        print_line(json!({
            "backend": info.name,
            "ranks": env.size(),
            "passed": report.passed(),
            "failed": report.failed(),
            "skipped": report.skipped(),
            "tolerance": args.tolerance,
        }))?;
    } else if args.tolerance > 0.0 {
        print_line(format_args!("{}, with a tolerance of {}", report.summary(), args.tolerance))?;
    } else {
        print_line(report.summary())?;
    }
    Ok(report.is_success())
}

/// A child gets everything but the backend from its rank.
fn child_args(args: &Args) -> Vec<OsString> {
    let mut child_args = vec!["check".into(), "--as-child".into()];
    if let Some(backend) = &args.job.backend {
        let mut flag = OsString::from("--backend=");
        flag.push(backend);
        child_args.push(flag);
    }
    child_args
}

/// Keeps the rank that hosts the store from exiting while another rank is still reading from it.
fn release_store(store: &dyn Store, ranks: usize) -> Result<()> {
    let finished = store.add("check/left", 1)?;
    // The counter is not reset between runs that share a store.
    let is_last = finished % ranks as i64 == 0;
    if is_last {
        // The host may exit as soon as it sees this key, before it has sent the reply.
        let _ = store.set("check/left/all", b"1");
    } else if store.is_served_by_this_process() {
        store.wait("check/left/all", STORE_RELEASE_TIMEOUT)?;
    }
    Ok(())
}

fn print_hints(report: &Report, filter: &str, ranks: usize) {
    if report.passed() + report.failed() == 0 {
        print_error(format_args!("no case ran, which is a failure (the filter is {filter:?})"));
    }
    if ranks == 1 && report.skipped() > 0 {
        print_error("there is only one rank; add --ranks 3 to run the cases that were skipped");
    }
}

fn to_json(case: &CaseReport) -> serde_json::Value {
    let (result, reason) = match &case.verdict {
        Verdict::Passed => ("passed", None),
        Verdict::Skipped(reason) => ("skipped", Some(reason.clone())),
        Verdict::Failed(reason) => ("failed", Some(reason.clone())),
        other => ("failed", Some(format!("{other:?}"))),
    };
    json!({ "case": case.name, "result": result, "reason": reason })
}
