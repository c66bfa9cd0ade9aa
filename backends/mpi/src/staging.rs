//! Staging memory, which is the only memory that MPI is given.
//!
//! MPI cannot cancel a collective, so after a timeout it may go on using the call's memory for ever.
//! The types here make that harmless. Starting a call moves a [`Slot`] into a [`Request`], and only the
//! call's completion gives the slot back. A request that is dropped leaks its slot.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;

use mpi::ffi;
use rankwise_backend::{RawBuffer, Result};

use crate::call::mpi_call;
use crate::handle::CommHandle;

unsafe extern "C" {
    /// `MPI_IN_PLACE`, from `in_place.c`.
    static rankwise_mpi_in_place: *const c_void;
}

/// Memory that is divided into parts, back to back, as MPI's `v` collectives take it.
#[derive(Default)]
pub struct StagingBuffer {
    /// The memory is made of words so that it is aligned for every element type.
    words: Vec<u64>,
    /// Each part's length in bytes.
    counts: Vec<c_int>,
    /// Each part's offset in bytes.
    displacements: Vec<c_int>,
}

impl StagingBuffer {
    /// Makes a part of each of these lengths in bytes. Their contents are left over from earlier calls.
    pub fn set_parts(&mut self, lengths: impl IntoIterator<Item = usize>) {
        self.counts.clear();
        self.displacements.clear();
        let mut end = 0;
        for length in lengths {
            self.counts.push(length as c_int);
            self.displacements.push(end as c_int);
            end += length;
        }
        assert!(c_int::try_from(end).is_ok(), "a round is too large");
        // There is always one word, so that MPI gets a real address even for no data.
        let words_needed = end.div_ceil(size_of::<u64>()).max(1);
        if self.words.len() < words_needed {
            self.words.resize(words_needed, 0);
        }
    }

    pub fn part(&mut self, index: usize) -> &mut [u8] {
        let offset = self.displacements[index] as usize;
        let length = self.counts[index] as usize;
        // SAFETY: `set_parts` made `words` long enough for every part, and any bytes are valid words.
        unsafe { std::slice::from_raw_parts_mut(self.address().cast::<u8>().add(offset), length) }
    }

    fn address(&mut self) -> *mut c_void {
        self.words.as_mut_ptr().cast()
    }
}

/// Copies a chunk of the user's buffer into staging memory of the same length.
///
/// # Safety
/// `from` is readable host memory that nothing is writing.
pub unsafe fn copy_in(from: RawBuffer, to: &mut [u8]) {
    // SAFETY: the caller promises that the chunk is readable and unchanging.
    to.copy_from_slice(unsafe { from.as_bytes() });
}

/// Copies bytes into a chunk of the user's buffer of the same length.
///
/// # Safety
/// `to` is writable host memory that nothing else is using, and does not overlap `from`.
pub unsafe fn copy_out(from: &[u8], to: RawBuffer) {
    // SAFETY: the caller promises that the chunk is writable and that this is its only use.
    unsafe { to.as_bytes_mut() }.copy_from_slice(from);
}

/// A nonblocking MPI call on a [`Slot`].
#[derive(Clone, Copy)]
pub enum MpiCall {
    /// `MPI_Ibarrier`, which uses no memory.
    Barrier,
    /// `MPI_Ibcast` of the one part of `data`.
    Broadcast { root: usize },
    /// `MPI_Iallgatherv` in place. `data` has a part for each rank, and each rank fills its own.
    AllGather,
    /// `MPI_Ialltoallv` from `outgoing` to `data`. Both have a part for each rank.
    AllToAll,
    /// `MPI_Isend` of the one part of `data`.
    Send { peer: usize, tag: u16 },
    /// `MPI_Irecv` into the one part of `data`.
    Recv { peer: usize, tag: u16 },
}

/// The staging memory of one MPI call.
#[derive(Default)]
pub struct Slot {
    pub data: StagingBuffer,
    /// The send buffer of an all-to-all, which is the only call that needs two.
    pub outgoing: StagingBuffer,
}

