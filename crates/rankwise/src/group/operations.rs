//! Operations that borrow their buffers.

use rankwise_backend::{CommBackend, ReduceOp, Result};

use super::ProcessGroup;
use crate::memory::{Buffer, BufferMut};
use crate::op::{
    Barrier, Batch, Collective, Counts, InPlace, OutOfPlace, RecvFrom, SendTo, Transfers,
};

fn uneven(counts: &[usize]) -> Counts<'_> {
    Some(counts.into())
}

/// # Operations
///
/// A buffer that is *divided* holds one part for each rank, back to back in rank order. Parts are
/// equal, or in the `_uneven` forms have the given `counts` of elements. A buffer or `counts` that
/// only the root needs is ignored elsewhere, and may be empty there.
impl<B: CommBackend> ProcessGroup<B> {
    /// Replaces `buffer` with the reduction of all ranks' buffers.
    #[track_caller]
    pub fn all_reduce(&self, buffer: &mut (impl BufferMut + ?Sized), op: ReduceOp) -> Result<()> {
        self.handle.run(&mut InPlace::new(Collective::AllReduce { op }, buffer))
    }

    /// Writes the reduction of all ranks' inputs to `output`.
    #[track_caller]
    pub fn all_reduce_into(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(Collective::AllReduce { op }, input, output))
    }

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers. Other ranks' buffers
    /// are left as they are.
    #[track_caller]
    pub fn reduce(
        &self,
        buffer: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.handle.run(&mut InPlace::new(Collective::Reduce { op, root }, buffer))
    }

    /// Writes the reduction of all ranks' inputs to the root's `output`.
    #[track_caller]
    pub fn reduce_into(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
        root: usize,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(Collective::Reduce { op, root }, input, output))
    }

    /// Replaces `buffer` with the root's.
    #[track_caller]
    pub fn broadcast(&self, buffer: &mut (impl BufferMut + ?Sized), root: usize) -> Result<()> {
        self.handle.run(&mut InPlace::new(Collective::Broadcast { root }, buffer))
    }

    /// Fills the divided `output` with every rank's `input`.
    #[track_caller]
    pub fn all_gather(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(Collective::AllGather { counts: None }, input, output))
    }

    /// Fills the divided `buffer`, in which each rank has written its own part.
    #[track_caller]
    pub fn all_gather_in_place(&self, buffer: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        self.handle.run(&mut InPlace::new(Collective::AllGather { counts: None }, buffer))
    }

    /// [`all_gather`](Self::all_gather) in which rank `r` gives `counts[r]` elements.
    #[track_caller]
    #[doc(alias = "MPI_Allgatherv")]
    pub fn all_gather_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::AllGather { counts: uneven(counts) },
            input,
            output,
        ))
    }

    /// Reduces all ranks' divided inputs, and writes this rank's part of the result to `output`.
    #[track_caller]
    pub fn reduce_scatter(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::ReduceScatter { op, counts: None },
            input,
            output,
        ))
    }

    /// Replaces this rank's part of the divided `buffer` with its reduction. The other parts are
    /// left as they are.
    #[track_caller]
    pub fn reduce_scatter_in_place(
        &self,
        buffer: &mut (impl BufferMut + ?Sized),
        op: ReduceOp,
    ) -> Result<()> {
        self.handle.run(&mut InPlace::new(Collective::ReduceScatter { op, counts: None }, buffer))
    }

    /// [`reduce_scatter`](Self::reduce_scatter) in which rank `r` gets `counts[r]` elements.
    #[track_caller]
    #[doc(alias = "MPI_Reduce_scatter")]
    pub fn reduce_scatter_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::ReduceScatter { op, counts: uneven(counts) },
            input,
            output,
        ))
    }

    /// Sends part `r` of the divided `input` to rank `r`, and fills part `r` of `output` from it.
    #[track_caller]
    pub fn all_to_all(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::AllToAll { input_counts: None, output_counts: None },
            input,
            output,
        ))
    }

    /// [`all_to_all`](Self::all_to_all) that sends `input_counts[r]` elements to rank `r`, and gets
    /// `output_counts[r]` from it.
    #[track_caller]
    #[doc(alias = "MPI_Alltoallv")]
    pub fn all_to_all_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        input_counts: &[usize],
        output: &mut (impl BufferMut + ?Sized),
        output_counts: &[usize],
    ) -> Result<()> {
        let input_counts = uneven(input_counts);
        let output_counts = uneven(output_counts);
        self.handle.run(&mut OutOfPlace::new(
            Collective::AllToAll { input_counts, output_counts },
            input,
            output,
        ))
    }

    /// Fills the root's divided `output` with every rank's `input`.
    #[track_caller]
    pub fn gather(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::Gather { root, counts: None },
            input,
            output,
        ))
    }

    /// [`gather`](Self::gather) in which rank `r` gives the root's `counts[r]` elements.
    #[track_caller]
    #[doc(alias = "MPI_Gatherv")]
    pub fn gather_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::Gather { root, counts: uneven(counts) },
            input,
            output,
        ))
    }

    /// Writes this rank's part of the root's divided `input` to `output`.
    #[track_caller]
    pub fn scatter(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::Scatter { root, counts: None },
            input,
            output,
        ))
    }

    /// [`scatter`](Self::scatter) in which rank `r` gets the root's `counts[r]` elements.
    #[track_caller]
    #[doc(alias = "MPI_Scatterv")]
    pub fn scatter_uneven(
        &self,
        input: &(impl Buffer + ?Sized),
        output: &mut (impl BufferMut + ?Sized),
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.handle.run(&mut OutOfPlace::new(
            Collective::Scatter { root, counts: uneven(counts) },
            input,
            output,
        ))
    }

    /// Returns once every rank has called it. It blocks the host on a device too.
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        self.handle.run(&mut Barrier)?;
        if self.device().is_host() { Ok(()) } else { self.synchronize() }
    }

    /// Sends `buffer` to rank `to`. This may block until it is received, so two ranks that send to
    /// each other need a [`batch`](Self::batch) or a [`link`](Self::link).
    #[track_caller]
    pub fn send(&self, buffer: &(impl Buffer + ?Sized), to: usize) -> Result<()> {
        self.handle.run(&mut SendTo(buffer, to))
    }

    /// Fills `buffer` from the next send of rank `from`, which must have the same type and length.
    #[track_caller]
    pub fn recv(&self, buffer: &mut (impl BufferMut + ?Sized), from: usize) -> Result<()> {
        self.handle.run(&mut RecvFrom(buffer, from))
    }

    /// Runs sends and receives that progress together. A rank may send to itself here.
    ///
    /// ```
    /// use rankwise::{Device, RecvFrom, SendTo};
    ///
    /// rankwise::local(3, |_| Ok(Device::host()), |group| {
    ///     let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
    ///     let mut received = [0];
    ///     group.batch((SendTo(&[group.rank() as u32], next), RecvFrom(&mut received, previous)))?;
    ///     assert_eq!(received, [previous as u32]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "batch_isend_irecv")]
    pub fn batch(&self, transfers: impl Batch) -> Result<()> {
        self.handle.run(&mut Transfers(transfers))
    }
}
