//! The operations that compute. On the host the processor does that; on a device, another reducing
//! operation of the backend has to. `refusal.rs` says beforehand whether there is one.

use super::Composer;
use crate::Direction::{Recv, Send};
use crate::operands::Operands;
use crate::reduce::{Reducer, scale};
use crate::{CommBackend, DType, Error, Op, OpKind, Parts, ReduceOp, Result};

impl<B: CommBackend> Composer<'_, B> {
    /// # Safety
    /// As for [`step`](Self::step) with the operation of `kind` on `operands`.
    pub(super) unsafe fn compose_reduction(
        &self,
        kind: OpKind,
        operands: Operands<'_>,
    ) -> Result<()> {
        let Operands { input, output, reduction, .. } = operands;
        if input.dtype() == DType::Bool {
            let as_bytes = Operands {
                input: input.retyped_as_bytes(),
                output: output.retyped_as_bytes(),
                reduction: reduction.on_bool_bytes(),
                ..operands
            };
            // SAFETY: a `bool` is one byte, so the buffers and their parts cover the same memory.
            return unsafe { self.step_on(kind, as_bytes) };
        }
        // SAFETY: the operation is passed on unchanged, and the memory is of the kind that each needs.
        unsafe {
            if self.device.is_some() {
                self.reduce_on_device(kind, operands)
            } else if reduction == ReduceOp::PreMulSum {
                self.scale_and_sum_on_host(kind, operands)
            } else {
                self.reduce_on_host(kind, operands)
            }
        }
    }

    /// # Safety
    /// As for [`compose_reduction`](Self::compose_reduction), on a device.
    unsafe fn reduce_on_device(&self, kind: OpKind, operands: Operands<'_>) -> Result<()> {
        let Operands { input, input_parts, output, reduction: op, root, .. } = operands;
        let has = |kind| self.info.implements(kind, input.dtype(), op);
        match kind {
            OpKind::ReduceScatter | OpKind::ReduceScatterUneven => {
                for (root, input) in input_parts.split(input, self.size).enumerate() {
                    let output = if root == self.rank { output } else { output.slice(0..0) };
                    // SAFETY: a reduce needs an output as long as its input on the root, and an empty
                    // one elsewhere. A reduce-scatter's output is as long as this rank's part.
                    unsafe { self.step(&Op::Reduce { input, output, op, root }) }?;
                }
                Ok(())
            }
            OpKind::AllReduce if has(OpKind::Reduce) => {
                let on_root = if self.rank == 0 { output } else { output.slice(0..0) };
                // SAFETY: the output is as long as the input, and is the same buffer or disjoint.
                unsafe {
                    self.step(&Op::Reduce { input, output: on_root, op, root: 0 })?;
                    self.step(&Op::Broadcast { buffer: output, root: 0 })
                }
            }
            OpKind::Reduce if has(OpKind::AllReduce) => {
                let is_root = root == self.rank;
                let discarded =
                    self.scratch(input.dtype(), if is_root { 0 } else { input.len() })?;
                let output = if is_root { output } else { discarded.buffer };
                // SAFETY: on every rank the output is now as long as the input.
                unsafe { self.step(&Op::AllReduce { input, output, op }) }
            }
            _ => Err(Error::unsupported(format_args!("{kind}({op}) of {}", input.dtype()))),
        }
    }

    /// # Safety
    /// As for [`compose_reduction`](Self::compose_reduction), on the host.
    unsafe fn scale_and_sum_on_host(&self, kind: OpKind, operands: Operands<'_>) -> Result<()> {
        let Operands { input, output, .. } = operands;
        let factor = self.launch.factor()?;
        // Only an all-reduce has an output on every rank that can hold the whole scaled input.
        let is_all_reduce = kind == OpKind::AllReduce;
        let scratch = self.scratch(input.dtype(), if is_all_reduce { 0 } else { input.len() })?;
        let scaled = if is_all_reduce { output } else { scratch.buffer };
        // SAFETY: `scaled` is host memory as long as the input. It is either new, or an all-reduce's
        // output, which is the input or disjoint from it, and which makes the step one in place.
        unsafe {
            scale(input, scaled, factor)?;
            self.step_on(kind, Operands { input: scaled, reduction: ReduceOp::Sum, ..operands })
        }
    }

    /// # Safety
    /// As for [`compose_reduction`](Self::compose_reduction), on the host.
    unsafe fn reduce_on_host(&self, kind: OpKind, operands: Operands<'_>) -> Result<()> {
        let Operands { input, output, reduction: op, root, .. } = operands;
        if matches!(kind, OpKind::ReduceScatter | OpKind::ReduceScatterUneven) {
            // SAFETY: these are the operands of the caller's reduce-scatter.
            return unsafe { self.reduce_scatter_on_host(operands) };
        }
        let parts = Parts::Uneven(&balanced_counts(input.len(), self.size));
        if kind == OpKind::AllReduce {
            let own = parts.of(output, self.rank);
            // SAFETY: the counts add up to the length of both buffers. `own` is this rank's part of the
            // output, which is the one overlap that either step allows.
            return unsafe {
                self.step(&Op::ReduceScatter { input, output: own, parts, op })?;
                self.step(&Op::AllGather { input: own, output, parts })
            };
        }
        let own = self.scratch(input.dtype(), parts.count(self.rank))?;
        // SAFETY: the counts add up to the input's length, and `own` is new memory of this rank's count.
        // Host operations are done when they return, before it is freed.
        unsafe {
            self.step(&Op::ReduceScatter { input, output: own.buffer, parts, op })?;
            self.step(&Op::Gather { input: own.buffer, output, parts, root })
        }
    }

    /// Receives every rank's operand for this rank's part, and reduces them in rank order.
    ///
    /// # Safety
    /// As for [`step`](Self::step) with a reduce-scatter on `operands`, on the host.
    unsafe fn reduce_scatter_on_host(&self, operands: Operands<'_>) -> Result<()> {
        let Operands { input, input_parts, output, reduction, .. } = operands;
        let len = output.len();
        let received = self.scratch(input.dtype(), len.saturating_mul(self.size))?;
        let mut exchange = self.exchange();
        exchange.add_parts(Send, input, input_parts);
        exchange.add_parts(Recv, received.buffer, Parts::Even(len));
        // SAFETY: the batch reads the input, and writes disjoint parts of new memory.
        unsafe { self.step(&exchange.op()) }?;

        let sources = Parts::Even(len).split(received.buffer, self.size);
        let sources: Vec<_> = sources.map(|source| source.ptr().cast_const()).collect();
        let reducer = Reducer::new(input.dtype(), reduction)?;
        // SAFETY: the reducer needs `len` elements of host memory behind each pointer. The sources are
        // parts of that length, and the output has it by definition.
        unsafe { reducer.run(&sources, &[output.ptr()], len) };
        Ok(())
    }
}

/// Divides `len` elements among `size` ranks as evenly as possible.
fn balanced_counts(len: usize, size: usize) -> Vec<usize> {
    (0..size).map(|rank| len / size + usize::from(rank < len % size)).collect()
}
