//! Runs the closure of a `then` or an `and_then`, always on an application's thread.
//!
//! On a device the closure runs without waiting for the operation. It gets a stream that is ordered
//! after the operation, and whatever it queues there becomes part of the work.

use std::cell::RefCell;
use std::cmp::Reverse;

use rankwise_backend::Result;

use super::launched::{ContinuationStreams, InFlight, Launched};
use super::output::AnyValue;
use crate::memory::Device;
use crate::state::CallResult;
use crate::util::panic::catch_panic;

thread_local! {
    static CURRENT_STREAM: RefCell<Option<Device>> = const { RefCell::new(None) };
}

/// The stream of the continuation that this thread is running. An operation that the continuation
/// starts has to wait for the kernels in it.
pub(super) fn current_stream() -> Option<Device> {
    CURRENT_STREAM.try_with(|device| device.borrow().clone()).ok().flatten()
}

/// What a continuation has returned.
pub(super) struct Continued<R> {
    pub result: R,
    pub earlier: EarlierWork,
}

/// The work up to and including a continuation, which the continuation's result has to wait for too.
pub(super) struct EarlierWork {
    in_flight: Vec<InFlight>,
    streams: Option<ContinuationStreams>,
}

impl EarlierWork {
    pub fn attach_to(self, later: &mut Launched) {
        later.in_flight.extend(self.in_flight);
        if later.streams.is_none() {
            later.streams = self.streams;
        }
    }
}

/// Calls `next` with the output of `launched`, and the stream for its kernels.
pub(super) fn run<R>(
    mut launched: Launched,
    next: impl FnOnce(AnyValue, &Device) -> Result<R>,
) -> CallResult<Continued<R>> {
    let mut in_flight = launched.in_flight.clone();
    let mut streams = launched.streams.take();
    let (value, device) = hand_over(launched, streams.as_ref())?;

    let outer_stream = CURRENT_STREAM.replace(Some(device.clone()));
    let result = catch_panic("a continuation", || next(value, &device));
    CURRENT_STREAM.set(outer_stream);

    add_end_of_continuation(&mut in_flight, &device)?;
    // A further continuation stays in the same stream, where it needs no event to come after this one.
    if let Some(streams) = &mut streams {
        streams.dedicated = device;
    }
    Ok(Continued { result: result??, earlier: EarlierWork { in_flight, streams } })
}

/// Chooses the continuation's stream. Returns the output, which is ready for use there, and that stream.
fn hand_over(
    mut launched: Launched,
    streams: Option<&ContinuationStreams>,
) -> CallResult<(AnyValue, Device)> {
    let Some(ContinuationStreams { dedicated, caller }) = streams else {
        return Ok((launched.into_value()?, Device::host()));
    };
    launched.order_before(dedicated)?;
    if launched.output().follow(dedicated)? {
        return Ok((launched.into_value()?, dedicated.clone()));
    }
    // Such a buffer could be freed in the handle's stream while the dedicated stream still used it.
    Ok((launched.into_value_on(caller)?, caller.clone()))
}

fn add_end_of_continuation(in_flight: &mut Vec<InFlight>, device: &Device) -> Result<()> {
    let Some(part) = in_flight.iter().find(|part| part.comm.rank_info.device == device.id()) else {
        return Ok(());
    };
    let comm = part.comm.clone();
    let end = comm.record_continuation_end(device)?;
    for part in in_flight.iter_mut() {
        part.is_covered = true;
    }
    // The parts before stay only to report a failure, and a group's latest operation does that for all
    // of its earlier ones. Without this, a long chain would take quadratic time.
    in_flight.retain(|part| part.end.sequence.is_some());
    in_flight.sort_by_key(|part| (part.comm.state.info.id, Reverse(part.end.sequence)));
    in_flight.dedup_by_key(|part| part.comm.state.info.id);
    in_flight.push(InFlight { comm, end, is_covered: false });
    Ok(())
}