impl Slot {
    /// Starts `call` on this slot's memory. Every count is in bytes.
    ///
    /// # Safety
    /// MPI is not finalized, and `comm` has `comm_size` ranks.
    pub unsafe fn start(
        self,
        call: MpiCall,
        comm: &CommHandle,
        comm_size: usize,
    ) -> Result<Request> {
        // MPI may hold on to the memory even if the call fails, so an early return must leak it.
        let mut slot = ManuallyDrop::new(self);
        let Self { data, outgoing } = &mut *slot;
        let comm = comm.raw();
        let address = data.address();
        // SAFETY: the counts and displacements describe memory that `set_parts` allocated, and the
        // assertions check that there is one of each for every rank. All of it is on the heap, where
        // the `Request` keeps it untouched until the call is complete.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            let mut request = ffi::RSMPI_REQUEST_NULL;
            match call {
                MpiCall::Barrier => {
                    mpi_call("MPI_Ibarrier", || ffi::MPI_Ibarrier(comm, &mut request))
                }
                MpiCall::Broadcast { root } => mpi_call("MPI_Ibcast", || {
                    ffi::MPI_Ibcast(
                        address,
                        data.counts[0],
                        byte,
                        root as c_int,
                        comm,
                        &mut request,
                    )
                }),
                MpiCall::AllGather => mpi_call("MPI_Iallgatherv", || {
                    assert!(data.counts.len() == comm_size);
                    ffi::MPI_Iallgatherv(
                        rankwise_mpi_in_place,
                        0,
                        byte,
                        address,
                        data.counts.as_ptr(),
                        data.displacements.as_ptr(),
                        byte,
                        comm,
                        &mut request,
                    )
                }),
                MpiCall::AllToAll => mpi_call("MPI_Ialltoallv", || {
                    assert!(data.counts.len() == comm_size && outgoing.counts.len() == comm_size);
                    ffi::MPI_Ialltoallv(
                        outgoing.address(),
                        outgoing.counts.as_ptr(),
                        outgoing.displacements.as_ptr(),
                        byte,
                        address,
                        data.counts.as_ptr(),
                        data.displacements.as_ptr(),
                        byte,
                        comm,
                        &mut request,
                    )
                }),
                MpiCall::Send { peer, tag } => mpi_call("MPI_Isend", || {
                    let count = data.counts[0];
                    ffi::MPI_Isend(
                        address,
                        count,
                        byte,
                        peer as c_int,
                        tag.into(),
                        comm,
                        &mut request,
                    )
                }),
                MpiCall::Recv { peer, tag } => mpi_call("MPI_Irecv", || {
                    let count = data.counts[0];
                    ffi::MPI_Irecv(
                        address,
                        count,
                        byte,
                        peer as c_int,
                        tag.into(),
                        comm,
                        &mut request,
                    )
                }),
            }?;
            let slot = Some(ManuallyDrop::into_inner(slot));
            Ok(Request { raw: request, slot: ManuallyDrop::new(slot) })
        }
    }
}

/// An `MPI_Request`, and the memory that it uses.
pub struct Request {
    raw: ffi::MPI_Request,
    /// This is never dropped, since MPI may still be using it. It is `None` once `test` has returned it.
    slot: ManuallyDrop<Option<Slot>>,
}

impl Request {
    /// Calls `MPI_Test`, which also lets MPI make progress. Returns the slot if the call is complete.
    pub fn test(&mut self) -> Result<Option<Slot>> {
        let mut is_complete = 0;
        // SAFETY: `raw` is the request that MPI returned. Once that is complete MPI replaces it with
        // `MPI_REQUEST_NULL`, which `MPI_Test` accepts too.
        mpi_call("MPI_Test", || unsafe {
            ffi::MPI_Test(&mut self.raw, &mut is_complete, ffi::RSMPI_STATUS_IGNORE)
        })?;
        if is_complete == 0 {
            return Ok(None);
        }
        Ok(self.slot.take())
    }
}
