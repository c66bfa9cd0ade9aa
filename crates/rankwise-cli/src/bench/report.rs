//! Prints results as nccl-tests' table, or as JSON lines, and keeps them for the plot.

use std::path::Path;

use rankwise::{Error, ProcessGroup, Result};
use rankwise_conformance::workload::{Form, Operation};
use serde::Serialize;

use super::args::{Args, Series};
use super::measure::Measurement;
use super::plot::{self, Point};
use crate::output::print_line;

/// The results for one size.
pub struct Row {
    pub series: Series,
    /// The number of elements, for each rank if the operation divides its buffer.
    pub count: usize,
    /// The size of a rank's largest buffer.
    pub bytes: usize,
    /// One measurement for each placement that was timed.
    pub measurements: Vec<Measurement>,
}

/// One measurement, with the figures that are derived from it. It is also a line of `--json`.
#[derive(Serialize)]
struct Record<'a> {
    op: &'a str,
    backend: &'a str,
    ranks: usize,
    bytes: usize,
    dtype: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    redop: Option<String>,
    in_place: bool,
    calls_per_launch: usize,
    registered: bool,
    started: bool,
    median_us: f64,
    algbw_gbps: f64,
    busbw_gbps: f64,
    wrong: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    enqueue_us: Option<f64>,
}

/// Every rank keeps the totals, so that all exit with the same status. Only rank 0 prints.
pub struct Reporter<'a> {
    group: &'a ProcessGroup,
    args: &'a Args,
    total_wrong: u64,
    points: Vec<Point>,
}

impl<'a> Reporter<'a> {
    pub fn new(group: &'a ProcessGroup, args: &'a Args) -> Self {
        Self { group, args, total_wrong: 0, points: Vec::new() }
    }

    pub fn print_header(&self) -> Result<()> {
        let name = self.args.title();
        let ranks = self.group.size();
        let device = self.group.device().id();
        let info = self.group.backend_info();
        self.print_text(&format!("# {name} with {ranks} ranks on {device}, {info}\n#"))?;
        self.print_text(&format!("#{:53}{:^37}{:^37}", "", "out-of-place", "in-place"))?;

        let left = size_columns(["size", "count", "type", "redop", "root"]);
        let results = result_columns(["time", "algbw", "busbw", "#wrong"]);
        self.print_text(&format!("#{left}{results}{results}"))?;
        let left = size_columns(["(B)", "(elements)", "", "", ""]);
        let results = result_columns(["(us)", "(GB/s)", "(GB/s)", ""]);
        self.print_text(&format!("#{left}{results}{results}"))
    }

    pub fn add_row(&mut self, row: &Row) -> Result<()> {
        let mut out_of_place = result_columns(["N/A"; 4]);
        let mut in_place = out_of_place.clone();
        for measurement in &row.measurements {
            let record = self.record(row, measurement);
            self.total_wrong += record.wrong;
            self.points.push(record.to_point());
            self.print_json(&record)?;
            if record.in_place {
                in_place = record.to_columns();
            } else {
                out_of_place = record.to_columns();
            }
        }
        let left = size_columns([
            &row.bytes.to_string(),
            &row.count.to_string(),
            &row.series.dtype.to_string(),
            self.reduction_name(row).as_deref().unwrap_or("none"),
            &self.root_column(),
        ]);
        self.print_text(&format!(" {left}{out_of_place}{in_place}"))
    }

    /// Prints the footer, draws the plot, and returns whether every element was right.
    pub fn finish(self) -> Result<bool> {
        let is_correct = self.total_wrong == 0;
        let status = if is_correct { "OK" } else { "FAILED" };
        let busbw_sum: f64 = self.points.iter().map(|point| point.busbw_gbps).sum();
        let busbw_mean = busbw_sum / self.points.len() as f64;
        self.print_text(&format!("# Out of bounds values : {} {status}", self.total_wrong))?;
        self.print_text(&format!("# Avg bus bandwidth    : {busbw_mean:.4}"))?;
        if let Some(file) = &self.args.plot
            && self.group.rank() == 0
        {
            self.write_plot(file)?;
        }
        Ok(is_correct)
    }

