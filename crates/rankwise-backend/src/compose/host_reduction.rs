//! Reductions that the processor computes, from operands that the backend moves.
//!
//! Each element is computed at once from all its operands, in rank order, and no partial sum is ever sent.
//! So a result has the bits that [`Reducer`] gives, whatever the algorithm and the length.

use smallvec::SmallVec;

use super::rounds::PerRank;
use super::{Composer, plan};
use crate::Direction::{Recv, Send};
use crate::operands::Operands;
use crate::reduce::Reducer;
use crate::{CommBackend, DType, Op, OpKind, Parts, RawBuffer, ReduceOp, Result};

/// An all-reduce or a reduce.
#[derive(Clone, Copy)]
struct Reduction {
    input: RawBuffer,
    /// It is empty on a rank that gets no result.
    output: RawBuffer,
    op: ReduceOp,
    /// It is `None` in an all-reduce.
    root: Option<usize>,
}

impl Reduction {
    fn is_for(&self, rank: usize) -> bool {
        self.root.is_none_or(|root| root == rank)
    }
}

/// This rank's part of a piece of the result, which the other ranks have yet to get.
struct Reduced {
    own: RawBuffer,
    /// The whole piece of the output.
    output: RawBuffer,
}

impl<B: CommBackend> Composer<'_, B> {
    /// # Safety
    /// As for [`compose_reduction`](Self::compose_reduction), on the host.
    pub(super) unsafe fn reduce_on_host(&self, kind: OpKind, operands: Operands<'_>) -> Result<()> {
        let Operands { input, input_parts, output, reduction: op, root, .. } = operands;
        let (size, dtype) = (self.size, input.dtype());
        if matches!(kind, OpKind::ReduceScatter | OpKind::ReduceScatterUneven) {
            // SAFETY: these are the operands of the caller's reduce-scatter.
            return unsafe { self.reduce_scatter_on_host(input, input_parts, output, op) };
        }
        let reduction =
            Reduction { input, output, op, root: (kind == OpKind::Reduce).then_some(root) };
        let has_own_steps = self.info.implements(OpKind::ReduceScatterUneven, dtype, op);
        // SAFETY: each of these gets the caller's operation.
        unsafe {
            if !has_own_steps && plan::reduces_whole_operands(size, input.byte_len()) {
                self.reduce_whole_operands(reduction)
            } else if has_own_steps
                || self.moves(OpKind::AllGatherUneven, DType::U8)
                || plan::exchanges_in_rounds(size, input.len().div_ceil(size) * dtype.size())
            {
                self.reduce_in_two_steps(reduction)
            } else {
                self.reduce_in_pipeline(reduction)
            }
        }
    }

    /// # Safety
    /// As for [`step`](Self::step) with this reduce-scatter, on the host.
    unsafe fn reduce_scatter_on_host(
        &self,
        input: RawBuffer,
        parts: Parts<'_>,
        output: RawBuffer,
        op: ReduceOp,
    ) -> Result<()> {
        // SAFETY: `parts` divides the input. The output is as long as this rank's part, and is either that
        // part or disjoint from the input.
        unsafe {
            if plan::exchanges_in_rounds(self.size, parts.longest() * input.dtype().size()) {
                let received = self.exchange_in_rounds(input, parts)?;
                combine(&received.parts, output, op)
            } else {
                self.reduce_directly(&parts.split(input, self.size).collect(), output, op)
            }
        }
    }

    /// Each rank that wants the result gets all inputs, and reduces them itself.
    ///
    /// # Safety
    /// As for [`step`](Self::step) with `reduction`, on the host.
    unsafe fn reduce_whole_operands(&self, reduction: Reduction) -> Result<()> {
        let Reduction { input, output, op, .. } = reduction;
        // SAFETY: the output is empty on a rank that gets no result. Otherwise it is as long as the input,
        // and is the same buffer or disjoint.
        unsafe {
            if plan::gathers_in_rounds(self.size, input.byte_len().saturating_mul(self.size)) {
                let received = self.gather_in_rounds(input, Parts::Even(input.len()))?;
                return combine(&received.parts, output, op);
            }
            let operand_for = |peer| if reduction.is_for(peer) { input } else { input.slice(0..0) };
            self.reduce_directly(&(0..self.size).map(operand_for).collect(), output, op)
        }
    }

    /// Sends each rank its one of `operands`, and reduces those for this rank, a piece at a time.
    ///
    /// # Safety
    /// All are valid host memory, and all ranks pass operands of the same lengths. `output` is as long as this
    /// rank's operand, and is equal to each operand or disjoint from it.
    unsafe fn reduce_directly(
        &self,
        operands: &PerRank,
        output: RawBuffer,
        op: ReduceOp,
    ) -> Result<()> {
        let piece_len = plan::piece_len(self.size, output.dtype());
        let slot_len = piece_len.min(output.len());
        let scratch = self.scratch(output.dtype(), slot_len * self.size)?;
        let longest = operands.iter().map(|operand| operand.len()).max().unwrap_or(0);
        for range in plan::pieces(longest, piece_len) {
            let target = output.slice(range.clone());
            let mut sources: PerRank =
                Parts::Even(target.len()).split(scratch.buffer, self.size).collect();
            sources[self.rank] = operands[self.rank].slice(range.clone());
            let mut exchange = self.exchange();
            for peer in self.peers() {
                let outgoing = operands[peer].slice(range.clone());
                // In the first round even an empty transfer is made, so that the ranks are compared.
                for (direction, buffer) in [(Send, outgoing), (Recv, sources[peer])] {
                    if range.start == 0 || !buffer.is_empty() {
                        exchange.add(direction, peer, buffer);
                    }
                }
            }
            // SAFETY: the batch reads the operands, and writes disjoint parts of the scratch memory. The
            // target is written once its piece has been sent.
            unsafe {
                self.step(&exchange.op())?;
                combine(&sources, target, op)?;
            }
        }
        Ok(())
    }

    /// For each piece, a reduce-scatter and then an all-gather or a gather. Either may be the backend's own.
    ///
    /// # Safety
    /// As for [`step`](Self::step) with `reduction`, on the host.
    unsafe fn reduce_in_two_steps(&self, reduction: Reduction) -> Result<()> {
        let Reduction { op, root, .. } = reduction;
        let dtype = reduction.input.dtype();
        for range in
            plan::pieces(reduction.input.len(), plan::piece_len(self.size, dtype) * self.size)
        {
            let input = reduction.input.slice(range.clone());
            let output = reduction.output.slice(range);
            let counts = balanced_counts(input.len(), self.size);
            let parts = Parts::Uneven(&counts);
            if let Some(root) = root {
                let own = self.scratch(dtype, counts[self.rank])?;
                // SAFETY: the counts add up to the piece's length, and `own` is scratch memory of this
                // rank's count. Host operations are done when they return, before it is freed.
                unsafe {
                    self.step(&Op::ReduceScatter { input, output: own.buffer, parts, op })?;
                    self.step(&Op::Gather { input: own.buffer, output, parts, root })?;
                }
            } else {
                let own = parts.of(output, self.rank);
                // SAFETY: the counts add up to the length of both buffers. `own` is this rank's part of the
                // output, which is the one overlap that either step allows.
                unsafe {
                    self.step(&Op::ReduceScatter { input, output: own, parts, op })?;
                    self.step(&Op::AllGather { input: own, output, parts })?;
                }
            }
        }
        Ok(())
    }

    /// Each rank reduces a part of each piece. One round carries the operands of a piece together with the
    /// results of the piece before.
    ///
    /// # Safety
    /// As for [`step`](Self::step) with `reduction`, on the host.
    unsafe fn reduce_in_pipeline(&self, reduction: Reduction) -> Result<()> {
        let Reduction { input, output, op, .. } = reduction;
        let slot_len =
            plan::piece_len(self.size, input.dtype()).min(input.len().div_ceil(self.size));
        let scratch = self.scratch(input.dtype(), slot_len * self.size)?;
        let slots: PerRank = Parts::Even(slot_len).split(scratch.buffer, self.size).collect();
        let split = |piece: RawBuffer| -> PerRank {
            Parts::Uneven(&balanced_counts(piece.len(), self.size))
                .split(piece, self.size)
                .collect()
        };
        let mut reduced: Option<Reduced> = None;
        for range in plan::pieces(input.len(), slot_len * self.size).map(Some).chain([None]) {
            let mut exchange = self.exchange();
            if let Some(Reduced { own, output }) = reduced.take() {
                let results = split(output);
                for peer in self.peers() {
                    if reduction.is_for(peer) {
                        exchange.add(Send, peer, own);
                    }
                    if reduction.is_for(self.rank) {
                        exchange.add(Recv, peer, results[peer]);
                    }
                }
            }
            let Some(range) = range else {
                // SAFETY: the batch reads this rank's part of the last piece, and writes the other parts.
                return unsafe { self.step(&exchange.op()) };
            };

            let operands = split(input.slice(range.clone()));
            let own_len = operands[self.rank].len();
            let mut sources: PerRank = slots.iter().map(|slot| slot.slice(0..own_len)).collect();
            let output = output.slice(range);
            // No operand arrives in this rank's own slot, so a result that is only passed on can go there.
            let own = if reduction.is_for(self.rank) {
                split(output)[self.rank]
            } else {
                sources[self.rank]
            };
            sources[self.rank] = operands[self.rank];
            for peer in self.peers() {
                exchange.add(Send, peer, operands[peer]);
                exchange.add(Recv, peer, sources[peer]);
            }
            // SAFETY: the batch writes the peers' slots and their parts of the piece before, and reads none
            // of those. `own` is as long as the sources, and is this rank's operand or disjoint from all.
            unsafe {
                self.step(&exchange.op())?;
                combine(&sources, own, op)?;
            }
            reduced = Some(Reduced { own, output });
        }
        Ok(())
    }
}

/// Reduces `sources` into `target`.
///
/// # Safety
/// All are valid host memory. Each source is at least as long as the target, and is equal to it or disjoint.
unsafe fn combine(sources: &[RawBuffer], target: RawBuffer, op: ReduceOp) -> Result<()> {
    let sources: SmallVec<[_; 8]> =
        sources.iter().map(|source| source.ptr().cast_const()).collect();
    let reducer = Reducer::new(target.dtype(), op)?;
    // SAFETY: the caller promises what the reducer needs.
    unsafe { reducer.run(&sources, &[target.ptr()], target.len()) };
    Ok(())
}

/// Divides `len` elements among `size` ranks as evenly as possible.
fn balanced_counts(len: usize, size: usize) -> SmallVec<[usize; 8]> {
    (0..size).map(|rank| len / size + usize::from(rank < len % size)).collect()
}
