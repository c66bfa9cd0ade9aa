//! Prints results as nccl-tests' table, or as JSON lines, and keeps them for the plot.

use rankwise::{DType, Error, ProcessGroup, ReduceOp, Result};
use rankwise_conformance::workload::Operation;
use serde::Serialize;

use super::Args;
use super::measure::Measurement;
use super::plot::{self, Point};

#[derive(Serialize)]
struct Line<'a> {
    op: &'a str,
    backend: &'a str,
    ranks: usize,
    bytes: usize,
    dtype: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    redop: Option<String>,
    in_place: bool,
    median_us: f64,
    algbw_gbps: f64,
    busbw_gbps: f64,
    wrong: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    enqueue_us: Option<f64>,
}

pub struct Table<'a> {
    group: &'a ProcessGroup,
    args: &'a Args,
    wrong: u64,
    points: Vec<Point>,
}

/// What the busiest link carries, as a multiple of the size.
fn bus_factor(operation: Operation, ranks: usize) -> f64 {
    let others = (ranks - 1) as f64 / ranks as f64;
    match operation {
        Operation::AllReduce => 2.0 * others,
        _ if operation.divides() => others,
        _ => 1.0,
    }
}

impl<'a> Table<'a> {
    pub fn begin(group: &'a ProcessGroup, args: &'a Args) -> Result<Self> {
        let table = Self { group, args, wrong: 0, points: Vec::new() };
        let (name, info, device) =
            (args.operation.name(), group.backend_info(), group.device().id());
        table.text(format!("# {name} with {} ranks on {device}, {info}\n#", group.size()))?;
        table.text(format!("#{:53}{:^37}{:^37}", "", "out-of-place", "in-place"))?;
        for (left, half) in [
            (["size", "count", "type", "redop", "root"], ["time", "algbw", "busbw", "#wrong"]),
            (["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""]),
        ] {
            let half = half.map(String::from);
            table.columns('#', left.map(String::from), [half.clone(), half])?;
        }
        Ok(table)
    }

    pub fn row(
        &mut self,
        count: usize,
        bytes: usize,
        (dtype, reduction): (DType, ReduceOp),
        results: [Option<Measurement>; 2],
    ) -> Result<()> {
        let (operation, ranks) = (self.args.operation, self.group.size());
        let redop = operation.reduces().then(|| reduction.to_string());
        let mut halves = [(); 2].map(|()| ["N/A"; 4].map(String::from));
        for ((half, result), in_place) in halves.iter_mut().zip(results).zip([false, true]) {
            let Some(Measurement { median_us, enqueue_us, wrong }) = result else { continue };
            let algbw_gbps = bytes as f64 / median_us / 1e3;
            let busbw_gbps = algbw_gbps * bus_factor(operation, ranks);
            self.wrong += wrong;
            let placement = if in_place { "in-place" } else { "out-of-place" };
            let combined = redop.as_ref().map_or(String::new(), |redop| format!(" {redop}"));
            let line = format!("{dtype}{combined}, {placement}");
            self.points.push(Point { line, bytes, median_us, busbw_gbps });
            let [time, algbw, busbw] =
                [median_us, algbw_gbps, busbw_gbps].map(|x| format!("{x:.2}"));
            *half = [time, algbw, busbw, wrong.to_string()];
            if self.args.job.json && self.group.rank() == 0 {
                let (op, backend) = (operation.name(), &*self.group.backend_info().name);
                let (dtype, redop) = (dtype.to_string(), redop.clone());
                let line = Line {
                    op,
                    backend,
                    ranks,
                    bytes,
                    dtype,
                    redop,
                    in_place,
                    median_us,
                    algbw_gbps,
                    busbw_gbps,
                    wrong,
                    enqueue_us,
                };
                let line = serde_json::to_string(&line);
                crate::say(line.map_err(|cause| Error::system("write JSON", cause))?)?;
            }
        }
        let root = match self.args.root {
            _ if !operation.has_root() => "-1".into(),
            None if operation == Operation::Broadcast => "all".into(),
            root => root.unwrap_or(0).to_string(),
        };
        let redop = redop.unwrap_or_else(|| "none".into());
        self.columns(
            ' ',
            [bytes.to_string(), count.to_string(), dtype.to_string(), redop, root],
            halves,
        )
    }

    /// Prints the footer, draws the plot, and says whether every element was right.
    pub fn end(self) -> Result<bool> {
        let verdict = if self.wrong == 0 { "OK" } else { "FAILED" };
        let mean = self.points.iter().map(|point| point.busbw_gbps).sum::<f64>()
            / self.points.len() as f64;
        self.text(format!("# Out of bounds values : {} {verdict}", self.wrong))?;
        self.text(format!("# Avg bus bandwidth    : {mean:.4}"))?;
        if let Some(file) = self.args.plot.as_ref().filter(|_| self.group.rank() == 0) {
            let (name, info) = (self.args.operation.name(), self.group.backend_info());
            let title =
                format!("{name}, {} ranks, {} {}", self.group.size(), info.name, info.version);
            let svg =
                plot::draw(&title, &self.points).map_err(|cause| Error::system("draw", cause))?;
            std::fs::write(file, svg)
                .map_err(|cause| Error::system(format!("write {}", file.display()), cause))?;
        }
        Ok(self.wrong == 0)
    }

    fn columns(&self, mark: char, left: [String; 5], halves: [[String; 4]; 2]) -> Result<()> {
        let [size, count, dtype, redop, root] = left;
        let halves = halves.map(|[time, algbw, busbw, wrong]| {
            format!(" {time:>11} {algbw:>8} {busbw:>8} {wrong:>6}")
        });
        self.text(format!(
            "{mark}{size:>12} {count:>13} {dtype:>9} {redop:>8} {root:>7}{}",
            halves.concat()
        ))
    }

    fn text(&self, line: String) -> Result<()> {
        if self.args.job.json || self.group.rank() != 0 {
            Ok(())
        } else {
            crate::say(line.trim_end())
        }
    }
}
