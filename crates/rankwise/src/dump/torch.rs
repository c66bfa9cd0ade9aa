//! A rank's records as PyTorch's flight recorder would have pickled them, for `torchfrtrace`.

use rankwise_backend::{DType, DeviceId, Direction, Error, OpKind, Result};
use serde_json::{Map, Value, json};

use crate::op::{Shape, Summary};
use crate::record::Record;
use crate::state::{GroupInfo, GroupState};

/// The version of PyTorch's format that is written.
const FORMAT_VERSION: &str = "2.10";

/// One group's part of the file.
pub(super) struct TorchRecords {
    name: String,
    members: String,
    entries: Vec<Value>,
    /// How many older records the flight recorder no longer has.
    overwritten: usize,
}

impl TorchRecords {
    pub fn of(group: &GroupState) -> Self {
        let records = group.recorder.records_from(0);
        let calibration = group.recorder.calibrate();
        let mut entries = Vec::new();
        for record in &records {
            if let Some(call) = TorchCall::of(record.summary, &group.info) {
                let started_ns = calibration.unix_ns(record.started_ticks);
                entries.push(entry(group, record, &call, started_ns));
            }
        }
        Self {
            name: group.info.name.clone(),
            members: format!("{:?}", group.info.members),
            entries,
            overwritten: records.last().map_or(0, |last| last.sequence as usize - records.len()),
        }
    }
}

pub(super) fn pickle(groups: Vec<TorchRecords>) -> Result<Vec<u8>> {
    let mut configs = Map::new();
    let mut entries = Vec::new();
    let mut overwritten = 0;
    for (group_index, group) in groups.into_iter().enumerate() {
        let config = json!({ "name": group.name, "desc": "rankwise", "ranks": group.members });
        configs.insert(group.name, config);
        overwritten += group.overwritten;
        for mut entry in group.entries {
            entry["pg_id"] = group_index.into();
            entries.push(entry);
        }
    }
    // The tool lines the ranks up by `record_id`, as if each rank had one ring for all its groups.
    entries.sort_by_key(|entry| entry["time_created_ns"].as_u64());
    for (index, entry) in entries.iter_mut().enumerate() {
        entry["record_id"] = (overwritten + index).into();
    }
    let dump = json!({
        "version": FORMAT_VERSION,
        "pg_config": configs,
        "pg_status": {},
        "entries": entries,
    });
    serde_pickle::to_vec(&dump, serde_pickle::SerOptions::new())
        .map_err(|cause| Error::system("pickle a dump", cause))
}

/// An operation in the tool's terms.
struct TorchCall {
    name: String,
    dtype: DType,
    input_len: usize,
    output_len: usize,
}

impl TorchCall {
    /// Returns `None` for what the tool has no name for.
    fn of(summary: Summary, group: &GroupInfo) -> Option<Self> {
        match summary {
            Summary::Collective { kind, shape, .. } => {
                Some(Self::collective(kind, shape, group.size()))
            }
            Summary::Transfer { direction, peer, shape, .. } => {
                let name = match direction {
                    Direction::Send => format!("send {}->{peer}", group.rank),
                    Direction::Recv => format!("recv {}<-{peer}", group.rank),
                };
                Some(Self {
                    name,
                    dtype: shape.dtype,
                    input_len: shape.count,
                    output_len: shape.count,
                })
            }
            Summary::Barrier => {
                Some(Self { name: "barrier".into(), dtype: DType::U8, input_len: 0, output_len: 0 })
            }
            Summary::Batch { .. }
            | Summary::Coalesced { .. }
            | Summary::Extension { .. }
            | Summary::Native
            | Summary::Destroy
            | Summary::Replay => None,
        }
    }

    fn collective(kind: OpKind, Shape { dtype, count }: Shape, size: usize) -> Self {
        let name = kind.to_string();
        if let Some(name) = name.strip_suffix("_uneven") {
            // The tool would take counts that differ between ranks for a mismatch.
            return Self { name: name.into(), dtype, input_len: 0, output_len: 0 };
        }
        let input_is_divided =
            matches!(kind, OpKind::ReduceScatter | OpKind::Scatter | OpKind::AllToAll);
        let output_is_divided =
            matches!(kind, OpKind::AllGather | OpKind::Gather | OpKind::AllToAll);
        let len = |is_divided| if is_divided { count * size } else { count };
        Self { name, dtype, input_len: len(input_is_divided), output_len: len(output_is_divided) }
    }
}

/// The name of PyTorch's `ScalarType`.
fn torch_dtype(dtype: DType) -> String {
    let name = match dtype {
        DType::I8 => "Char",
        DType::U8 => "Byte",
        DType::I32 => "Int",
        DType::U32 => "UInt32",
        DType::I64 => "Long",
        DType::U64 => "UInt64",
        DType::F16 => "Half",
        DType::BF16 => "BFloat16",
        DType::F32 => "Float",
        DType::F64 => "Double",
        DType::I16 => "Short",
        DType::U16 => "UInt16",
        DType::F8E4M3 => "Float8_e4m3fn",
        DType::F8E5M2 => "Float8_e5m2",
        DType::Bool => "Bool",
        // The tool only compares the names, so ours will do for a type that PyTorch lacks.
        other => return other.to_string(),
    };
    name.into()
}

fn entry(group: &GroupState, record: &Record, call: &TorchCall, started_ns: u64) -> Value {
    let is_collective = record.summary.is_collective();
    let is_completed = record.sequence <= group.recorder.last_completed();
    // The tool accepts only the names of PyTorch's own backends.
    let backend = if group.info.device == DeviceId::HOST { "gloo" } else { "nccl" };
    json!({
        "process_group": [group.info.name, "rankwise"],
        "thread_id": "0",
        "thread_name": "",
        "collective_seq_id": if is_collective { record.number_in_channel } else { 0 },
        "p2p_seq_id": if is_collective { 0 } else { record.number_in_channel },
        "op_id": record.sequence,
        "profiling_name": format!("{backend}:{}", call.name),
        "time_created_ns": started_ns,
        "time_discovered_started_ns": started_ns,
        "time_discovered_completed_ns": null,
        "input_sizes": [[call.input_len]],
        "input_dtypes": [torch_dtype(call.dtype)],
        "output_sizes": [[call.output_len]],
        "output_dtypes": [torch_dtype(call.dtype)],
        "state": if is_completed { "completed" } else { "started" },
        "retired": is_completed,
        "timeout_ms": record.timeout.map_or(0, |timeout| timeout.as_millis() as u64),
        "is_p2p": !is_collective,
        "frames": [{
            "name": record.summary.to_string(),
            "filename": record.location.file(),
            "line": record.location.line(),
        }],
    })
}
