//! Buffers that the backend has registered.

use rankwise_backend::{CommBackend, DType, Deadline, Error, ErrorKind, RankList, Result, Scalar};
use rankwise_util::strict_plurality;

use super::composite::CompositeCall;
use super::{GroupHandle, ProcessGroup};
use crate::config::timeouts::DEFAULT_TIMEOUT;
use crate::memory::{DeviceBuffer, Registration};
use crate::op::Composite;
use crate::state::CallResult;
use crate::util::error::invalid_argument;
use crate::util::panic::catch_backend_panic;
use crate::util::thread;

impl<B: CommBackend> ProcessGroup<B> {
    /// `len` zeros in memory that this group's backend has registered, or in ordinary memory if the backend
    /// has no such thing. All ranks call this, with the same size. It blocks the host and is slow, so
    /// keep the buffer.
    ///
    /// A backend can spare a collective its staging if all ranks pass the buffers that one call of `alloc` gave
    /// them. Any other mix works on `shm`, but is a [mismatch](ErrorKind::Mismatch) on `nccl` and
    /// `cuda-ipc`. On `shm`, an all-reduce is spared only if its output is a whole buffer.
    ///
    /// In a job with PyTorch ranks, it involves no other rank and gives ordinary memory.
    ///
    /// The buffer may outlive the group. On a device, its memory is freed by the next `alloc` after all ranks
    /// have dropped it, or else with the group; and if the group fails, no other takes the buffer.
    ///
    /// ```
    /// use rankwise::{Device, ReduceOp};
    ///
    /// rankwise::local(2, |_| Ok(Device::host()), |group| {
    ///     let mut gradients = group.alloc::<f32>(1 << 20)?;
    ///     gradients.as_mut_slice::<f32>()?.fill(1.5);
    ///     group.all_reduce(&mut gradients, ReduceOp::Sum)?;
    ///     assert_eq!(gradients.as_slice::<f32>()?[0], 3.0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "ncclMemAlloc", alias = "ncclCommRegister", alias = "MPI_Win_allocate_shared")]
    pub fn alloc<T: Scalar>(&self, len: usize) -> Result<DeviceBuffer> {
        self.handle.alloc(T::SCALAR_TYPE, len)
    }

    /// Like [`alloc`](Self::alloc), for a type that is known only at run time.
    #[doc(hidden)]
    #[track_caller]
    pub fn alloc_dtype(&self, dtype: DType, len: usize) -> Result<DeviceBuffer> {
        self.handle.alloc(dtype, len)
    }
}

impl GroupHandle {
    #[track_caller]
    fn alloc(&self, dtype: DType, len: usize) -> Result<DeviceBuffer> {
        let device = &self.options.device;
        self.comm.state.check_not_inherited()?;
        // The Python ranks of a PyTorch job have no call to match this one.
        if self.comm.state.job.info.pytorch.is_some() {
            return DeviceBuffer::zeroed(device, dtype, len);
        }
        let argument_check = if device.is_capturing() {
            Err(invalid_argument("the stream is capturing; allocate before the capture"))
        } else {
            DeviceBuffer::check_len(dtype, len)
        };
        self.run_composite(Composite::Alloc, argument_check, |call| {
            let bytes = len * dtype.size();
            self.agree_and_release(call, bytes)?;
            let interrupt = || self.comm.state.check_not_ended_unexplained();
            let deadline = Deadline::new(self.options.timeout).or_when(&interrupt);
            let backend = &self.comm.context.backend;
            let memory = catch_backend_panic(|| {
                if bytes == 0 {
                    return Ok(None);
                }
                device.bind()?;
                // SAFETY: the ranks have agreed on the size, and waited for all earlier operations. The call
                // holds the launch lock of a usable group. `Allocations` and `Registration` drop the memory.
                unsafe { backend.alloc(call.guard.backend_comm(), bytes, &deadline) }
            });
            let buffer = memory.and_then(|memory| match memory {
                Some(memory) => self.comm.allocations.add(device, memory, dtype, len),
                None => DeviceBuffer::zeroed(device, dtype, len),
            });
            buffer.map_err(|error| self.comm.fail_during(call.describe("alloc"), error))
        })
    }

    /// Checks that all ranks ask for `bytes`, and frees the memory that all of them have finished with.
    fn agree_and_release(&self, call: &CompositeCall<'_>, bytes: usize) -> CallResult<()> {
        // Earlier operations on a dropped buffer have to be over before it counts as unused.
        call.guard.synchronize()?;
        let mut unused = self.comm.allocations.unused_bits();
        let own_words = [&[bytes as u64], &unused[..]].concat();
        let all_words = call.all_gather_words(&own_words)?;
        let mut sizes = Vec::new();
        for words in all_words.chunks(own_words.len()) {
            sizes.push(words[0]);
            for (common, theirs) in unused.iter_mut().zip(&words[1..]) {
                *common &= theirs;
            }
        }
        if sizes.iter().any(|&size| size != bytes as u64) {
            return Err(size_mismatch(&sizes, &self.comm.state.info.members).into());
        }
        Ok(self.free_in_order(self.comm.allocations.take(&unused))?)
    }

    /// Freeing may wait for a peer or for the device, so it runs on a thread that can be left behind.
    fn free_in_order(&self, unused: Vec<Registration>) -> Result<()> {
        if unused.is_empty() {
            return Ok(());
        }
        let device = self.options.device.clone();
        let free = move || {
            catch_backend_panic(|| {
                device.bind()?;
                unused.into_iter().for_each(Registration::free_now);
                Ok(())
            })
        };
        let timeout = self.options.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let result = thread::run_with_timeout("free", timeout, free)?;
        result.unwrap_or_else(|| Err(Error::timed_out(timeout).context("freeing dropped buffers")))
    }
}

/// Blames the ranks that did not ask for the most common size, or all ranks in a tie.
fn size_mismatch(sizes: &[u64], members: &[usize]) -> Error {
    let mut message = "ranks disagree about the size; all must ask for the same:".to_owned();
    let mut distinct = sizes.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    let mut at_fault = Vec::new();
    for size in &distinct {
        let ranks = members.iter().zip(sizes).filter(|(_, theirs)| *theirs == size);
        let ranks: Vec<usize> = ranks.map(|(&member, _)| member).collect();
        message += &format!("\n  {}: {size} bytes", RankList(&ranks));
        if strict_plurality(sizes) != Some(size) {
            at_fault.extend(ranks);
        }
    }
    Error::new(ErrorKind::Mismatch, message).with_ranks(at_fault)
}
