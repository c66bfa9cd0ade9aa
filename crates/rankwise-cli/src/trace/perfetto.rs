//! Converts dumps to Chrome's trace event format, which Perfetto reads.
//!
//! Each rank becomes a process, with a thread for each of its groups. The fuzzer includes this file by
//! its path, so it must not use the rest of this crate.

use rankwise::GroupDump;
use serde_json::{Value, json};

pub fn timeline(dumps: &[GroupDump]) -> Value {
    let starts =
        dumps.iter().flat_map(|dump| &dump.operations).map(|operation| operation.started_ns);
    let origin = starts.min().unwrap_or(0);
    let micros_between = |from: u64, to: u64| to.saturating_sub(from) as f64 / 1e3;
    let mut events = Vec::new();
    for (thread, dump) in (1..).zip(dumps) {
        let rank = dump.job_rank();
        // Perfetto takes process 0 for the kernel's idle task, so the ids start at 1.
        let process = rank.saturating_add(1);
        // Phase "M" is metadata, which names a track. Phase "X" is an event with a duration.
        let metadata = |kind: &str, name: &str| json!({ "ph": "M", "name": kind, "pid": process, "tid": thread, "args": { "name": name } });
        events.push(metadata("process_name", &format!("rank {rank}")));
        events.push(metadata("thread_name", &dump.group));
        events.extend(dump.operations.iter().map(|operation| {
            json!({
                "ph": "X",
                "name": operation.call,
                "pid": process,
                "tid": thread,
                "ts": micros_between(origin, operation.started_ns),
                "dur": micros_between(operation.started_ns, operation.returned_ns.unwrap_or(dump.time_ns)),
                "args": {
                    "at": format!("{}:{}", operation.file, operation.line),
                    "collective": operation.collective,
                    "label": operation.label,
                    "state": operation.state,
                },
            })
        }));
    }
    json!({ "traceEvents": events })
}
