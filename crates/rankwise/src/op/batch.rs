//! The public types that describe a batch, and how their buffers are borrowed all at once.
//!
//! A buffer gives access to its memory only inside a callback. So each transfer borrows its buffer and
//! goes on with the rest of the batch from inside that callback, and the innermost one sees them all.

use rankwise_backend::{Direction, Result};
use smallvec::SmallVec;

pub(super) use self::sealed::{BorrowedTransfers, Collect};
use crate::config::limits::MAX_TRANSFERS;
use crate::memory::{Buffer, BufferMut, Device, Memory};
use crate::util::error::invalid_argument;

/// A batch up to this size needs no allocation: a send and a receive for each of eight ranks.
pub(super) const INLINE_TRANSFERS: usize = 16;

/// In a [`Batch`]: send the buffer to that rank.
#[derive(Clone, Copy, Debug)]
pub struct SendTo<B>(pub B, pub usize);

/// In a [`Batch`]: fill the buffer from that rank.
#[derive(Clone, Copy, Debug)]
pub struct RecvFrom<B>(pub B, pub usize);

/// Transfers that progress together: a [`SendTo`], a [`RecvFrom`], or a tuple, array or `Vec` of
/// batches. It holds up to 4096 transfers.
#[doc(alias = "batch_isend_irecv")]
pub trait Batch: Collect {}

impl<T: Collect> Batch for T {}

/// A transfer whose buffer is borrowed, and has not been validated.
#[derive(Clone, Copy, Debug)]
pub(super) struct BorrowedTransfer {
    pub direction: Direction,
    pub peer: usize,
    pub memory: Memory,
}

/// The rest of the work, which runs while the buffers so far are borrowed.
type Rest<'a> = &'a mut dyn FnMut(&mut BorrowedTransfers) -> Result<()>;

// These are `pub` because `Batch` names them. The private module keeps applications from doing so.
mod sealed {
    use super::*;

    #[derive(Debug, Default)]
    pub struct BorrowedTransfers {
        pub(in crate::op) entries: SmallVec<[BorrowedTransfer; INLINE_TRANSFERS]>,
    }

    pub trait Collect {
        /// Adds the transfers to `list`, and calls `rest` while their buffers are borrowed.
        fn collect(&mut self, list: &mut BorrowedTransfers, rest: Rest<'_>) -> Result<()>;

        /// Whether there is at least one transfer.
        fn has_transfers(&self) -> bool;

        /// Calls [`Buffer::follow`] on the buffers, and returns whether all of them could.
        fn follow(&mut self, device: &Device) -> Result<bool>;
    }
}

impl BorrowedTransfers {
    fn push(&mut self, transfer: BorrowedTransfer) -> Result<()> {
        if self.entries.len() == MAX_TRANSFERS {
            let message = format!("a batch holds up to {MAX_TRANSFERS} transfers; split it");
            return Err(invalid_argument(message));
        }
        self.entries.push(transfer);
        Ok(())
    }
}

impl<B: Buffer> Collect for SendTo<B> {
    fn collect(&mut self, list: &mut BorrowedTransfers, rest: Rest<'_>) -> Result<()> {
        let Self(buffer, peer) = self;
        buffer.with_raw(|memory| {
            list.push(BorrowedTransfer { direction: Direction::Send, peer: *peer, memory })?;
            rest(list)
        })
    }

    fn has_transfers(&self) -> bool {
        true
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.0.follow(device)
    }
}

impl<B: BufferMut> Collect for RecvFrom<B> {
    fn collect(&mut self, list: &mut BorrowedTransfers, rest: Rest<'_>) -> Result<()> {
        let Self(buffer, peer) = self;
        buffer.with_raw_mut(|memory| {
            list.push(BorrowedTransfer { direction: Direction::Recv, peer: *peer, memory })?;
            rest(list)
        })
    }

    fn has_transfers(&self) -> bool {
        true
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.0.follow_mut(device)
    }
}

fn collect_all<T: Collect>(
    mut batches: &mut [T],
    list: &mut BorrowedTransfers,
    rest: Rest<'_>,
) -> Result<()> {
    while let [first, others @ ..] = batches {
        // Empty batches are skipped in this loop. Only transfers count towards `MAX_TRANSFERS`, so
        // nothing would limit the depth of a recursion through empty ones.
        if first.has_transfers() {
            return first.collect(list, &mut |list| collect_all(others, list, rest));
        }
        batches = others;
    }
    rest(list)
}

fn follow_all<T: Collect>(batches: &mut [T], device: &Device) -> Result<bool> {
    for batch in batches {
        if !batch.follow(device)? {
            return Ok(false);
        }
    }
    Ok(true)
}

impl<T: Collect> Collect for Vec<T> {
    fn collect(&mut self, list: &mut BorrowedTransfers, rest: Rest<'_>) -> Result<()> {
        collect_all(self, list, rest)
    }

    fn has_transfers(&self) -> bool {
        self.iter().any(T::has_transfers)
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        follow_all(self, device)
    }
}

impl<T: Collect, const N: usize> Collect for [T; N] {
    fn collect(&mut self, list: &mut BorrowedTransfers, rest: Rest<'_>) -> Result<()> {
        collect_all(self, list, rest)
    }

    fn has_transfers(&self) -> bool {
        self.iter().any(T::has_transfers)
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        follow_all(self, device)
    }
}

/// Expands to `a.collect(list, &mut |list| b.collect(list, ... rest(list)))`.
macro_rules! collect_nested {
    ($list:ident, $rest:ident;) => { $rest($list) };
    ($list:ident, $rest:ident; $first:ident $($others:ident)*) => {
        $first.collect($list, &mut |$list| collect_nested!($list, $rest; $($others)*))
    };
}

macro_rules! impl_for_tuple {
    ($($batch:ident: $type:ident),*) => {
        impl<$($type: Collect),*> Collect for ($($type,)*) {
            fn collect(&mut self, list: &mut BorrowedTransfers, rest: Rest<'_>) -> Result<()> {
                let ($($batch,)*) = self;
                collect_nested!(list, rest; $($batch)*)
            }

            fn has_transfers(&self) -> bool {
                let ($($batch,)*) = self;
                $($batch.has_transfers())||*
            }

            fn follow(&mut self, device: &Device) -> Result<bool> {
                let ($($batch,)*) = self;
                Ok($($batch.follow(device)?)&&*)
            }
        }
    };
}

impl_for_tuple!(a: A, b: B);
impl_for_tuple!(a: A, b: B, c: C);
impl_for_tuple!(a: A, b: B, c: C, d: D);
