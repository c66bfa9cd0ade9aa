//! Converts dumps to Chrome's trace event format, which Perfetto reads.
//!
//! Each rank becomes a process, with a thread for each of its groups. The fuzzer includes this file by
//! its path, so it must not use the rest of this crate.

use std::io::{self, Write};

use rankwise::GroupDump;
use serde_json::{Value, json};

/// Writes one group's events at a time, since a whole timeline as a `Value` takes twenty times its size.
pub fn write_timeline(dumps: &[GroupDump], mut out: impl Write) -> io::Result<()> {
    let starts =
        dumps.iter().flat_map(|dump| &dump.operations).map(|operation| operation.started_ns);
    let origin_ns = starts.min().unwrap_or(0);
    out.write_all(br#"{"traceEvents":["#)?;
    let mut separator = "";
    for (thread, dump) in (1..).zip(dumps) {
        for event in events(dump, thread, origin_ns) {
            write!(out, "{separator}{event}")?;
            separator = ",";
        }
    }
    out.write_all(b"]}")?;
    out.flush()
}

fn events(dump: &GroupDump, thread: usize, origin_ns: u64) -> Vec<Value> {
    let micros_between = |from: u64, to: u64| to.saturating_sub(from) as f64 / 1e3;
    let rank = dump.job_rank();
    // Perfetto takes process 0 for the kernel's idle task, so the ids start at 1.
    let process = rank.saturating_add(1);
    // Phase "M" is metadata, which names a track. Phase "X" is an event with a duration.
    let metadata = |kind: &str, name: &str| json!({ "ph": "M", "name": kind, "pid": process, "tid": thread, "args": { "name": name } });
    let mut events = vec![
        metadata("process_name", &format!("rank {rank}")),
        metadata("thread_name", &dump.group),
    ];
    for operation in &dump.operations {
        let end_ns = operation.returned_ns.unwrap_or(dump.time_ns);
        events.push(json!({
            "ph": "X",
            "name": operation.call,
            "pid": process,
            "tid": thread,
            "ts": micros_between(origin_ns, operation.started_ns),
            "dur": micros_between(operation.started_ns, end_ns),
            "args": {
                "at": format!("{}:{}", operation.file, operation.line),
                "collective": operation.collective,
                "label": operation.label,
                "state": operation.state,
            },
        }));
    }
    events
}
