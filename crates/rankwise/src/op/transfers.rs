//! Sends, receives and batches as requests, and the rules that they must keep.

use rankwise_backend::{Direction, Op, Result, Stream, Transfer};
use smallvec::SmallVec;

use super::batch::{BorrowedTransfer, BorrowedTransfers, Collect, INLINE_TRANSFERS};
use super::fingerprint::{self, NO_COLLECTIVE};
use super::overlap::{Access, is_written_memory_shared};
use super::request::UseOp;
use super::{Batch, IntoBuffers, RankInfo, RecvFrom, Request, SendTo, Shape, ValidatedOp};
use crate::memory::{Buffer, BufferMut, Device, Memory};
use crate::util::error::invalid_argument;

impl<B: Buffer> Request for SendTo<B> {
    fn method(&self) -> &'static str {
        "send"
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        let Self(buffer, peer) = self;
        buffer.with_raw(|memory| validate_one(Direction::Send, *peer, &memory, group, use_op))
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.0.follow(device)
    }
}

impl<B> IntoBuffers for SendTo<B> {
    type Buffers = B;

    fn into_buffers(self) -> B {
        self.0
    }
}

impl<B: BufferMut> Request for RecvFrom<B> {
    fn method(&self) -> &'static str {
        "recv"
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        let Self(buffer, peer) = self;
        buffer.with_raw_mut(|memory| validate_one(Direction::Recv, *peer, &memory, group, use_op))
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.0.follow_mut(device)
    }
}

impl<B> IntoBuffers for RecvFrom<B> {
    type Buffers = B;

    fn into_buffers(self) -> B {
        self.0
    }
}

/// The request for a batch.
pub(crate) struct Transfers<T>(pub T);

impl<T: Batch> Request for Transfers<T> {
    fn method(&self) -> &'static str {
        "batch"
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        borrow_and_validate(&mut self.0, group, use_op)
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.0.follow(device)
    }
}

impl<T> IntoBuffers for Transfers<T> {
    type Buffers = T;

    fn into_buffers(self) -> T {
        self.0
    }
}

#[inline(always)]
fn checked_transfer(
    direction: Direction,
    peer: usize,
    memory: &Memory,
    group: &RankInfo,
) -> Result<Transfer> {
    group.check_rank("peer", peer)?;
    let buffer = *memory.check(group.device)?;
    Ok(Transfer::new(direction, peer, buffer, fingerprint::of_transfer(buffer, NO_COLLECTIVE)))
}

fn validate_one(
    direction: Direction,
    peer: usize,
    memory: &Memory,
    group: &RankInfo,
    use_op: UseOp<'_>,
) -> Result<()> {
    let transfers = [checked_transfer(direction, peer, memory, group)?];
    if peer == group.rank {
        check_transfers_with_self(&transfers, group.rank)?;
    }
    use_op(&ValidatedOp::new(Op::Transfers(&transfers), &[memory.owner_stream()]))
}

fn borrow_and_validate(batch: &mut dyn Collect, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
    let mut list = BorrowedTransfers::default();
    batch.collect(&mut list, &mut |list| validate(&list.entries, group, use_op))
}

fn validate(borrowed: &[BorrowedTransfer], group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
    let mut transfers = SmallVec::<[Transfer; INLINE_TRANSFERS]>::new();
    let mut owner_streams = SmallVec::<[Option<Stream>; INLINE_TRANSFERS]>::new();
    for &BorrowedTransfer { direction, peer, memory } in borrowed {
        transfers.push(checked_transfer(direction, peer, &memory, group)?);
        if !owner_streams.contains(&memory.owner_stream()) {
            owner_streams.push(memory.owner_stream());
        }
    }
    check_transfers_with_self(&transfers, group.rank)?;
    if transfers.len() > 1 {
        check_no_overlap(&transfers)?;
    }
    use_op(&ValidatedOp::new(Op::Transfers(&transfers), &owner_streams))
}

fn check_transfers_with_self(transfers: &[Transfer], rank: usize) -> Result<()> {
    let shapes = |direction| {
        transfers
            .iter()
            .filter(move |transfer| transfer.peer == rank && transfer.direction == direction)
            .map(|transfer| Shape::of(transfer.buffer))
    };
    if shapes(Direction::Send).eq(shapes(Direction::Recv)) {
        return Ok(());
    }
    Err(invalid_argument(
        "a rank's sends to itself need receives of the same type and length, in the same order and \
         in the same batch",
    ))
}

/// Sends may share memory with each other. A receive may share memory with nothing.
fn check_no_overlap(transfers: &[Transfer]) -> Result<()> {
    let access =
        |transfer: &Transfer| Access::new(transfer.buffer, transfer.direction == Direction::Recv);
    let mut accesses: SmallVec<[Access; INLINE_TRANSFERS]> = transfers.iter().map(access).collect();
    if is_written_memory_shared(&mut accesses) {
        return Err(invalid_argument("a receive's buffer overlaps another buffer of the batch"));
    }
    Ok(())
}
