//! Collectives that go in one launch, and how their buffers are borrowed all at once.
//!
//! As in a batch, each call borrows its buffers and goes on with the rest from inside that callback. The
//! calls are validated only in the innermost one, which keeps the frames of the recursion small.

use std::fmt;

use rankwise_backend::{Op, ReduceOp, Result, Stream};
use smallbox::space::S4;
use smallbox::{SmallBox, smallbox};
use smallvec::SmallVec;

use super::overlap::{Access, is_written_memory_shared};
use super::request::{UseOp, out_of_place_op};
use super::{Collective, RankInfo, Request, SourceLine, ValidatedOp, owned_counts};
use crate::config::limits::MAX_COALESCED_CALLS;
use crate::memory::{Buffer, BufferMut, Device, Memory};
use crate::util::error::invalid_argument;

/// The lists start with room for this many, since growing them delays the launch.
const USUAL_CALLS: usize = 128;

/// The calls of [`ProcessGroup::coalesce`](crate::ProcessGroup::coalesce).
///
/// Each method adds the [`ProcessGroup`](crate::ProcessGroup) method of the same name, and keeps its buffers
/// borrowed. The arguments are checked when all calls have been added.
pub struct Coalesced<'a> {
    calls: Vec<AddedCall>,
    /// This and the next have one entry for each call.
    call_sites: Vec<SourceLine>,
    buffers: Vec<AnyBuffers<'a>>,
}

struct AddedCall {
    collective: Collective<'static>,
    is_in_place: bool,
}

/// The rest of the work, which runs while the buffers so far are borrowed.
type Rest<'a> = &'a mut dyn FnMut(&mut Vec<Memory>) -> Result<()>;

trait CallBuffers {
    fn is_in_place(&self) -> bool;

    /// Adds the memory of the input, if there is one, and of the output to `list`. Then it calls `rest`.
    fn borrow(&mut self, list: &mut Vec<Memory>, rest: Rest<'_>) -> Result<()>;

    /// Calls [`Buffer::follow`] on the buffers, and returns whether all of them could.
    fn follow(&mut self, device: &Device) -> Result<bool>;
}

/// A box with room inside it for two references to slices. An allocation for each call would cost a fifth of
/// the host's time.
type AnyBuffers<'a> = SmallBox<dyn CallBuffers + Send + 'a, S4>;

struct OneBuffer<'a, B: ?Sized>(&'a mut B);

impl<B: BufferMut + ?Sized> CallBuffers for OneBuffer<'_, B> {
    fn is_in_place(&self) -> bool {
        true
    }

    fn borrow(&mut self, list: &mut Vec<Memory>, rest: Rest<'_>) -> Result<()> {
        self.0.with_raw_mut(|buffer| {
            list.push(buffer);
            rest(list)
        })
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
    fn is_in_place(&self) -> bool {
        false
    }

    fn borrow(&mut self, list: &mut Vec<Memory>, rest: Rest<'_>) -> Result<()> {
        self.input.with_raw(|input| {
            list.push(input);
            self.output.with_raw_mut(|output| {
                list.push(output);
                rest(list)
            })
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
            self.add($collective, smallbox!($buffers));
        }
    )*};
}

impl<'a> Coalesced<'a> {
    pub(crate) fn new() -> Self {
        Self {
            calls: Vec::with_capacity(USUAL_CALLS),
            call_sites: Vec::with_capacity(USUAL_CALLS),
            buffers: Vec::with_capacity(USUAL_CALLS),
        }
    }

    // Unless this is inlined, its arguments are copied through the stack, which stalls the processor.
    #[inline(always)]
    #[track_caller]
    fn add(&mut self, collective: Collective<'static>, buffers: AnyBuffers<'a>) {
        self.calls.push(AddedCall { collective, is_in_place: buffers.is_in_place() });
        self.call_sites.push(SourceLine::caller());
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
        let mut borrowed = Vec::with_capacity(2 * count);
        borrow_all(&mut self.buffers, &mut borrowed, &mut |borrowed| {
            validate(&self.calls, &self.call_sites, borrowed, group, use_op)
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

/// Adds the memory of all `buffers` to `list`, and calls `rest` while they are borrowed.
fn borrow_all(
    buffers: &mut [AnyBuffers<'_>],
    list: &mut Vec<Memory>,
    rest: Rest<'_>,
) -> Result<()> {
    let [first, others @ ..] = buffers else { return rest(list) };
    first.borrow(list, &mut |list| borrow_all(others, list, rest))
}

#[inline(never)]
fn validate(
    calls: &[AddedCall],
    call_sites: &[SourceLine],
    borrowed: &[Memory],
    group: &RankInfo,
    use_op: UseOp<'_>,
) -> Result<()> {
    let mut ops = Vec::with_capacity(calls.len());
    let mut accesses = Vec::with_capacity(borrowed.len());
    for (index, (call, site)) in calls.iter().zip(call_sites).enumerate() {
        // Each buffer adds one access, so those so far say where this call's buffers begin.
        let buffers = &borrowed[accesses.len()..];
        add_op(call, buffers, group, &mut ops, &mut accesses).map_err(|error| {
            let place = format!("{} at {site}", call.collective.name());
            error.context(format_args!("call {} of {}, {place}", index + 1, calls.len()))
        })?;
    }
    if is_written_memory_shared(&mut accesses) {
        return Err(invalid_argument(
            "one call's output overlaps a buffer of another; make such calls one after the other",
        ));
    }
    let mut owner_streams = SmallVec::<[Option<Stream>; 4]>::new();
    for memory in borrowed {
        if !owner_streams.contains(&memory.owner_stream()) {
            owner_streams.push(memory.owner_stream());
        }
    }
    use_op(&ValidatedOp { op: Op::Coalesced(&ops), owner_streams: &owner_streams, call_sites })
}

/// Validates a call whose buffers are the first of `buffers`, and adds it to both lists.
#[inline(always)]
fn add_op<'a>(
    call: &'a AddedCall,
    buffers: &[Memory],
    group: &RankInfo,
    ops: &mut Vec<Op<'a>>,
    accesses: &mut Vec<Access>,
) -> Result<()> {
    let first = *buffers[0].check(group.device)?;
    accesses.push(Access::new(first, call.is_in_place));
    if call.is_in_place {
        ops.push(call.collective.in_place_op(group, first)?);
        return Ok(());
    }
    let output = *buffers[1].check(group.device)?;
    accesses.push(Access::new(output, true));
    ops.push(out_of_place_op(&call.collective, group, first, output)?);
    Ok(())
}
