//! Calls that launch several operations, such as a length and then that many bytes.

use rankwise_backend::{DType, Element, Result};

use super::GroupHandle;
use crate::engine::LaunchGuard;
use crate::memory::DeviceBuffer;
use crate::op::{Call, Collective, Composite, InPlace, OutOfPlace, RankInfo, Request};
use crate::state::{CallError, CallResult};

/// A composite call under way. It holds the launch lock, so no other thread's operation gets between
/// its steps.
pub(crate) struct CompositeCall<'a> {
    pub guard: LaunchGuard<'a>,
    call: Call<'a>,
    group: RankInfo,
}

impl GroupHandle {
    /// Runs `steps`, unless `argument_check` has failed.
    ///
    /// A rank that stopped half way would leave its peers waiting, so any error in the steps fails the
    /// group.
    #[track_caller]
    pub fn run_composite<R>(
        &self,
        composite: Composite,
        argument_check: Result<()>,
        steps: impl FnOnce(&CompositeCall<'_>) -> CallResult<R>,
    ) -> Result<R> {
        let call = Call { composite: Some(composite), ..self.options.call() };
        argument_check.map_err(|error| call.add_context(composite.name(), error))?;
        let guard = self.comm.lock().map_err(CallError::explain)?;
        let running = CompositeCall { guard, call, group: self.comm.rank_info };
        let result = match steps(&running) {
            Err(CallError::Final(error)) => {
                Err(self.comm.fail(&call.add_context(composite.name(), error)))
            }
            result => result,
        };
        drop(running);
        result.map_err(CallError::explain)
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

    /// The root's `bytes`.
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> CallResult<Vec<u8>> {
        let is_root = self.group.rank == root;
        let mut len = self.upload(&[bytes.len() as u64])?;
        self.run(&mut InPlace::new(Collective::Broadcast { root }, &mut len))?;
        let len = self.download::<u64>(&len)?[0] as usize;
        let mut data = if is_root { self.upload(bytes)? } else { self.scratch(DType::U8, len)? };
        self.run(&mut InPlace::new(Collective::Broadcast { root }, &mut data))?;
        if !is_root {
            return self.download(&data);
        }
        // The root frees its copy before it makes the one that it returns.
        self.guard.synchronize()?;
        drop(data);
        Ok(bytes.to_vec())
    }

    /// Every rank's `own` words, in rank order.
    pub fn all_gather_words(&self, own: &[u64]) -> CallResult<Vec<u64>> {
        let mut all = self.scratch(DType::U64, own.len() * self.group.size)?;
        let all_gather = Collective::AllGather { counts: None };
        self.run(&mut OutOfPlace::new(all_gather, self.upload(own)?, &mut all))?;
        self.download(&all)
    }
}
