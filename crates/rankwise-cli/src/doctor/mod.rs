//! `rankwise doctor`: lists the backends, libraries and GPUs that load, and says why the others do not.

mod environment;
mod gpu;
mod probe;
mod report;
mod shadowed;

use std::ffi::OsString;

use rankwise::{AnyBackend, CommBackend, Result};

use self::probe::Probe;
use self::report::Report;
use crate::output::{print_error, print_line, reserve_stdout};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also load this backend, and exit with 1 if that fails
    #[arg(long, value_name = "B")]
    backend: Option<OsString>,
    /// Print one JSON object; what the libraries print goes to stderr
    #[arg(long)]
    json: bool,
    /// Only load this backend, in a process that may crash.
    #[arg(long, hide = true)]
    probe: Option<OsString>,
}

pub fn main(args: &Args) -> Result<bool> {
    if let Some(selection) = &args.probe {
        // The parent only wants to know whether this crashes. It gets any error by loading it itself.
        drop(AnyBackend::open(Some(selection)));
        return Ok(true);
    }
    if args.json {
        reserve_stdout()?;
    }
    // The requested backend is loaded before any other library, as it would be in a job.
    let requested = args.backend.as_deref().map(Probe::run);
    let report = Report::collect(requested);
    if args.json {
        print_line(serde_json::json!(report))?;
    } else {
        print_line(&report)?;
    }
    if let Some(requested) = &report.requested
        && let Some(error) = &requested.error
    {
        print_error(error);
        return Ok(false);
    }
    Ok(true)
}
