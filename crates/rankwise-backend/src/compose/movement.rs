//! The operations that compute nothing. They work on every backend, and with every element type.

use super::exchange::{Exchange, TransferList};
use super::{Composer, plan};
use crate::Direction::{Recv, Send};
use crate::operands::Operands;
use crate::{
    CommBackend, DType, Error, Op, OpKind, PYTORCH_HINT, Parts, ReduceOp, Result, Transfer,
};

impl<B: CommBackend> Composer<'_, B> {
    /// Copies what this rank sends to itself, and launches the other transfers. Those of a type that the
    /// backend lacks go as bytes, and their fingerprints still tell the types apart.
    ///
    /// # Safety
    /// As for [`step`](Self::step) with a batch of these transfers.
    pub(super) unsafe fn compose_transfers(&self, transfers: &[Transfer]) -> Result<()> {
        let own = |direction| {
            transfers.iter().filter(move |one| one.peer == self.rank && one.direction == direction)
        };
        for (send, recv) in own(Send).zip(own(Recv)) {
            // SAFETY: a copy needs equal lengths, and buffers that are the same or disjoint. Transfers
            // with this rank match in order and length, and overlap only in an in-place collective,
            // where both are this rank's own part.
            unsafe { self.copy(recv.buffer, send.buffer) }?;
        }
        let mut others = TransferList::new();
        for mut transfer in transfers.iter().copied().filter(|one| one.peer != self.rank) {
            if !self.moves(OpKind::Transfers, transfer.buffer.dtype()) {
                transfer.buffer = transfer.buffer.retyped_as_bytes();
            }
            others.push(transfer);
        }
        if others.is_empty() {
            return Ok(());
        }
        // SAFETY: neither leaving transfers out nor retyping them breaks a rule of the batch. Every
        // backend has transfers of bytes, so this is not composed again.
        unsafe { self.step(&Op::Transfers(&others)) }
    }

    /// Runs the backend's own collective on bytes if it has that, and otherwise transfers.
    ///
    /// # Safety
    /// As for [`step`](Self::step).
    pub(super) unsafe fn compose_movement(&self, op: &Op<'_>) -> Result<()> {
        if self.moves(op.kind(), DType::U8) {
            let operands = Operands::of(op);
            let element_bytes = operands.input.dtype().size();
            let mut input_counts = Vec::new();
            let mut output_counts = Vec::new();
            let as_bytes = Operands {
                input: operands.input.retyped_as_bytes(),
                input_parts: scaled(operands.input_parts, element_bytes, &mut input_counts),
                output: operands.output.retyped_as_bytes(),
                output_parts: scaled(operands.output_parts, element_bytes, &mut output_counts),
                ..operands
            };
            // SAFETY: the buffers and their parts cover the same memory as those of `op`.
            return unsafe { self.step_on(op.kind(), as_bytes) };
        }
        // SAFETY: each algorithm gets the operands of `op`, and the last only reads its inputs and writes
        // disjoint parts of its output.
        unsafe {
            match *op {
                Op::Broadcast { buffer, root } => self.compose_broadcast(buffer, root),
                Op::AllGather { input, output, parts }
                    if plan::gathers_in_rounds(self.size, output.byte_len())
                        && self.may_repack() =>
                {
                    self.deliver(&self.gather_in_rounds(input, parts)?, output, parts)
                }
                // With uneven parts, a rank would not know the lengths of those that it forwards.
                Op::AllToAll { input, input_parts: parts @ Parts::Even(_), output, .. }
                    if plan::exchanges_in_rounds(self.size, input.byte_len() / self.size)
                        && self.may_repack() =>
                {
                    self.deliver(&self.exchange_in_rounds(input, parts)?, output, parts)
                }
                _ => {
                    let exchange = Exchange::for_data_movement(
                        op,
                        self.rank,
                        self.size,
                        self.launch.fingerprint,
                    );
                    self.step(&exchange.ok_or_else(|| Error::unsupported(op.kind()))?.op())
                }
            }
        }
    }

    /// Whether parts may be copied together and forwarded. On a device each copy would be a launch, and a
    /// PyTorch rank expects one plain transfer for each part.
    fn may_repack(&self) -> bool {
        self.device.is_none() && !self.info.hints.iter().any(|hint| hint == PYTORCH_HINT)
    }

    /// # Safety
    /// As for [`step`](Self::step) with a barrier.
    pub(super) unsafe fn compose_barrier(&self) -> Result<()> {
        // A backend may skip an empty operation, so this moves one element. The sum of one float is
        // also what matches the barrier of a PyTorch rank.
        let scratch = self.scratch(DType::F32, 2)?;
        let input = scratch.buffer.slice(0..1);
        let output = scratch.buffer.slice(1..2);
        if self.device.is_none() {
            // The peers must not get what the memory held before.
            // SAFETY: this is scratch memory on the host.
            unsafe { input.as_bytes_mut() }.fill(0);
        }
        if self.info.implements(OpKind::AllReduce, DType::F32, ReduceOp::Sum) {
            // SAFETY: the buffers are disjoint and equally long, and are freed in the stream's order.
            return unsafe { self.step(&Op::AllReduce { input, output, op: ReduceOp::Sum }) };
        }
        // This is a dissemination barrier. After the round at distance d, a rank has heard from the
        // 2d - 1 ranks before it.
        for distance in plan::distances(self.size) {
            // SAFETY: the two buffers are disjoint, and are freed in the stream's order.
            unsafe { self.shift(distance, input, output) }?;
        }
        Ok(())
    }
}

/// `parts` with each count multiplied by `factor`. Uneven counts are kept in `storage`.
fn scaled<'a>(parts: Parts<'_>, factor: usize, storage: &'a mut Vec<usize>) -> Parts<'a> {
    match parts {
        Parts::Even(count) => Parts::Even(count * factor),
        Parts::Uneven(counts) => {
            storage.extend(counts.iter().map(|count| count * factor));
            Parts::Uneven(storage)
        }
    }
}
