//! Work that the backend has taken. It is complete on the host, or queued on a device.

use std::sync::Arc;
use std::time::Instant;

use rankwise_backend::Result;

use super::comm_ref::CommRef;
use super::output::{AnyValue, Conversion, Output};
use crate::engine::CompletionEvent;
use crate::memory::Device;
use crate::state::CallResult;

/// An operation or a continuation that is in a device's stream.
#[derive(Clone)]
pub(super) struct InFlight {
    pub comm: CommRef,
    pub end: CompletionEvent,
    /// Whether a later part of the same work waits for this one, so that other streams need not.
    pub is_covered: bool,
}

/// The streams that a continuation may be given.
#[derive(Clone)]
pub(super) struct ContinuationStreams {
    /// The first choice, since it holds up neither the caller's kernels nor the next collective.
    pub dedicated: Device,
    /// The handle's stream. It is used for buffers that cannot follow another stream.
    pub caller: Device,
}

/// Dropping it moves the output to its group's stash, since the device may still be using that.
pub(super) struct Launched {
    /// It is empty only once it has been moved out, on the way to this value's drop, and in the result of
    /// [`without_output`](Self::without_output). The box keeps the many moves of a `Launched` cheap.
    output: Option<Box<Output>>,
    pub in_flight: Vec<InFlight>,
    /// `None` if the work involves no group.
    pub streams: Option<ContinuationStreams>,
}

const HAS_OUTPUT: &str = "only methods that consume a `Launched` take its output";

impl Launched {
    pub fn new(output: Output) -> Self {
        Self { output: Some(Box::new(output)), in_flight: Vec::new(), streams: None }
    }

    /// Work that is complete when all of `parts` are. Its output is the list of theirs.
    pub fn all(parts: Vec<Self>) -> Self {
        let mut outputs = Vec::new();
        let mut in_flight = Vec::new();
        let mut streams: Option<ContinuationStreams> = None;
        for mut part in parts {
            outputs.push(*part.output.take().expect(HAS_OUTPUT));
            in_flight.append(&mut part.in_flight);
            // A continuation of the whole runs on the first device that any part has.
            let has_device = streams.as_ref().is_some_and(|streams| !streams.dedicated.is_host());
            if !has_device && part.streams.is_some() {
                streams = part.streams.take();
            }
        }
        Self { output: Some(Box::new(Output::list(outputs))), in_flight, streams }
    }

    /// A copy that can only be waited for.
    pub fn without_output(&self) -> Self {
        Self { output: None, in_flight: self.in_flight.clone(), streams: None }
    }

    pub fn output(&mut self) -> &mut Output {
        self.output.as_mut().expect(HAS_OUTPUT)
    }

    pub fn add_conversion(&mut self, conversion: Conversion) {
        self.output().add_conversion(conversion);
    }

    /// Blocks until the work is complete, and returns true. Returns false if `deadline` comes first.
    pub fn wait(&self, deadline: Option<Instant>) -> CallResult<bool> {
        for part in &self.in_flight {
            if !part.comm.wait_for(&part.end, deadline)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes the stream of `device` wait for the work. The host waits for any part on another device.
    pub fn order_before(&self, device: &Device) -> CallResult<()> {
        for InFlight { comm, end, is_covered } in &self.in_flight {
            if comm.rank_info.device != device.id() {
                comm.wait_for(end, None)?;
                continue;
            }
            // This reports a failure that is known already, and does not wait for one.
            if let Some(sequence) = end.sequence {
                comm.has_succeeded(sequence)?;
            }
            if !is_covered {
                end.event.stream_wait(device.stream())?;
            }
        }
        Ok(())
    }

    /// Hands the output over for use in the stream of `device`, and in the buffers' owner streams.
    pub fn into_value_on(mut self, device: &Device) -> CallResult<AnyValue> {
        self.order_before(device)?;
        self.output().order_owner_streams(device)?;
        Ok(self.into_value()?)
    }

    /// The work must be complete, or every stream that may free a buffer must be ordered after it.
    pub fn into_value(mut self) -> Result<AnyValue> {
        self.output.take().expect(HAS_OUTPUT).into_value()
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        if let Some(first) = self.in_flight.first()
            && let Some(output) = self.output.take()
        {
            let ends = self.in_flight.iter().map(|part| Arc::clone(&part.end.event)).collect();
            first.comm.stash.keep(output, ends);
        }
    }
}
