//! A request is an operation together with its buffers, which it may borrow or own.
//!
//! The generic code here only gets at a buffer's memory. Validation is not generic, so an application
//! does not compile it again for each buffer type.

use rankwise_backend::{NativeCall, Op, RawBuffer, Result, Stream};

use super::overlap::end_address;
use super::{Collective, RankInfo, SourceLine};
use crate::memory::{Buffer, BufferMut, Device, Memory};
use crate::util::error::invalid_argument;
use crate::util::hash;

/// An operation that keeps every rule of [`Op`], over buffers that are borrowed for `'a`.
///
/// Only the `op` module can make one. That is what makes the engine's call of the backend's unsafe
/// `launch` sound.
pub(crate) struct ValidatedOp<'a> {
    pub(super) op: Op<'a>,
    pub(super) owner_streams: &'a [Option<Stream>],
    /// For coalesced calls, the source line of each.
    pub(super) call_sites: &'a [SourceLine],
}

impl<'a> ValidatedOp<'a> {
    #[inline]
    pub(super) fn new(op: Op<'a>, owner_streams: &'a [Option<Stream>]) -> Self {
        Self { op, owner_streams, call_sites: &[] }
    }

    pub fn call_sites(&self) -> &[SourceLine] {
        self.call_sites
    }

    #[inline]
    pub fn op(&self) -> &Op<'a> {
        &self.op
    }

    /// The streams on which the buffers are written and freed.
    #[inline]
    pub fn owner_streams(&self) -> impl Iterator<Item = Stream> {
        self.owner_streams.iter().flatten().copied()
    }

    /// Calls `use_op` with this operation, after mixing a checked label into its transfers' fingerprints.
    #[cold]
    pub fn with_label_hash<R>(
        &self,
        label_hash: u64,
        use_op: impl FnOnce(&ValidatedOp<'_>) -> R,
    ) -> R {
        let Op::Transfers(transfers) = self.op else { return use_op(self) };
        let mut labelled = transfers.to_vec();
        for transfer in &mut labelled {
            transfer.fingerprint = hash::mix(transfer.fingerprint, label_hash);
        }
        use_op(&ValidatedOp::new(Op::Transfers(&labelled), self.owner_streams))
    }

    /// One of its buffers that is not empty, if it has any.
    pub fn any_buffer(&self) -> Option<RawBuffer> {
        let buffers = match self.op {
            Op::Transfers(transfers) => transfers.iter().map(|one| one.buffer).collect(),
            Op::Coalesced(calls) => calls.iter().flat_map(|op| [op.input(), op.output()]).collect(),
            op => vec![op.input(), op.output()],
        };
        buffers.into_iter().find(|buffer| !buffer.is_empty())
    }
}

/// Receives a validated operation. It is called at most once, and may refuse the operation.
pub(crate) type UseOp<'a> = &'a mut dyn FnMut(&ValidatedOp<'_>) -> Result<()>;

pub(crate) trait Request {
    /// The public method's name, for errors.
    fn method(&self) -> &'static str;

    /// Validates the request, and calls `use_op` while the buffers' memory is borrowed.
    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()>;

    /// Calls [`Buffer::follow`] on the buffers, and returns whether all of them could.
    fn follow(&mut self, device: &Device) -> Result<bool>;
}

/// Gives a started request's buffers back to the application.
pub(crate) trait IntoBuffers {
    type Buffers;

    fn into_buffers(self) -> Self::Buffers;
}

/// A collective whose one buffer is both input and output.
pub(crate) struct InPlace<'a, B> {
    collective: Collective<'a>,
    buffer: B,
}

impl<'a, B: BufferMut> InPlace<'a, B> {
    pub fn new(collective: Collective<'a>, buffer: B) -> Self {
        Self { collective, buffer }
    }
}

impl<B: BufferMut> Request for InPlace<'_, B> {
    fn method(&self) -> &'static str {
        self.collective.name()
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        self.buffer
            .with_raw_mut(|memory| validate_in_place(&self.collective, group, memory, use_op))
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.buffer.follow_mut(device)
    }
}

impl<B> IntoBuffers for InPlace<'_, B> {
    type Buffers = B;

    fn into_buffers(self) -> B {
        self.buffer
    }
}

fn validate_in_place(
    collective: &Collective<'_>,
    group: &RankInfo,
    memory: Memory,
    use_op: UseOp<'_>,
) -> Result<()> {
    let op = collective.in_place_op(group, *memory.check(group.device)?)?;
    use_op(&ValidatedOp::new(op, &[memory.owner_stream()]))
}

/// A collective from an input buffer to a separate output buffer.
pub(crate) struct OutOfPlace<'a, I, O> {
    collective: Collective<'a>,
    input: I,
    output: O,
}

impl<'a, I: Buffer, O: BufferMut> OutOfPlace<'a, I, O> {
    pub fn new(collective: Collective<'a>, input: I, output: O) -> Self {
        Self { collective, input, output }
    }
}

impl<I: Buffer, O: BufferMut> Request for OutOfPlace<'_, I, O> {
    fn method(&self) -> &'static str {
        self.collective.name()
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        self.input.with_raw(|input| {
            self.output.with_raw_mut(|output| {
                validate_out_of_place(&self.collective, group, input, output, use_op)
            })
        })
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        Ok(self.input.follow(device)? && self.output.follow_mut(device)?)
    }
}

impl<I, O> IntoBuffers for OutOfPlace<'_, I, O> {
    type Buffers = (I, O);

    fn into_buffers(self) -> (I, O) {
        (self.input, self.output)
    }
}

fn validate_out_of_place(
    collective: &Collective<'_>,
    group: &RankInfo,
    input: Memory,
    output: Memory,
    use_op: UseOp<'_>,
) -> Result<()> {
    let owner_streams = &[input.owner_stream(), output.owner_stream()];
    let input = *input.check(group.device)?;
    let output = *output.check(group.device)?;
    use_op(&ValidatedOp::new(out_of_place_op(collective, group, input, output)?, owner_streams))
}

#[inline(always)]
pub(super) fn out_of_place_op<'a>(
    collective: &'a Collective<'_>,
    group: &RankInfo,
    input: RawBuffer,
    output: RawBuffer,
) -> Result<Op<'a>> {
    if input.dtype() != output.dtype() && !matches!(collective, Collective::Extension(_)) {
        let message =
            format!("the input is {} but the output is {}", input.dtype(), output.dtype());
        return Err(invalid_argument(message));
    }
    if input.ptr().addr().max(output.ptr().addr()) < end_address(input).min(end_address(output)) {
        return Err(invalid_argument(
            "the input and the output overlap; use separate buffers or an in-place form",
        ));
    }
    collective.op(group, input, output)
}

pub(crate) struct Barrier;

impl Request for Barrier {
    fn method(&self) -> &'static str {
        "barrier"
    }

    fn with_validated(&mut self, _: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        use_op(&ValidatedOp::new(Op::Barrier, &[]))
    }

    fn follow(&mut self, _: &Device) -> Result<bool> {
        Ok(true)
    }
}

impl IntoBuffers for Barrier {
    type Buffers = ();

    fn into_buffers(self) {}
}

/// The application's use of the backend's native handle.
pub(crate) struct Native<'a>(pub NativeCall<'a>);

impl Request for Native<'_> {
    fn method(&self) -> &'static str {
        "call_native"
    }

    fn with_validated(&mut self, _: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        use_op(&ValidatedOp::new(Op::Native(self.0), &[]))
    }

    fn follow(&mut self, _: &Device) -> Result<bool> {
        Ok(true)
    }
}
