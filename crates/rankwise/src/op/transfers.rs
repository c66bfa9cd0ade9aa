//! Sends, receives and batches as requests, and the rules that they must keep.

use rankwise_backend::{Direction, Op, Result, Stream, Transfer};
use smallvec::SmallVec;

use super::batch::{BorrowedTransfer, BorrowedTransfers, Collect, INLINE_TRANSFERS};
use super::fingerprint::{self, NO_COLLECTIVE};
use super::overlap::{Access, is_written_memory_shared};
use super::request::UseOp;
use super::{Batch, IntoBuffers, RankInfo, RecvFrom, Request, SendTo, Shape, ValidatedOp};
use crate::memory::Device;
use crate::util::error::invalid_argument;

/// The request for the batch `T`. Started work hands back a `U`.
pub(crate) struct Transfers<T, U> {
    method: &'static str,
    batch: T,
    into_buffers: fn(T) -> U,
}

impl<T> Transfers<T, T> {
    pub fn batch(batch: T) -> Self {
        Self { method: "batch", batch, into_buffers: |batch| batch }
    }
}

impl<B> Transfers<SendTo<B>, B> {
    pub fn send(buffer: B, peer: usize) -> Self {
        Self { method: "send", batch: SendTo(buffer, peer), into_buffers: |send| send.0 }
    }
}

impl<B> Transfers<RecvFrom<B>, B> {
    pub fn recv(buffer: B, peer: usize) -> Self {
        Self { method: "recv", batch: RecvFrom(buffer, peer), into_buffers: |recv| recv.0 }
    }
}

impl<T: Batch, U> Request for Transfers<T, U> {
    fn method(&self) -> &'static str {
        self.method
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        borrow_and_validate(&mut self.batch, group, use_op)
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.batch.follow(device)
    }
}

impl<T, U> IntoBuffers for Transfers<T, U> {
    type Buffers = U;

    fn into_buffers(self) -> U {
        (self.into_buffers)(self.batch)
    }
}

fn borrow_and_validate(batch: &mut dyn Collect, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
    let mut list = BorrowedTransfers::default();
    batch.collect(&mut list, &mut |list| validate(&list.entries, group, use_op))
}

fn validate(borrowed: &[BorrowedTransfer], group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
    let mut transfers = SmallVec::<[Transfer; INLINE_TRANSFERS]>::new();
    let mut owner_streams = SmallVec::<[Option<Stream>; INLINE_TRANSFERS]>::new();
    for &BorrowedTransfer { direction, peer, memory } in borrowed {
        group.check_rank("peer", peer)?;
        let buffer = *memory.check(group.device)?;
        let fingerprint = fingerprint::of_transfer(buffer, NO_COLLECTIVE);
        transfers.push(Transfer::new(direction, peer, buffer, fingerprint));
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
    let access = |transfer: &Transfer| Access {
        buffer: transfer.buffer,
        is_written: transfer.direction == Direction::Recv,
    };
    let mut accesses: SmallVec<[Access; INLINE_TRANSFERS]> = transfers.iter().map(access).collect();
    if is_written_memory_shared(&mut accesses) {
        return Err(invalid_argument("a receive's buffer overlaps another buffer of the batch"));
    }
    Ok(())
}
