//! Collectives that go in one launch, and how their buffers are borrowed all at once.
//!
//! As in a batch, each call borrows its buffers and goes on with the rest from inside that callback. The
//! calls are validated only in the innermost one, which keeps the frames of the recursion small.

use std::fmt;
use std::panic::Location;

use rankwise_backend::{Op, ReduceOp, Result, Stream};
use smallvec::SmallVec;

use super::overlap::{Access, is_written_memory_shared};
use super::request::{UseOp, out_of_place_op};
use super::{Collective, RankInfo, Request, ValidatedOp, owned_counts};
use crate::config::limits::MAX_COALESCED_CALLS;
use crate::memory::{Buffer, BufferMut, Device, Memory};
use crate::util::error::invalid_argument;

/// The calls of [`ProcessGroup::coalesce`](crate::ProcessGroup::coalesce).
///
/// Each method adds the [`ProcessGroup`](crate::ProcessGroup) method of the same name, and keeps its buffers
/// borrowed. The arguments are checked when all calls have been added.
pub struct Coalesced<'a> {
    calls: Vec<AddedCall>,
    /// One entry for each call.
    buffers: Vec<Box<dyn CallBuffers + Send + 'a>>,
}

struct AddedCall {
    collective: Collective<'static>,
    location: &'static Location<'static>,
}

/// The memory of one call's buffers.
#[derive(Clone, Copy)]
struct CallMemory {
    /// `None` for a call in place.
    input: Option<Memory>,
    output: Memory,
}

/// The rest of the work, which runs while the buffers so far are borrowed.
type Rest<'a> = &'a mut dyn FnMut(CallMemory) -> Result<()>;

trait CallBuffers {
    fn borrow(&mut self, rest: Rest<'_>) -> Result<()>;

    /// Calls [`Buffer::follow`] on the buffers, and returns whether all of them could.
    fn follow(&mut self, device: &Device) -> Result<bool>;
}

struct OneBuffer<'a, B: ?Sized>(&'a mut B);

impl<B: BufferMut + ?Sized> CallBuffers for OneBuffer<'_, B> {
    fn borrow(&mut self, rest: Rest<'_>) -> Result<()> {
        self.0.with_raw_mut(|output| rest(CallMemory { input: None, output }))
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.0.follow_mut(device)
    }
}

struct TwoBuffers<'a, I: ?Sized, O: ?Sized> {
    input: &'a I,
    output: &'a mut O,
}

impl<I: Buffer + ?Sized, O: BufferMut + ?Sized> CallBuffers for TwoBuffers<'_, I, O> {
    fn borrow(&mut self, rest: Rest<'_>) -> Result<()> {
        self.input.with_raw(|input| {
            self.output.with_raw_mut(|output| rest(CallMemory { input: Some(input), output }))
        })
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        Ok(self.input.follow(device)? && self.output.follow_mut(device)?)
    }
}

/// Writes each method from its arguments, its collective and its buffers.
macro_rules! methods {
    ($($name:ident<$($ty:ident: $bound:ident + $thread:ident),*>($($arg:ident: $arg_ty:ty),*) = $collective:expr, $buffers:expr;)*) => {$(
        #[doc = concat!("Adds [`ProcessGroup::", stringify!($name), "`](crate::ProcessGroup::", stringify!($name), ").")]
        #[track_caller]
        pub fn $name<$($ty: $bound + $thread + ?Sized),*>(&mut self, $($arg: $arg_ty),*) {
            self.add($collective, Box::new($buffers));
        }
    )*};
}

impl<'a> Coalesced<'a> {
    pub(crate) fn new() -> Self {
        Self { calls: Vec::new(), buffers: Vec::new() }
    }

    #[track_caller]
    fn add(&mut self, collective: Collective<'static>, buffers: Box<dyn CallBuffers + Send + 'a>) {
        self.calls.push(AddedCall { collective, location: Location::caller() });
        self.buffers.push(buffers);
    }

