//! Makes a [`GroupDump`] from a live group. It takes no lock that a stuck call could hold.

use rankwise_backend::{Dump, ErrorKind};

use crate::record::{DUMP_VERSION, GroupDump, OperationDump, OperationState, OwnFailure, Record};
use crate::state::{ErrorOrigin, GroupState, Lifecycle};
use crate::store::WireError;
use crate::util::clock::{self, Calibration};

/// A dump with every recorded operation, and with the backend's own dump.
pub(crate) fn full_dump(group: &GroupState, backend_state: Option<Dump>) -> GroupDump {
    GroupDump { backend_state, ..dump_from(group, 0) }
}

/// A dump with the operations from `first_sequence` on.
pub(super) fn dump_from(group: &GroupState, first_sequence: u64) -> GroupDump {
    let lifecycle = group.lifecycle();
    let failure = lifecycle.failure();
    let records = group.recorder.records_from(first_sequence);
    let progress = Progress {
        last_returned: group.recorder.last_returned(),
        last_completed: group.recorder.last_completed(),
        has_failed: failure.is_some(),
    };
    let calibration = group.recorder.calibrate();

    let mut channels = Vec::new();
    if !group.call_log.has_desync_check() {
        channels = group.latest_calls.dump(records.last(), group.recorder.collective_count());
    }
    channels.extend(group.call_log.dump());

    let is_stalled = lifecycle.needs_diagnosis()
        || failure.is_some_and(|failure| failure.kind() == ErrorKind::Timeout);
    // A wait that has timed out is over, but the diagnosis is about that wait.
    let has_timed_out_forming = is_stalled && !lifecycle.has_connected();
    let mut waits =
        group.setup_waits().into_iter().filter(|wait| has_timed_out_forming || !wait.has_ended());

    GroupDump {
        version: DUMP_VERSION,
        job: group.job.info.origin.id,
        root: group.job.info.origin.root.clone(),
        time_ns: clock::unix_ns(),
        group: group.info.name.clone(),
        rank: group.info.rank,
        members: group.info.members.clone(),
        device: group.info.device.to_string(),
        backend: group.info.backend.clone(),
        failure: failure.map(ToString::to_string),
        operations: records
            .iter()
            .map(|record| operation(record, &progress, &calibration))
            .collect(),
        backend_state: None,
        root_cause: lifecycle.root_cause().map(WireError::from),
        is_closed: lifecycle.has_begun_destroy(),
        left_after: lifecycle.left_after().map(WireError::from),
        is_stalled,
        own_failure: own_failure(&lifecycle),
        channels,
        setup_wait: waits.find_map(|wait| wait.dump()),
    }
}

struct Progress {
    last_returned: u64,
    last_completed: u64,
    has_failed: bool,
}

fn operation(record: &Record, progress: &Progress, calibration: &Calibration) -> OperationDump {
    let state = if record.sequence <= progress.last_completed {
        OperationState::Completed
    } else if record.sequence > progress.last_returned {
        OperationState::Running
    } else if progress.has_failed {
        OperationState::Failed
    } else {
        OperationState::Queued
    };
    let number = record.number_in_channel;
    let transfer = record.position().filter(|_| !record.summary.is_collective());
    OperationDump {
        sequence: record.sequence,
        collective: record.summary.is_collective().then_some(number),
        call: record.summary.to_string(),
        bytes: record.summary.bytes(),
        file: record.location.file().into(),
        line: record.location.line(),
        label: record.label.as_deref().map(String::from),
        state,
        started_ns: calibration.unix_ns(record.started_ticks),
        returned_ns: record.returned_ticks.map(|ticks| calibration.unix_ns(ticks)),
        transfer,
    }
}

fn own_failure(lifecycle: &Lifecycle) -> Option<OwnFailure> {
    let first = lifecycle.first_error()?;
    // An error that the monitor passed on is some other rank's, and would be counted twice.
    if first.origin == ErrorOrigin::Relayed {
        return None;
    }
    Some(OwnFailure {
        error: WireError::from(&first.error),
        is_cause: first.origin == ErrorOrigin::Cause,
        unix_ns: first.unix_ns,
    })
}
