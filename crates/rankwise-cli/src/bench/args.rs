//! The flags of `bench`, which are those of nccl-tests.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use rankwise::__private::MAX_COALESCED_CALLS;
use rankwise::{DType, Env, ReduceOp, Result};
use rankwise_conformance::workload::{Form, Operation};

use super::parse::{OneOrAll, parse_gpu_count, parse_one_or_all, parse_operation, parse_size};
use super::plot::MAX_LINES;
use crate::job::{self, parse_positive, parse_whole_number};
use crate::output::usage_error;

const DEFAULT_MIN_BYTES: usize = 8;
const DEFAULT_MAX_BYTES: usize = 64 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// all_reduce, reduce, broadcast, all_gather, reduce_scatter, all_to_all, gather, scatter,
    /// sendrecv or barrier
    #[arg(value_name = "OP", value_parser = parse_operation)]
    pub operation: Operation,
    /// The smallest size, such as 8, 64K or 1MiB: a rank's largest buffer [default: 8]
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = parse_size)]
    minbytes: Option<usize>,
    /// The largest size [default: 64M, divided by -m]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    maxbytes: Option<usize>,
    /// Multiply the size by this at each step
    #[arg(short = 'f', long, value_name = "N", default_value = "2", value_parser = parse_positive)]
    stepfactor: usize,
    /// Add this to the size at each step instead
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "stepfactor")]
    stepbytes: Option<usize>,
    /// Launches per sample [default: enough for 500 us]
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_positive)]
    pub iters: Option<usize>,
    /// Launches before the timing
    #[arg(short = 'w', long, alias = "warmup_iters", value_name = "N", default_value = "1", value_parser = parse_whole_number)]
    pub warmup_iters: usize,
    /// The element type, such as f32, float, bf16 or f8e4m3; all is the ten that every backend has
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "f32", value_parser = parse_one_or_all::<DType>)]
    datatype: OneOrAll<DType>,
    /// The reduction: sum, prod, min, max, avg, all of those, band, bor, bxor or premul_sum
    #[arg(short = 'o', long, value_name = "OP", default_value = "sum", value_parser = parse_one_or_all::<ReduceOp>)]
    op: OneOrAll<ReduceOp>,
    /// The root [default: 0; without -m and --started a broadcast's rotates, so that calls cannot pipeline]
    #[arg(short = 'r', long, value_name = "RANK", value_parser = parse_whole_number)]
    pub root: Option<usize>,
    /// Time only one placement
    #[arg(long, value_enum, ignore_case = true)]
    placement: Option<Placement>,
    /// Coalesce up to 1024 calls in each launch, on buffers of their own; times are for each call
    #[arg(short = 'm', long, alias = "agg_iters", value_name = "N", default_value = "1", allow_negative_numbers = true, value_parser = parse_positive)]
    pub agg_iters: usize,
    /// 1 or 2 takes the buffers from the group's alloc, which chooses how to register them
    #[arg(short = 'R', long, alias = "local_register", value_name = "MODE", default_value = "0", allow_negative_numbers = true, value_parser = ["0", "1", "2"])]
    local_register: String,
    /// Start each call and then wait for it
    #[arg(long)]
    pub started: bool,
    /// Also draw latency and bandwidth against size, into this file
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// As in nccl-tests; each rank has one GPU
    #[arg(short = 'g', long, hide = true, value_parser = parse_gpu_count)]
    ngpus: Option<usize>,
    /// As in nccl-tests; the results are always verified
    #[arg(short = 'c', long, hide = true, value_parser = parse_whole_number)]
    check: Option<usize>,
    #[command(flatten)]
    pub job: job::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Placement {
    OutOfPlace,
    InPlace,
}

/// An element type and a reduction to run all sizes with.
#[derive(Clone, Copy, Debug)]
pub struct Series {
    pub dtype: DType,
    /// Operations that do not reduce have `Sum` here, and ignore it.
    pub reduction: ReduceOp,
}

impl Args {
    /// Checks the flags against each other, and against the number of ranks.
    pub fn validate(&self, ranks: usize) -> Result<()> {
        if self.is_coalesced() && !self.operation.can_coalesce() {
            let name = self.operation.name();
            return Err(usage_error(format!("{name} cannot be coalesced; leave -m out")));
        }
        if self.agg_iters > MAX_COALESCED_CALLS {
            let message =
                format!("-m takes up to {MAX_COALESCED_CALLS} calls, not {}", self.agg_iters);
            return Err(usage_error(message));
        }
        let min_bytes = self.min_bytes();
        let max_bytes = self.max_bytes();
        if min_bytes > max_bytes {
            return Err(usage_error(format!("-b {min_bytes} is larger than -e {max_bytes}")));
        }
        let size_grows = match self.stepbytes {
            Some(step) => step > 0,
            None => self.stepfactor > 1,
        };
        if min_bytes < max_bytes && !size_grows {
            let message = "the size would never grow; use -f 2 or more, or -i with a size above 0";
            return Err(usage_error(message));
        }
        if let Some(root) = self.root
            && root >= ranks
        {
            let message = format!("root {root} is out of range: the ranks are 0 to {}", ranks - 1);
            return Err(usage_error(message));
        }
        if self.series().is_empty() {
            return Err(usage_error(
                "avg and premul_sum need a floating-point type, and band, bor and bxor any other",
            ));
        }
        if self.forms().is_empty() {
            let name = self.operation.name();
            return Err(usage_error(format!("{name} does not have that placement")));
        }
        if let Some(file) = &self.plot {
            self.validate_plot(file)?;
        }
        Ok(())
    }

