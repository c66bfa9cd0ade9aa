//! Starts an operation: on the calling thread if that only queues it on a device, and otherwise through
//! the group's host queue.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use rankwise_backend::{Error, ErrorKind, Result, Stream};
use smallvec::SmallVec;

use super::comm_ref::CommRef;
use super::continuation;
use super::erased::ErasedWork;
use super::launched::{ContinuationStreams, InFlight, Launched};
use super::output::{AnyValue, LaunchedBuffers, Output, OwnedRequest};
use super::rejected::Rejected;
use super::slot::{Outcome, Slot};
use super::stage::Stage;
use crate::engine::{LaunchOutcome, OperationEnd, OwnedComm};
use crate::memory::{Device, Event};
use crate::op::{Call, CallOptions, SourceLine, ValidatedOp};
use crate::state::{CallError, CallResult};
use crate::util::panic::catch_panic;

/// The result of starting an operation, before it gets the type of its buffers back.
pub(crate) type Submitted = Result<ErasedWork, Rejected<AnyValue>>;

pub(crate) fn submit(
    comm: &Arc<OwnedComm>,
    call: &Call<'_>,
    request: Box<dyn OwnedRequest>,
) -> Submitted {
    if let Err(error) = comm.state.check_not_inherited() {
        return Err(Rejected { error, buffers: request.into_value() });
    }
    let caller = &call.options.device;
    let is_captured = caller.is_capturing();
    if !is_captured && !caller.is_host() {
        comm.stash.release_finished();
    }
    // A stream that has forked from a capture must join it again, which that of a dropped `Work` never
    // would. So captured work stays in the caller's stream.
    let stream_or_caller = |own: &Device| if is_captured { caller.clone() } else { own.clone() };
    let operation = StartedOp {
        comm: Arc::clone(comm),
        request,
        location: call.location,
        options: CallOptions {
            device: stream_or_caller(&comm.comm_stream),
            ..call.options.clone()
        },
        streams: ContinuationStreams {
            dedicated: stream_or_caller(&comm.continuation_stream),
            caller: caller.clone(),
        },
    };
    let is_on_device = !caller.is_host();
    let stage = if is_on_device && (is_captured || comm.host_queue.is_idle()) {
        operation.launch_now(is_captured)?
    } else {
        operation.push_to_host_queue(comm)?
    };
    Ok(ErasedWork::new(stage, is_on_device))
}

struct StartedOp {
    comm: Arc<OwnedComm>,
    request: Box<dyn OwnedRequest>,
    /// The handle's options, with the stream that the operation runs in.
    options: CallOptions,
    location: SourceLine,
    streams: ContinuationStreams,
}

