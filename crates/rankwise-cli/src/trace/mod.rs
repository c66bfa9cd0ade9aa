//! `rankwise trace`: reads the ranks' flight-recorder dumps, and finds where their calls diverge.

mod folder;
mod perfetto;
mod report;
mod straggler;

use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;

use rankwise::{Error, Result};

use self::folder::DumpFolder;
use self::report::Report;
use crate::output::print_line;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that RANKWISE_DUMP_DIR named
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Also write a timeline with a track for each rank, for ui.perfetto.dev
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<bool> {
    let DumpFolder { dumps, skipped } = DumpFolder::read(&args.folder)?;
    let report = Report::new(&dumps, skipped);
    if args.json {
        print_line(serde_json::json!(report))?;
    } else {
        print_line(&report)?;
    }
    if let Some(file) = &args.perfetto {
        File::create(file)
            .and_then(|out| perfetto::write_timeline(&dumps, BufWriter::new(out)))
            .map_err(|cause| Error::system(format_args!("write {}", file.display()), cause))?;
    }
    Ok(report.is_healthy())
}