    /// Checks `--plot` now, so that a mistake does not show only after the whole benchmark has run.
    fn validate_plot(&self, file: &Path) -> Result<()> {
        let fail =
            |problem: &str| Err(usage_error(format!("--plot {}: {problem}", file.display())));
        let rank = Env::read()?.rank();
        if !file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
            return fail("it draws SVG, so end the name in .svg");
        }
        if self.sizes().all(|size| size == 0) {
            return fail("there is no size above 0 to draw against");
        }
        let lines = self.series().len() * self.forms().len();
        if lines > MAX_LINES {
            return fail(&format!(
                "it has room for {MAX_LINES} lines, not {lines}; choose one -d, -o or --placement"
            ));
        }
        // Only rank 0 writes the file, and the other ranks may be on machines without its folder.
        if rank != 0 {
            return Ok(());
        }
        if file.is_dir() {
            return fail("that is a folder");
        }
        if let Some(folder) = file.parent()
            && folder != Path::new("")
            && !folder.is_dir()
        {
            return fail(&format!("there is no folder {}", folder.display()));
        }
        Ok(())
    }

    /// The default gives way to a smaller `-e`, so that `-e` alone is never an error.
    fn min_bytes(&self) -> usize {
        if self.operation == Operation::Barrier {
            return 0;
        }
        self.minbytes.unwrap_or(DEFAULT_MIN_BYTES.min(self.maxbytes.unwrap_or(usize::MAX)))
    }

    /// The default gives way to a larger `-b`, so that `-b` alone is never an error.
    fn max_bytes(&self) -> usize {
        if self.operation == Operation::Barrier {
            return 0;
        }
        // Each coalesced call has buffers of its own, and together they must still fit in memory.
        let default_bytes = DEFAULT_MAX_BYTES / self.agg_iters;
        self.maxbytes.unwrap_or(default_bytes.max(self.minbytes.unwrap_or(0)))
    }

    /// The sizes to measure, in bytes.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let max_bytes = self.max_bytes();
        std::iter::successors(Some(self.min_bytes()), |&size| self.size_after(size))
            .take_while(move |&size| size <= max_bytes)
    }

    /// Returns `None` if the size would overflow or stay the same.
    fn size_after(&self, size: usize) -> Option<usize> {
        let next = match self.stepbytes {
            Some(step) => size.checked_add(step)?,
            None => size.checked_mul(self.stepfactor)?.max(1),
        };
        (next > size).then_some(next)
    }

    /// The valid combinations of `-d` and `-o`.
    pub fn series(&self) -> Vec<Series> {
        let reductions = if self.operation.reduces() {
            self.op.select(ReduceOp::BASIC)
        } else {
            &[ReduceOp::Sum]
        };
        let mut series = Vec::new();
        for &dtype in self.datatype.select(DType::BASIC) {
            for &reduction in reductions {
                if reduction.supports(dtype) {
                    series.push(Series { dtype, reduction });
                }
            }
        }
        series
    }

    /// The placements that were asked for and that the operation has, with out-of-place first.
    pub fn forms(&self) -> Vec<Form> {
        let mut forms = match self.placement {
            Some(Placement::OutOfPlace) => vec![Form::OutOfPlace],
            Some(Placement::InPlace) => vec![Form::InPlace],
            None => vec![Form::OutOfPlace, Form::InPlace],
        };
        forms.retain(|form| self.operation.forms().contains(form));
        forms
    }

    pub fn is_coalesced(&self) -> bool {
        self.agg_iters > 1
    }

    pub fn is_registered(&self) -> bool {
        self.local_register != "0"
    }

    /// The operation and how it is called, such as "all_reduce (started)".
    pub fn title(&self) -> String {
        let mut notes = Vec::new();
        if self.is_coalesced() {
            notes.push(format!("{} coalesced", self.agg_iters));
        }
        if self.is_registered() {
            notes.push("buffers from alloc".to_owned());
        }
        if self.started {
            notes.push("started".to_owned());
        }
        let name = self.operation.name();
        if notes.is_empty() { name.to_owned() } else { format!("{name} ({})", notes.join(", ")) }
    }

    /// Whether each call has a different root. With a fixed root, broadcasts would pipeline, and the
    /// benchmark would show their throughput and not their latency.
    pub fn rotates_root(&self) -> bool {
        self.operation == Operation::Broadcast
            && self.root.is_none()
            && !self.is_coalesced()
            && !self.started
    }
}
