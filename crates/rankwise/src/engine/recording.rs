//! Enters an operation in the call log and the flight recorder.

use std::sync::atomic::AtomicBool;

use rankwise_backend::Op;

use super::launch::{LaunchGuard, RecordedOp};
use crate::op::{Call, PackedSummary, Summary, ValidatedOp, fingerprint};
use crate::record::{BufferOrigins, LoggedCall, NewRecord, Within};
use crate::util::hash::mix;

impl LaunchGuard<'_> {
    #[inline]
    pub(super) fn record_validated<'a>(
        &self,
        call: &'a Call<'a>,
        validated: &'a ValidatedOp<'a>,
    ) -> RecordedOp<'a> {
        match validated.op() {
            Op::Coalesced(ops) => self.record_coalesced(call, validated, ops),
            op => self.record(call, op, Summary::of(op, call.composite)),
        }
    }

    #[inline]
    pub(super) fn record<'a>(
        &self,
        call: &'a Call<'a>,
        op: &'a Op<'a>,
        summary: Summary,
    ) -> RecordedOp<'a> {
        let state = &self.comm.state;
        self.make_room_in_call_log();
        let packed = summary.pack();
        let mut fingerprint = fingerprint::of_op(op, packed, call.label_hash());
        let number_in_channel = if let Op::Transfers(transfers) = op {
            if let [transfer] = transfers {
                fingerprint = transfer.fingerprint;
            }
            if state.call_log.has_desync_check() {
                state.call_log.add_transfers(transfers, call)
            } else {
                state.latest_calls.add_transfers(transfers, call)
            }
        } else {
            // Without the check, the flight recorder has all that is needed to explain a mismatch.
            if state.call_log.has_desync_check() {
                let logged = self.log_entry(call, op, packed, fingerprint);
                fingerprint = logged.fingerprint;
                state.call_log.add_collective(logged);
            }
            state.call_log.add_uneven_parts(op, call);
            state.recorder.count_collectives(1)
        };
        let record = NewRecord { summary: packed, fingerprint, number_in_channel, call };
        RecordedOp {
            call,
            op,
            sequence: state.recorder.begin(record),
            fingerprint,
            is_collective: summary.is_collective(),
            needs_end_time: AtomicBool::new(!summary.is_small()),
        }
    }

    /// The flight recorder gets one operation. The call log gets the number of calls and then each of them, so
    /// that a mismatch names the one that differs.
    #[inline(never)]
    fn record_coalesced<'a>(
        &self,
        call: &'a Call<'a>,
        validated: &'a ValidatedOp<'a>,
        ops: &[Op<'_>],
    ) -> RecordedOp<'a> {
        let state = &self.comm.state;
        self.make_room_in_call_log();
        let summary = Summary::Coalesced { calls: ops.len() }.pack();
        let count_fingerprint = fingerprint::of_op(validated.op(), summary, call.label_hash());
        let mut logged = Vec::with_capacity(1 + ops.len());
        logged.push(LoggedCall::new(summary, count_fingerprint, call));
        for (index, (op, &site)) in ops.iter().zip(validated.call_sites()).enumerate() {
            let inner_call = Call { location: call.options.location.unwrap_or(site), ..*call };
            let packed = Summary::of(op, None).pack();
            let entry =
                self.log_entry(&inner_call, op, packed, fingerprint::of_op(op, packed, None));
            logged.push(
                entry.within(Within::Coalesced {
                    number: index as u16 + 1,
                    count: ops.len() as u16,
                }),
            );
            state.call_log.add_uneven_parts(op, &inner_call);
        }
        let fingerprint = logged.iter().fold(0, |hash, entry| mix(hash, entry.fingerprint));
        let number_in_channel = state.recorder.count_collectives(logged.len() as u64);
        if state.call_log.has_desync_check() {
            state.call_log.add_coalesced(logged);
        } else {
            state.latest_calls.add_coalesced(logged, number_in_channel);
        }
        RecordedOp {
            call,
            op: validated.op(),
            sequence: state.recorder.begin(NewRecord {
                summary,
                fingerprint,
                number_in_channel,
                call,
            }),
            fingerprint,
            is_collective: true,
            needs_end_time: AtomicBool::new(true),
        }
    }

    #[inline]
    fn make_room_in_call_log(&self) {
        if self.comm.state.call_log.take_high_water_alert() {
            self.comm.state.wait_for_room_in_call_log();
        }
    }

    /// A backend that does not compare calls cannot tell whether all ranks have passed registered memory, so
    /// the desync check compares that too.
    #[inline]
    fn log_entry(
        &self,
        call: &Call<'_>,
        op: &Op<'_>,
        summary: PackedSummary,
        fingerprint: u64,
    ) -> LoggedCall {
        let origins = if self.comm.context.backend_info.compares_calls {
            BufferOrigins::ORDINARY
        } else {
            self.comm.allocations.origins_of(op)
        };
        LoggedCall::new(summary, origins.mix_into(fingerprint), call).with_origins(origins)
    }
}
