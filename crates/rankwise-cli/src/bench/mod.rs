//! `rankwise bench`: times and verifies one operation over a range of sizes, as nccl-tests does.

mod args;
mod measure;
mod parse;
mod plot;
mod report;

use rankwise::{ProcessGroup, Result};
use rankwise_conformance::workload::Workload;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub use self::args::Args;
use self::report::{Reporter, Row};
use crate::job::RankContext;

pub fn main(args: &Args, as_rank: bool) -> Result<bool> {
    args.job.run(as_rank, |ranks| args.validate(ranks), |rank| bench(args, rank))
}

fn bench(args: &Args, context: RankContext) -> Result<bool> {
    let RankContext { env, backend, device, hints } = context;
    if device.is_host() {
        bind_to_core(env.rank(), env.size());
    }
    let mut builder = ProcessGroup::builder(device).env(env);
    for (name, value) in hints {
        builder = builder.hint(name, value);
    }
    let group = builder.build_with(backend)?;
    let parts = if args.operation.divides() { group.size() } else { 1 };
    let mut reporter = Reporter::new(&group, args);
    reporter.print_header()?;
    for series in args.series() {
        let mut previous_count = None;
        for size in args.sizes() {
            let count = size.div_ceil(series.dtype.size() * parts);
            // Small sizes can round up to the same count.
            if previous_count == Some(count) {
                continue;
            }
            previous_count = Some(count);

            let bytes = count * parts * series.dtype.size();
            let mut row = Row { series, count, bytes, measurements: Vec::new() };
            for form in args.forms() {
                let mut workload = Workload::new(args.operation, form, series.dtype, count);
                workload.reduction = series.reduction;
                workload.root = args.root.unwrap_or(0);
                workload.is_registered = args.is_registered();
                row.measurements.push(measure::measure(&group, workload, args)?);
            }
            reporter.add_row(&row)?;
        }
    }
    let is_correct = reporter.finish()?;
    group.destroy()?;
    Ok(is_correct)
}

/// Gives each rank a core of its own if there are enough, as `mpirun --bind-to core` does.
fn bind_to_core(rank: usize, ranks: usize) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if (2..=cores.len()).contains(&ranks) {
        let mut own = CpuSet::new();
        own.set(cores[rank]);
        // If binding fails, the benchmark still works, and its figures are only noisier.
        let _ = sched_setaffinity(None, &own);
    }
}