    fn record(&self, row: &Row, measurement: &Measurement) -> Record<'a> {
        let algbw_gbps = row.bytes as f64 / measurement.median_us / 1e3;
        Record {
            op: self.args.operation.name(),
            backend: &self.group.backend_info().name,
            ranks: self.group.size(),
            bytes: row.bytes,
            dtype: row.series.dtype.to_string(),
            redop: self.reduction_name(row),
            in_place: measurement.form == Form::InPlace,
            calls_per_launch: self.args.agg_iters,
            registered: self.args.is_registered(),
            started: self.args.started,
            median_us: measurement.median_us,
            algbw_gbps,
            busbw_gbps: algbw_gbps * bus_factor(self.args.operation, self.group.size()),
            wrong: measurement.wrong,
            enqueue_us: measurement.enqueue_us,
        }
    }

    fn reduction_name(&self, row: &Row) -> Option<String> {
        self.args.operation.reduces().then(|| row.series.reduction.to_string())
    }

    fn root_column(&self) -> String {
        if !self.args.operation.has_root() {
            "-1".into()
        } else if self.args.rotates_root() {
            "all".into()
        } else {
            self.args.root.unwrap_or(0).to_string()
        }
    }

    fn write_plot(&self, file: &Path) -> Result<()> {
        let name = self.args.title();
        let info = self.group.backend_info();
        let title = format!("{name}, {} ranks, {} {}", self.group.size(), info.name, info.version);
        let svg = plot::draw(&title, &self.points).map_err(|cause| Error::system("draw", cause))?;
        std::fs::write(file, svg)
            .map_err(|cause| Error::system(format!("write {}", file.display()), cause))
    }

    fn print_text(&self, line: &str) -> Result<()> {
        if self.group.rank() != 0 || self.args.job.json {
            return Ok(());
        }
        print_line(line.trim_end())
    }

    fn print_json(&self, record: &Record<'_>) -> Result<()> {
        if self.group.rank() != 0 || !self.args.job.json {
            return Ok(());
        }
        let json = serde_json::to_string(record);
        print_line(json.map_err(|cause| Error::system("write JSON", cause))?)
    }
}

impl Record<'_> {
    fn to_columns(&self) -> String {
        result_columns([
            &format!("{:.2}", self.median_us),
            &format!("{:.2}", self.algbw_gbps),
            &format!("{:.2}", self.busbw_gbps),
            &self.wrong.to_string(),
        ])
    }

    fn to_point(&self) -> Point {
        let placement = if self.in_place { "in-place" } else { "out-of-place" };
        let line = match &self.redop {
            Some(redop) => format!("{} {redop}, {placement}", self.dtype),
            None => format!("{}, {placement}", self.dtype),
        };
        Point { line, bytes: self.bytes, median_us: self.median_us, busbw_gbps: self.busbw_gbps }
    }
}

/// The columns at the left of the table, which say what was measured.
fn size_columns([size, count, dtype, redop, root]: [&str; 5]) -> String {
    format!("{size:>12} {count:>13} {dtype:>9} {redop:>8} {root:>7}")
}

/// The columns of one placement.
fn result_columns([time, algbw, busbw, wrong]: [&str; 4]) -> String {
    format!(" {time:>11} {algbw:>8} {busbw:>8} {wrong:>6}")
}

/// The ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it: what the busiest link
/// carries, as a multiple of the size.
fn bus_factor(operation: Operation, ranks: usize) -> f64 {
    let remote_fraction = (ranks - 1) as f64 / ranks as f64;
    match operation {
        Operation::AllReduce => 2.0 * remote_fraction,
        _ if operation.divides() => remote_fraction,
        _ => 1.0,
    }
}
