//! The operations that compute. On the host the processor does that; on a device, another reducing
//! operation of the backend has to. `refusal.rs` says beforehand whether there is one.

use super::{Composer, plan};
use crate::operands::Operands;
use crate::reduce::scale;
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
                let piece_len = plan::device_piece_len(input.dtype());
                let discarded_len = if is_root { 0 } else { piece_len.min(input.len()) };
                let discarded = self.scratch(input.dtype(), discarded_len)?;
                for range in plan::pieces(input.len(), piece_len) {
                    let input = input.slice(range.clone());
                    let output = if is_root {
                        output.slice(range)
                    } else {
                        discarded.buffer.slice(0..input.len())
                    };
                    // SAFETY: on every rank the output is now as long as the input.
                    unsafe { self.step(&Op::AllReduce { input, output, op }) }?;
                }
                Ok(())
            }
            _ => Err(Error::unsupported(format_args!("{kind}({op}) of {}", input.dtype()))),
        }
    }

    /// # Safety
    /// As for [`compose_reduction`](Self::compose_reduction), on the host.
    unsafe fn scale_and_sum_on_host(&self, kind: OpKind, operands: Operands<'_>) -> Result<()> {
        let Operands { input, input_parts, output, root, .. } = operands;
        let (dtype, op) = (input.dtype(), ReduceOp::Sum);
        let factor = self.launch.premul_factor()?;
        if kind == OpKind::AllReduce {
            // SAFETY: the output is as long as the input, and is the same buffer or disjoint.
            return unsafe {
                scale(input, output, factor)?;
                self.step(&Op::AllReduce { input: output, output, op })
            };
        }
        // The other operations have no output that can hold the whole scaled input.
        let piece_len = plan::piece_len(self.size, dtype);
        let scratch = self.scratch(dtype, input.len().min(piece_len * self.size))?;
        if kind == OpKind::Reduce {
            for range in plan::pieces(input.len(), piece_len * self.size) {
                let scaled = scratch.buffer.slice(0..range.len());
                // SAFETY: `scaled` is scratch memory as long as the piece, and so is the root's output.
                unsafe {
                    scale(input.slice(range.clone()), scaled, factor)?;
                    self.step(&Op::Reduce {
                        input: scaled,
                        output: output.slice(range),
                        op,
                        root,
                    })?;
                }
            }
            return Ok(());
        }
        for range in plan::pieces(input_parts.longest(), piece_len) {
            let pieces =
                || input_parts.split(input, self.size).map(|part| part.slice(range.clone()));
            let counts: Vec<_> = pieces().map(|piece| piece.len()).collect();
            let parts = match input_parts {
                Parts::Even(_) => Parts::Even(range.len()),
                Parts::Uneven(_) => Parts::Uneven(&counts),
            };
            let scaled = scratch.buffer.slice(0..counts.iter().sum());
            // SAFETY: `parts` divides `scaled` into the lengths of the pieces. In place, the step writes only
            // the piece of the input that has just been scaled.
            unsafe {
                for (from, to) in pieces().zip(parts.split(scaled, self.size)) {
                    scale(from, to, factor)?;
                }
                let output = output.slice(range.clone());
                self.step(&Op::ReduceScatter { input: scaled, output, parts, op })?;
            }
        }
        Ok(())
    }
}
