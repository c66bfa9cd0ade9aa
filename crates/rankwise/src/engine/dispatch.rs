//! Hands an operation to the backend, or builds it from operations that the backend has.

use rankwise_backend::Direction::{Recv, Send};
use rankwise_backend::reduce::Reducer;
use rankwise_backend::{
    AnyComm, CommBackend, DType, Deadline, Error, Launch, Op, OpKind, Parts, RawBuffer, ReduceOp,
    Result, Transfer,
};

use super::SharedContext;
use super::compose::{Exchange, balanced_counts};
use crate::memory::{Device, DeviceBuffer};
use crate::op::{RankInfo, TransferList};

/// What all steps of one operation have in common.
pub(super) struct Dispatcher<'a> {
    pub context: &'a SharedContext,
    pub backend_comm: &'a AnyComm,
    pub group: &'a RankInfo,
    /// The steps go into this device's stream.
    pub device: &'a Device,
    pub sequence: u64,
    pub fingerprint: u64,
    pub deadline: &'a Deadline<'a>,
}

impl Dispatcher<'_> {
    /// # Safety
    /// The contract of [`CommBackend::launch`] holds, with two exceptions: `op` may be of a kind that
    /// the backend lacks, and it may hold matched transfers between this rank and itself.
    #[inline]
    pub unsafe fn run(&self, op: &Op<'_>) -> Result<()> {
        match op {
            Op::Transfers([]) => Ok(()),
            Op::Transfers(transfers) if transfers.iter().any(|one| one.peer == self.group.rank) => {
                // SAFETY: the transfers are those of `op`, for which the caller meets the contract.
                unsafe { self.run_with_own_transfers(transfers) }
            }
            _ if self.context.backend_info.supports(op.kind()) => {
                let stream = self.device.stream();
                let launch =
                    Launch::new(op, self.sequence, self.fingerprint, self.deadline, stream);
                // SAFETY: the caller meets the contract but for the two exceptions, and the guards of
                // this arm and the one before have ruled those out.
                unsafe { self.context.backend.launch(self.backend_comm, &launch) }
            }
            // SAFETY: `compose` has this method's contract, and gets the same operation.
            _ => unsafe { self.compose(op) },
        }
    }

    /// Copies what this rank sends to itself, and launches the other transfers.
    ///
    /// # Safety
    /// As for [`run`](Self::run) with a batch of these transfers.
    #[inline(never)]
    unsafe fn run_with_own_transfers(&self, transfers: &[Transfer]) -> Result<()> {
        let rank = self.group.rank;
        let own = |direction| {
            transfers.iter().filter(move |one| one.peer == rank && one.direction == direction)
        };
        for (send, recv) in own(Send).zip(own(Recv)) {
            // SAFETY: a copy needs equal lengths, and buffers that are the same or disjoint. Transfers
            // with this rank match in order and length, and overlap only in an in-place collective,
            // where both are this rank's own part.
            unsafe { self.device.copy(recv.buffer, send.buffer) }?;
        }
        let others: TransferList =
            transfers.iter().filter(|one| one.peer != rank).copied().collect();
        // SAFETY: leaving transfers out of a batch breaks none of its rules.
        unsafe { self.run(&Op::Transfers(&others)) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn compose(&self, op: &Op<'_>) -> Result<()> {
        if let Some(exchange) = Exchange::for_data_movement(op, self.group, self.fingerprint) {
            // SAFETY: the batch only reads the inputs of `op`, and writes disjoint parts of its output.
            return unsafe { self.run(&exchange.op()) };
        }
        let RankInfo { rank, size, .. } = *self.group;
        match *op {
            // SAFETY: a barrier has no buffers, and the caller meets the rest of the contract.
            Op::Barrier => unsafe { self.barrier() },
            Op::ReduceScatter { input, output, parts, op } if self.device.is_host() => {
                // SAFETY: these are the fields of the caller's operation, which is on the host.
                unsafe { self.reduce_scatter_on_host(input, output, parts, op) }
            }
            Op::ReduceScatter { input, output, parts, op } => {
                for (root, input) in parts.split(input, size).enumerate() {
                    let output = if root == rank { output } else { output.slice(0..0) };
                    // SAFETY: a reduce needs an output as long as its input on the root, and an empty
                    // one elsewhere. A reduce-scatter's output is as long as this rank's part.
                    unsafe { self.run(&Op::Reduce { input, output, op, root }) }?;
                }
                Ok(())
            }
            Op::AllReduce { input, output, op } if self.device.is_host() => {
                let parts = Parts::Uneven(&balanced_counts(input.len(), size));
                let own = parts.of(output, rank);
                // SAFETY: the counts add up to the length of both buffers. `own` is this rank's part
                // of the output, which is the one overlap that either step allows.
                unsafe {
                    self.run(&Op::ReduceScatter { input, output: own, parts, op })?;
                    self.run(&Op::AllGather { input: own, output, parts })
                }
            }
            Op::Reduce { input, output, op, root } if self.device.is_host() => {
                let parts = Parts::Uneven(&balanced_counts(input.len(), size));
                let own = DeviceBuffer::scratch(self.device, input.dtype(), parts.count(rank))?;
                // SAFETY: the counts add up to the input's length, and `own` is new memory of this
                // rank's count. Host operations are done when they return, before it is freed.
                unsafe {
                    self.run(&Op::ReduceScatter { input, output: own.raw(), parts, op })?;
                    self.run(&Op::Gather { input: own.raw(), output, parts, root })
                }
            }
            _ => Err(Error::unsupported(op.kind())),
        }
    }

    /// # Safety
    /// As for [`run`](Self::run) with a barrier.
    unsafe fn barrier(&self) -> Result<()> {
        // A backend may skip an empty operation, so this moves one element. The sum of one float is
        // also what matches the barrier of a PyTorch rank.
        let scratch = DeviceBuffer::scratch(self.device, DType::F32, 2)?;
        let input = scratch.raw().slice(0..1);
        let output = scratch.raw().slice(1..2);
        if self.context.backend_info.supports(OpKind::AllReduce) {
            // SAFETY: the buffers are disjoint and equally long, and are freed in the stream's order.
            return unsafe { self.run(&Op::AllReduce { input, output, op: ReduceOp::Sum }) };
        }
        // This is a dissemination barrier. After the round at distance d, a rank has heard from the
        // 2d - 1 ranks before it.
        let RankInfo { rank, size, .. } = *self.group;
        let mut distance = 1;
        while distance < size {
            let mut exchange = Exchange::new(self.group, self.fingerprint);
            exchange.add(Send, (rank + distance) % size, input);
            exchange.add(Recv, (rank + size - distance) % size, output);
            // SAFETY: the two buffers are disjoint, and are freed in the stream's order.
            unsafe { self.run(&exchange.op()) }?;
            distance *= 2;
        }
        Ok(())
    }

    /// Receives every rank's operand for this rank's part, and reduces them in rank order.
    ///
    /// # Safety
    /// As for [`run`](Self::run) with a reduce-scatter of these arguments, in host memory.
    unsafe fn reduce_scatter_on_host(
        &self,
        input: RawBuffer,
        output: RawBuffer,
        parts: Parts<'_>,
        op: ReduceOp,
    ) -> Result<()> {
        let size = self.group.size;
        let len = output.len();
        let operands = DeviceBuffer::scratch(self.device, input.dtype(), len.saturating_mul(size))?;
        let mut exchange = Exchange::new(self.group, self.fingerprint);
        exchange.add_parts(Send, input, parts);
        exchange.add_parts(Recv, operands.raw(), Parts::Even(len));
        // SAFETY: the batch reads the input, and writes disjoint parts of new memory.
        unsafe { self.run(&exchange.op()) }?;

        let sources = Parts::Even(len).split(operands.raw(), size);
        let sources: Vec<_> = sources.map(|source| source.ptr().cast_const()).collect();
        let reducer = Reducer::new(input.dtype(), op)?;
        // SAFETY: the reducer needs `len` elements of host memory behind each pointer. The sources are
        // parts of that length, and the output has it by definition.
        unsafe { reducer.run(&sources, &[output.ptr()], len) };
        Ok(())
    }
}