    methods! {
        all_reduce<T: BufferMut + Send>(buffer: &'a mut T, op: ReduceOp)
            = Collective::AllReduce { op }, OneBuffer(buffer);
        all_reduce_into<I: Buffer + Sync, O: BufferMut + Send>(input: &'a I, output: &'a mut O, op: ReduceOp)
            = Collective::AllReduce { op }, TwoBuffers { input, output };
        reduce<T: BufferMut + Send>(buffer: &'a mut T, op: ReduceOp, root: usize)
            = Collective::Reduce { op, root }, OneBuffer(buffer);
        reduce_into<I: Buffer + Sync, O: BufferMut + Send>(
            input: &'a I, output: &'a mut O, op: ReduceOp, root: usize
        ) = Collective::Reduce { op, root }, TwoBuffers { input, output };
        broadcast<T: BufferMut + Send>(buffer: &'a mut T, root: usize)
            = Collective::Broadcast { root }, OneBuffer(buffer);

        all_gather<I: Buffer + Sync, O: BufferMut + Send>(input: &'a I, output: &'a mut O)
            = Collective::AllGather { counts: None }, TwoBuffers { input, output };
        all_gather_in_place<T: BufferMut + Send>(buffer: &'a mut T)
            = Collective::AllGather { counts: None }, OneBuffer(buffer);
        all_gather_uneven<I: Buffer + Sync, O: BufferMut + Send>(
            input: &'a I, output: &'a mut O, counts: &[usize]
        ) = Collective::AllGather { counts: owned_counts(counts) }, TwoBuffers { input, output };

        reduce_scatter<I: Buffer + Sync, O: BufferMut + Send>(input: &'a I, output: &'a mut O, op: ReduceOp)
            = Collective::ReduceScatter { op, counts: None }, TwoBuffers { input, output };
        reduce_scatter_in_place<T: BufferMut + Send>(buffer: &'a mut T, op: ReduceOp)
            = Collective::ReduceScatter { op, counts: None }, OneBuffer(buffer);
        reduce_scatter_uneven<I: Buffer + Sync, O: BufferMut + Send>(
            input: &'a I, output: &'a mut O, counts: &[usize], op: ReduceOp
        ) = Collective::ReduceScatter { op, counts: owned_counts(counts) }, TwoBuffers { input, output };

        all_to_all<I: Buffer + Sync, O: BufferMut + Send>(input: &'a I, output: &'a mut O)
            = Collective::AllToAll { input_counts: None, output_counts: None }, TwoBuffers { input, output };
        all_to_all_uneven<I: Buffer + Sync, O: BufferMut + Send>(
            input: &'a I, input_counts: &[usize], output: &'a mut O, output_counts: &[usize]
        ) = Collective::AllToAll { input_counts: owned_counts(input_counts), output_counts: owned_counts(output_counts) },
            TwoBuffers { input, output };

        gather<I: Buffer + Sync, O: BufferMut + Send>(input: &'a I, output: &'a mut O, root: usize)
            = Collective::Gather { root, counts: None }, TwoBuffers { input, output };
        gather_uneven<I: Buffer + Sync, O: BufferMut + Send>(
            input: &'a I, output: &'a mut O, counts: &[usize], root: usize
        ) = Collective::Gather { root, counts: owned_counts(counts) }, TwoBuffers { input, output };
        scatter<I: Buffer + Sync, O: BufferMut + Send>(input: &'a I, output: &'a mut O, root: usize)
            = Collective::Scatter { root, counts: None }, TwoBuffers { input, output };
        scatter_uneven<I: Buffer + Sync, O: BufferMut + Send>(
            input: &'a I, output: &'a mut O, counts: &[usize], root: usize
        ) = Collective::Scatter { root, counts: owned_counts(counts) }, TwoBuffers { input, output };
    }
}

impl fmt::Debug for Coalesced<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.calls.iter().map(|call| call.collective.name())).finish()
    }
}

impl Request for Coalesced<'_> {
    fn method(&self) -> &'static str {
        "coalesce"
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        let count = self.calls.len();
        if count > MAX_COALESCED_CALLS {
            return Err(invalid_argument(format!(
                "it takes up to {MAX_COALESCED_CALLS} calls, not {count}; split them"
            )));
        }
        let mut borrowed = Vec::with_capacity(count);
        borrow_all(&mut self.buffers, &mut borrowed, &mut |borrowed| {
            validate(&self.calls, borrowed, group, use_op)
        })
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        for buffers in &mut self.buffers {
            if !buffers.follow(device)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Adds the memory of all `buffers` to `borrowed`, and calls `finish` while they are borrowed.
fn borrow_all(
    buffers: &mut [Box<dyn CallBuffers + Send + '_>],
    borrowed: &mut Vec<CallMemory>,
    finish: &mut dyn FnMut(&[CallMemory]) -> Result<()>,
) -> Result<()> {
    let [first, others @ ..] = buffers else { return finish(borrowed) };
    first.borrow(&mut |memory| {
        borrowed.push(memory);
        borrow_all(others, borrowed, finish)
    })
}

fn validate(
    calls: &[AddedCall],
    borrowed: &[CallMemory],
    group: &RankInfo,
    use_op: UseOp<'_>,
) -> Result<()> {
    let mut ops = Vec::with_capacity(calls.len());
    let mut accesses = Vec::with_capacity(2 * calls.len());
    let mut owner_streams = SmallVec::<[Option<Stream>; 4]>::new();
    for (index, (call, memory)) in calls.iter().zip(borrowed).enumerate() {
        let op =
            validate_call(&call.collective, memory, group, &mut accesses).map_err(|error| {
                let AddedCall { collective, location } = call;
                let place =
                    format!("{} at {}:{}", collective.name(), location.file(), location.line());
                error.context(format_args!("call {} of {}, {place}", index + 1, calls.len()))
            })?;
        ops.push(op);
        for buffer in memory.input.iter().chain([&memory.output]) {
            if !owner_streams.contains(&buffer.owner_stream()) {
                owner_streams.push(buffer.owner_stream());
            }
        }
    }
    if is_written_memory_shared(&mut accesses) {
        return Err(invalid_argument(
            "one call's output overlaps a buffer of another; make such calls one after the other",
        ));
    }
    let call_sites: Vec<_> = calls.iter().map(|call| call.location).collect();
    use_op(&ValidatedOp {
        op: Op::Coalesced(&ops),
        owner_streams: &owner_streams,
        call_sites: &call_sites,
    })
}

/// Builds one call's operation, and adds its buffers to `accesses`.
fn validate_call<'a>(
    collective: &'a Collective<'_>,
    memory: &CallMemory,
    group: &RankInfo,
    accesses: &mut Vec<Access>,
) -> Result<Op<'a>> {
    let output = *memory.output.check(group.device)?;
    accesses.push(Access { buffer: output, is_written: true });
    let Some(input) = &memory.input else { return collective.in_place_op(group, output) };
    let input = *input.check(group.device)?;
    accesses.push(Access { buffer: input, is_written: false });
    out_of_place_op(collective, group, input, output)
}
