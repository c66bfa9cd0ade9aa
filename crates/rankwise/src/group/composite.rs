//! Calls that launch several operations, such as a length and then that many bytes.

use std::sync::Arc;

use rankwise_backend::{DType, Element, Result};

use crate::engine::{LaunchGuard, OwnedComm};
use crate::memory::DeviceBuffer;
use crate::op::{Call, CallOptions, Collective, Composite, OutOfPlace, RankInfo, Request};
use crate::state::{CallError, CallResult};
use crate::util::error::invalid_argument;
use crate::work::{Work, submit_task};

/// A composite call under way. It holds the launch lock, so no other thread's operation gets between
/// its steps.
pub(crate) struct CompositeCall<'a> {
    pub guard: LaunchGuard<'a>,
    call: Call<'a>,
    pub(super) group: RankInfo,
}

/// Runs `steps`, unless `argument_check` has failed.
///
/// A rank that stopped half way would leave its peers waiting, so any error in the steps fails the group.
pub(super) fn run_composite<R>(
    comm: &OwnedComm,
    call: Call<'_>,
    composite: Composite,
    argument_check: Result<()>,
    steps: impl FnOnce(&CompositeCall<'_>) -> CallResult<R>,
) -> Result<R> {
    argument_check.map_err(|error| call.add_context(composite.name(), error))?;
    let guard = comm.lock().map_err(CallError::explain)?;
    run_steps(comm, guard, call, composite, steps).map_err(CallError::explain)
}

/// Like [`run_composite`], in the background. On a device the steps run in the group's
/// communication stream.
pub(super) fn start_composite<R: Send + 'static>(
    comm: &Arc<OwnedComm>,
    call: &Call<'_>,
    composite: Composite,
    argument_check: Result<()>,
    steps: impl FnOnce(&CompositeCall<'_>) -> CallResult<R> + Send + 'static,
) -> Result<Work<R>> {
    argument_check
        .and_then(|()| check_can_start(comm, call))
        .map_err(|error| call.add_context(composite.name(), error))?;
    let options = CallOptions { device: comm.comm_stream.clone(), ..call.options.clone() };
    let location = call.location;
    submit_task(comm, move |comm| {
        run_steps(comm, comm.lock_from_host_queue()?, options.call_at(location), composite, steps)
    })
}

/// Fails where another thread may not launch operations for the caller.
pub(super) fn check_can_start(comm: &OwnedComm, call: &Call<'_>) -> Result<()> {
    comm.state.check_not_inherited()?;
    if call.options.device.is_capturing() {
        return Err(invalid_argument("the stream is capturing; end the capture first"));
    }
    // Another group's operation could get between the steps on one rank and not on the next, which
    // would deadlock them.
    if comm.launch_order().is_shared() {
        return Err(invalid_argument(
            "on a device this cannot be started in a group that shares its launch order with its \
             parent or children; use a link, or a group of its own that has called run_apart",
        ));
    }
    Ok(())
}

fn run_steps<R>(
    comm: &OwnedComm,
    guard: LaunchGuard<'_>,
    call: Call<'_>,
    composite: Composite,
    steps: impl FnOnce(&CompositeCall<'_>) -> CallResult<R>,
) -> CallResult<R> {
    let call = Call { composite: Some(composite), ..call };
    let running = CompositeCall { guard, call, group: comm.rank_info };
    match steps(&running) {
        Err(CallError::Final(error)) => Err(comm.fail(&call.add_context(composite.name(), error))),
        result => result,
    }
}

impl CompositeCall<'_> {
    pub fn run(&self, request: &mut dyn Request) -> CallResult<()> {
        self.guard.run(&self.call, request)
    }

    /// Such as `alloc at main.rs:9`.
    pub fn describe(&self, method: &str) -> String {
        self.call.describe(method)
    }

    /// A copy of `values` on the group's device.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<DeviceBuffer> {
        DeviceBuffer::from_slice(&self.call.options.device, values)
    }

    /// Memory on the group's device for an operation to fill.
    pub fn scratch(&self, dtype: DType, len: usize) -> Result<DeviceBuffer> {
        DeviceBuffer::scratch(&self.call.options.device, dtype, len)
    }

    /// Waits for the steps so far, and copies `buffer` to the host.
    pub fn download<T: Element>(&self, buffer: &DeviceBuffer) -> CallResult<Vec<T>> {
        self.guard.synchronize()?;
        Ok(buffer.to_vec()?)
    }

    /// Every rank's `own` words, in rank order.
    pub fn all_gather_words(&self, own: &[u64]) -> CallResult<Vec<u64>> {
        let mut all = self.scratch(DType::U64, own.len() * self.group.size)?;
        let all_gather = Collective::AllGather { counts: None };
        self.run(&mut OutOfPlace::new(all_gather, self.upload(own)?, &mut all))?;
        self.download(&all)
    }
}
