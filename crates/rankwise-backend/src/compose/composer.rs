//! Hands an operation to the backend if it has it, and otherwise picks how to build it.

use rankwise_util::hash::mix;

use super::exchange::Exchange;
use super::scratch::Scratch;
use crate::operands::Operands;
use crate::{
    BackendInfo, CommBackend, DType, DeviceRuntime, Error, Launch, Op, OpKind, Parts, RawBuffer,
    ReduceOp, Result, Transfer,
};

/// What all steps of one operation have in common.
#[derive(Debug)]
pub struct Composer<'a, B: CommBackend> {
    /// What the steps are launched on.
    pub backend: &'a B,
    /// That backend's info.
    pub info: &'a BackendInfo,
    /// That backend's communicator.
    pub comm: &'a B::Comm,
    /// This rank in the communicator.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// `None` on the host.
    pub device: Option<&'a dyn DeviceRuntime>,
    /// The whole operation. Each step is launched with a copy of this.
    pub launch: &'a Launch<'a>,
}

impl<B: CommBackend> Composer<'_, B> {
    /// Runs the operation of [`launch`](Self::launch).
    ///
    /// # Safety
    /// The contract of [`CommBackend::launch`] holds, with two exceptions: the backend may lack the
    /// operation, and a batch may hold matched transfers between this rank and itself. A list may be empty.
    #[inline]
    pub unsafe fn run(&self) -> Result<()> {
        // SAFETY: the caller meets the contract but for the two exceptions, which `is_direct` rules out.
        // `compose` has this method's contract.
        unsafe {
            if self.is_direct(self.launch.op) {
                self.backend.launch(self.comm, self.launch)
            } else {
                self.compose(self.launch.op)
            }
        }
    }

    /// Runs one step, which may itself have to be composed.
    ///
    /// # Safety
    /// As for [`run`](Self::run), with `op` in place of the whole operation.
    pub(super) unsafe fn step(&self, op: &Op<'_>) -> Result<()> {
        let launch = Launch { op, ..*self.launch };
        // SAFETY: the caller meets the contract of `run` for `op`.
        unsafe { Composer { launch: &launch, ..*self }.run() }
    }

    /// Like [`step`](Self::step), for the operation of `kind` on `operands`.
    ///
    /// # Safety
    /// As for `step`.
    pub(super) unsafe fn step_on(&self, kind: OpKind, operands: Operands<'_>) -> Result<()> {
        let op = operands.to_op(kind).ok_or_else(|| Error::unsupported(kind))?;
        // SAFETY: the caller meets the contract of `step` for this operation.
        unsafe { self.step(&op) }
    }

    /// Whether the backend can be given `op` as it is.
    #[inline]
    pub(super) fn is_direct(&self, op: &Op<'_>) -> bool {
        match op {
            Op::Transfers(transfers) => {
                let is_direct = |transfer: &Transfer| {
                    transfer.peer != self.rank
                        && self.moves(OpKind::Transfers, transfer.buffer.dtype())
                };
                !transfers.is_empty() && transfers.iter().all(is_direct)
            }
            Op::Extension { call, .. } => self.info.check_extension(call.extension, 0).is_ok(),
            Op::Native(_) => self.info.native_handle.is_some(),
            Op::Coalesced(calls) => self.is_direct_list(calls),
            _ => {
                let operands = Operands::of(op);
                self.info.implements(op.kind(), operands.input.dtype(), operands.reduction)
            }
        }
    }

    #[inline(never)]
    fn is_direct_list(&self, calls: &[Op<'_>]) -> bool {
        self.moves(OpKind::Coalesced, DType::U8)
            && !calls.is_empty()
            && calls.iter().all(|call| self.is_direct(call))
    }

    /// Whether the backend has `kind`, which only moves data, for `dtype`.
    #[inline]
    pub(super) fn moves(&self, kind: OpKind, dtype: DType) -> bool {
        self.info.implements(kind, dtype, ReduceOp::Sum)
    }

    /// # Safety
    /// As for [`step`](Self::step).
    #[inline(never)]
    unsafe fn compose(&self, op: &Op<'_>) -> Result<()> {
        // A step may carry several parts or a piece of one, so its length alone would not show that ranks
        // disagree about the counts.
        let mut launch = *self.launch;
        if let Op::AllGather { parts: Parts::Uneven(counts), .. }
        | Op::ReduceScatter { parts: Parts::Uneven(counts), .. } = op
        {
            launch.fingerprint =
                counts.iter().fold(launch.fingerprint, |hash, &n| mix(hash, n as u64));
        }
        let composer = Composer { launch: &launch, ..*self };
        // SAFETY: each of these has this method's contract, and gets the same operation.
        unsafe {
            match op {
                Op::Transfers(transfers) => composer.compose_transfers(transfers),
                Op::Barrier => composer.compose_barrier(),
                Op::Coalesced(calls) => composer.compose_coalesced(calls),
                _ if op.kind().reduces() => composer.compose_reduction(op.kind(), Operands::of(op)),
                _ => composer.compose_movement(op),
            }
        }
    }

    /// The rank that is `distance` after this one, in a ring.
    pub(super) fn after(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    /// The rank that is `distance` before this one, in a ring. Given a rank, it returns how far before this
    /// one that rank is.
    pub(super) fn before(&self, distance: usize) -> usize {
        (self.rank + self.size - distance) % self.size
    }

    /// Every rank but this one.
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    pub(super) fn exchange(&self) -> Exchange {
        Exchange::new(self.size, self.launch.fingerprint)
    }

    /// Memory that the steps may use until it is dropped, and on a device for as long as they run.
    pub(super) fn scratch(&self, dtype: DType, len: usize) -> Result<Scratch<'_>> {
        // SAFETY: a launch's stream is a live one of the communicator's device.
        unsafe { Scratch::new(self.device, self.launch.stream, dtype, len) }
    }

    /// Copies `from` to `to`, in the order of the launch's stream.
    ///
    /// # Safety
    /// Both are in the communicator's memory, equally long, and equal or disjoint. They stay valid until
    /// the copy is made.
    pub(super) unsafe fn copy(&self, to: RawBuffer, from: RawBuffer) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and a launch's stream is a live one of the device.
        unsafe { crate::device::copy(self.device, to, from, self.launch.stream) }
    }
}
