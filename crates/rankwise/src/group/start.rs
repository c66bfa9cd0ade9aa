//! Operations that own their buffers.

use rankwise_backend::{AnyBackend, CommBackend, ReduceOp, Result};

use super::ProcessGroup;
use crate::memory::{Buffer, BufferMut};
use crate::op::{
    Barrier, Batch, Collective, InPlace, OutOfPlace, RecvFrom, SendTo, Transfers, owned_counts,
};
use crate::work::{Rejected, Work, restore_type};

/// Starts an operation in the background; from [`ProcessGroup::start`].
///
/// Each method is the [`ProcessGroup`] method of the same name, except that it takes its buffers. The
/// [`Work`] hands them back, an input and an output as a pair; so does [`Rejected`].
///
/// On a device the operation runs on the group's communication stream, after the work that is now in
/// the handle's stream.
///
/// ```
/// use rankwise::{Device, ReduceOp};
///
/// rankwise::local(2, |_| Ok(Device::host()), |group| {
///     let work = group.start().all_reduce(vec![1.5_f32; 4], ReduceOp::Sum)?;
///     // Compute something else here.
///     assert_eq!(work.wait()?, [3.0; 4]);
///     Ok(())
/// })?;
/// # Ok::<(), rankwise::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Start<'a, B: CommBackend = AnyBackend>(pub(super) &'a ProcessGroup<B>);

impl<B: CommBackend> ProcessGroup<B> {
    /// The same operations, but taking their buffers and running in the background.
    #[doc(alias = "async_op", alias = "nonblocking")]
    pub fn start(&self) -> Start<'_, B> {
        Start(self)
    }
}

/// Writes each method from its buffers, its other arguments and its request.
macro_rules! methods {
    ($($name:ident<$($ty:ident: $bound:ident),*>($($arg:ident: $arg_ty:ty),*) -> $out:ty = $request:expr;)*) => {$(
        #[doc = concat!("Starts [`ProcessGroup::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name<$($ty: $bound + Send + 'static),*>(
            self,
            $($arg: $arg_ty),*
        ) -> Result<Work<$out>, Rejected<$out>> {
            restore_type(self.0.handle.start(Box::new($request)))
        }
    )*};
}

impl<B: CommBackend> Start<'_, B> {
    methods! {
        all_reduce<T: BufferMut>(buffer: T, op: ReduceOp) -> T
            = InPlace::new(Collective::AllReduce { op }, buffer);
        all_reduce_into<I: Buffer, O: BufferMut>(input: I, output: O, op: ReduceOp) -> (I, O)
            = OutOfPlace::new(Collective::AllReduce { op }, input, output);
        reduce<T: BufferMut>(buffer: T, op: ReduceOp, root: usize) -> T
            = InPlace::new(Collective::Reduce { op, root }, buffer);
        reduce_into<I: Buffer, O: BufferMut>(input: I, output: O, op: ReduceOp, root: usize) -> (I, O)
            = OutOfPlace::new(Collective::Reduce { op, root }, input, output);
        broadcast<T: BufferMut>(buffer: T, root: usize) -> T
            = InPlace::new(Collective::Broadcast { root }, buffer);

        all_gather<I: Buffer, O: BufferMut>(input: I, output: O) -> (I, O)
            = OutOfPlace::new(Collective::AllGather { counts: None }, input, output);
        all_gather_in_place<T: BufferMut>(buffer: T) -> T
            = InPlace::new(Collective::AllGather { counts: None }, buffer);
        all_gather_uneven<I: Buffer, O: BufferMut>(input: I, output: O, counts: &[usize]) -> (I, O)
            = OutOfPlace::new(Collective::AllGather { counts: owned_counts(counts) }, input, output);

        reduce_scatter<I: Buffer, O: BufferMut>(input: I, output: O, op: ReduceOp) -> (I, O)
            = OutOfPlace::new(Collective::ReduceScatter { op, counts: None }, input, output);
        reduce_scatter_in_place<T: BufferMut>(buffer: T, op: ReduceOp) -> T
            = InPlace::new(Collective::ReduceScatter { op, counts: None }, buffer);
        reduce_scatter_uneven<I: Buffer, O: BufferMut>(
            input: I, output: O, counts: &[usize], op: ReduceOp
        ) -> (I, O) = OutOfPlace::new(Collective::ReduceScatter { op, counts: owned_counts(counts) }, input, output);

        all_to_all<I: Buffer, O: BufferMut>(input: I, output: O) -> (I, O)
            = OutOfPlace::new(Collective::AllToAll { input_counts: None, output_counts: None }, input, output);
        all_to_all_uneven<I: Buffer, O: BufferMut>(
            input: I, input_counts: &[usize], output: O, output_counts: &[usize]
        ) -> (I, O) = {
            let input_counts = owned_counts(input_counts);
            let output_counts = owned_counts(output_counts);
            OutOfPlace::new(Collective::AllToAll { input_counts, output_counts }, input, output)
        };

        gather<I: Buffer, O: BufferMut>(input: I, output: O, root: usize) -> (I, O)
            = OutOfPlace::new(Collective::Gather { root, counts: None }, input, output);
        gather_uneven<I: Buffer, O: BufferMut>(
            input: I, output: O, counts: &[usize], root: usize
        ) -> (I, O) = OutOfPlace::new(Collective::Gather { root, counts: owned_counts(counts) }, input, output);
        scatter<I: Buffer, O: BufferMut>(input: I, output: O, root: usize) -> (I, O)
            = OutOfPlace::new(Collective::Scatter { root, counts: None }, input, output);
        scatter_uneven<I: Buffer, O: BufferMut>(
            input: I, output: O, counts: &[usize], root: usize
        ) -> (I, O) = OutOfPlace::new(Collective::Scatter { root, counts: owned_counts(counts) }, input, output);

        barrier<>() -> () = Barrier;
        send<T: Buffer>(buffer: T, to: usize) -> T = SendTo(buffer, to);
        recv<T: BufferMut>(buffer: T, from: usize) -> T = RecvFrom(buffer, from);
        batch<T: Batch>(transfers: T) -> T = Transfers(transfers);
    }
}
