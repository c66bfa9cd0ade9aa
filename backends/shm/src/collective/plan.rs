//! Any collective as one step, in which each rank gives each a piece and then copies or reduces those it got.
//!
//! Coalesced calls and registered memory use this form. They differ in where a rank finds its pieces.

use rankwise_backend::reduce::Reducer;
use rankwise_backend::{Op, Parts, RawBuffer, ReduceOp, Result};

use super::reduction::reduce_operands;
use crate::copy::Copier;
use crate::lanes::Exchange;

/// Which piece of a buffer is for each rank.
#[derive(Clone, Copy)]
pub enum Pieces<'a> {
    /// All of it, for every rank.
    Whole(RawBuffer),
    /// All of it for this rank, and nothing for the others.
    OnlyFor {
        rank: usize,
        buffer: RawBuffer,
    },
    Divided {
        buffer: RawBuffer,
        parts: Parts<'a>,
    },
}

impl Pieces<'_> {
    #[inline]
    pub fn of(self, rank: usize) -> RawBuffer {
        match self {
            Self::Whole(buffer) => buffer,
            Self::OnlyFor { rank: only, buffer } if only == rank => buffer,
            Self::OnlyFor { buffer, .. } => RawBuffer::empty(buffer.dtype()),
            Self::Divided { buffer, parts } => parts.of(buffer, rank),
        }
    }
}

#[derive(Clone, Copy)]
enum Received<'a> {
    Copied(Pieces<'a>),
    Reduced { output: RawBuffer, op: ReduceOp },
}

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub sent: Pieces<'a>,
    received: Received<'a>,
    /// The size of the longest piece of any rank. All ranks know it.
    pub piece_bytes: usize,
}

impl<'a> Plan<'a> {
    /// Returns `None` for an operation whose counts the ranks would first have to tell each other.
    pub fn new(op: &Op<'a>, rank: usize) -> Option<Self> {
        use Pieces::{Divided, OnlyFor, Whole};
        use Received::{Copied, Reduced};
        let element_bytes = op.input().dtype().size();
        let plan = |sent, received, longest: usize| {
            Some(Self { sent, received, piece_bytes: longest * element_bytes })
        };
        match *op {
            Op::AllReduce { input, output, op } => {
                plan(Whole(input), Reduced { output, op }, input.len())
            }
            Op::Reduce { input, output, op, root } => {
                plan(OnlyFor { rank: root, buffer: input }, Reduced { output, op }, input.len())
            }
            Op::ReduceScatter { input, output, parts, op } => {
                plan(Divided { buffer: input, parts }, Reduced { output, op }, parts.longest())
            }
            Op::Broadcast { buffer, root } => {
                let sent = if rank == root { buffer } else { buffer.slice(0..0) };
                plan(Whole(sent), Copied(OnlyFor { rank: root, buffer }), buffer.len())
            }
            Op::AllGather { input, output, parts } => {
                plan(Whole(input), Copied(Divided { buffer: output, parts }), parts.longest())
            }
            Op::AllToAll { input, input_parts: parts @ Parts::Even(count), output, .. } => plan(
                Divided { buffer: input, parts },
                Copied(Divided { buffer: output, parts }),
                count,
            ),
            Op::Gather { input, output, parts: parts @ Parts::Even(count), root } => plan(
                OnlyFor { rank: root, buffer: input },
                Copied(Divided { buffer: output, parts }),
                count,
            ),
            Op::Scatter { input, output, parts: parts @ Parts::Even(count), root } => plan(
                Divided { buffer: input, parts },
                Copied(OnlyFor { rank: root, buffer: output }),
                count,
            ),
            _ => None,
        }
    }

    /// Writes the output, from this rank's own piece and those at `piece_from(peer)`.
    ///
    /// # Safety
    /// The operation keeps the rules of [`Op`], and its buffers are valid host memory. Each peer's piece for this
    /// rank is readable at `piece_from(peer)`, outside those buffers.
    pub unsafe fn write_output(
        &self,
        exchange: &Exchange<'_>,
        piece_from: impl Fn(usize) -> *const u8,
        copier: Copier,
    ) -> Result<()> {
        let rank = exchange.peers.rank();
        let own_piece = self.sent.of(rank);
        match self.received {
            Received::Reduced { output, op } => {
                let reducer = Reducer::new(output.dtype(), op)?;
                // SAFETY: all pieces for this rank are as long as its output, which is equal to its own piece
                // or disjoint from it. They are all empty on a rank that gets no result.
                unsafe {
                    reduce_operands(exchange, reducer, own_piece, piece_from, &[output.ptr()])
                };
            }
            Received::Copied(output) => {
                // SAFETY: this rank's two pieces are equally long, and are equal or disjoint.
                unsafe { copier.fill(output.of(rank), own_piece.ptr()) };
                for peer in exchange.peers.iter() {
                    // SAFETY: the target lies within the output, and is as long as the peer's piece.
                    unsafe { copier.fill(output.of(peer), piece_from(peer)) };
                }
            }
        }
        Ok(())
    }
}