impl StartedOp {
    fn launch_now(mut self, is_captured: bool) -> Result<Stage, Rejected<AnyValue>> {
        let call = self.options.call_at(self.location);
        let mut outcome = None;
        let launch = |op: &ValidatedOp<'_>| -> CallResult<()> {
            self.comm.note_issued(op);
            let guard = self.comm.lock()?;
            outcome = Some(if is_captured {
                LaunchOutcome {
                    result: guard.run_borrowed(&call, op),
                    end: OperationEnd::NotQueued,
                }
            } else {
                guard.run_owned(&call, op, &producers(&self.streams.caller, op))
            });
            Ok(())
        };
        let run = || self.comm.with_validated(&call, &mut *self.request, launch);
        let accepted = catch_unwind(AssertUnwindSafe(run));
        // This comes before a buffer's panic is passed on, since a stage keeps its buffers safe when it
        // is dropped.
        let started = match outcome {
            Some(outcome) => Ok(Stage::after_launch(self.into_outcome(outcome))),
            None => Err(self),
        };
        let accepted = accepted.unwrap_or_else(|panic| resume_unwind(panic));
        started.map_err(|refused| refused.reject(accepted.err().unwrap_or_else(never_accessed)))
    }

    fn push_to_host_queue(mut self, comm: &OwnedComm) -> Result<Stage, Rejected<AnyValue>> {
        let mut inputs = DeferredInputs::default();
        let accepted = self.comm.with_validated(
            &self.options.call_at(self.location),
            &mut *self.request,
            |op| {
                self.comm.state.check_not_ended()?;
                // The events are recorded here, since a handle may mean another stream on the worker thread.
                inputs = DeferredInputs::record(&self.streams.caller, op)?;
                self.comm.check_input_not_void(op.op(), &inputs.streams)?;
                self.comm.host_queue.start_thread()?;
                self.comm.note_issued(op);
                Ok(())
            },
        );
        if let Err(error) = accepted {
            return Err(self.reject(error));
        }

        let deferred =
            (!self.options.device.is_host()).then(|| comm.context.deferred_launches.add());
        let slot = Arc::new(Slot::new(Arc::clone(&comm.state)));
        let tasks_slot = Arc::clone(&slot);
        let ticket = comm.host_queue.push(Box::new(move || {
            let outcome = self.launch_from_host_queue(&inputs);
            drop(deferred);
            tasks_slot.fill(self.into_outcome(outcome));
        }));
        Ok(Stage::queued(slot, ticket))
    }

    fn launch_from_host_queue(&mut self, inputs: &DeferredInputs) -> LaunchOutcome<CallError> {
        let call = self.options.call_at(self.location);
        let mut end = OperationEnd::NotQueued;
        let launch = |op: &ValidatedOp<'_>| -> CallResult<()> {
            let guard = self.comm.lock_from_host_queue()?;
            for event in &inputs.ready {
                event.stream_wait(call.options.device.stream())?;
            }
            guard.note_streams_of_next(op.op(), &inputs.streams);
            let outcome = guard.run_owned(&call, op, &[]);
            end = outcome.end;
            outcome.result
        };
        let run = || self.comm.with_validated(&call, &mut *self.request, launch);
        let result = match catch_panic("a buffer", run) {
            // The caller has moved on and the peers count on this operation, so any error fails the group.
            Err(error) | Ok(Err(CallError::Final(error))) => Err(self.comm.fail(&error)),
            Ok(result) => result,
        };
        LaunchOutcome { result, end }
    }

    fn into_outcome(self, LaunchOutcome { result, end }: LaunchOutcome<CallError>) -> Outcome {
        let end = match end {
            OperationEnd::NotQueued => None,
            OperationEnd::At(end) => Some(end),
            OperationEnd::Unknown => {
                // Nothing will ever say that the device has finished with the buffers, so they are
                // leaked. The launch has failed, so nobody asks for the output.
                std::mem::forget(self.request);
                return Outcome { launched: Launched::new(Output::value(Box::new(()))), result };
            }
        };
        let mut launched = Launched::new(Output::buffers(LaunchedBuffers {
            request: self.request,
            group: self.comm.rank_info,
            end: end.as_ref().map(|end| Arc::clone(&end.event)),
        }));
        launched.streams = Some(self.streams);
        if let Some(end) = end {
            launched.in_flight.push(InFlight {
                comm: CommRef::new(self.comm),
                end,
                is_covered: false,
            });
        }
        Outcome { launched, result }
    }

    fn reject(self, error: CallError) -> Rejected<AnyValue> {
        Rejected { error: error.explain(), buffers: self.request.into_value() }
    }
}

/// The streams whose work so far an operation has to wait for.
fn producers(caller: &Device, op: &ValidatedOp<'_>) -> SmallVec<[Stream; 4]> {
    let mut streams = SmallVec::new();
    streams.push(caller.stream());
    streams.extend(op.owner_streams().filter(|&owner| owner != caller.stream()));
    // The continuation keeps its stream alive for as long as this thread is in it.
    if let Some(device) = continuation::current_stream()
        && device.id() == caller.id()
        && device.stream() != caller.stream()
    {
        streams.push(device.stream());
    }
    streams
}

/// The [`producers`] of an operation that is launched later. The host has none.
#[derive(Default)]
struct DeferredInputs {
    streams: Vec<Stream>,
    /// An event at the end of each stream, as it was at the time of the call.
    ready: Vec<Event>,
}

impl DeferredInputs {
    fn record(caller: &Device, op: &ValidatedOp<'_>) -> Result<Self> {
        let mut inputs = Self::default();
        if let Some(runtime) = caller.runtime() {
            for stream in producers(caller, op) {
                let event = Event::new(runtime)?;
                event.record(stream)?;
                inputs.streams.push(stream);
                inputs.ready.push(event);
            }
        }
        Ok(inputs)
    }
}

fn never_accessed() -> CallError {
    Error::new(ErrorKind::InvalidArgument, "a buffer's `with_raw` did not call its closure").into()
}
