//! Creates and frees an `MPI_Comm`.

use std::ffi::c_int;

use mpi::ffi;
use rankwise_backend::Result;

use crate::call::{mpi_call, set_errors_return};
use crate::rendezvous::Membership;

/// A live MPI communicator. Dropping it leaks the communicator, which is the only safe thing to do
/// while it may have requests outstanding.
pub struct CommHandle(ffi::MPI_Comm);

// SAFETY: `world.rs` insists on `MPI_THREAD_MULTIPLE`, so any thread may use a communicator.
unsafe impl Send for CommHandle {}

impl CommHandle {
    /// Blocks until all members have called it. Unlike `MPI_Comm_split`, `MPI_Comm_create_group`
    /// involves no other process.
    pub fn create(membership: &Membership) -> Result<Self> {
        let Membership { tag, world_ranks } = membership;
        // SAFETY: a `Membership` is made only once MPI is initialised, and holds distinct ranks of the
        // world. Each group and the communicator are used only after the call that makes them succeeds.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            let mut world_group = ffi::RSMPI_GROUP_NULL;
            mpi_call("MPI_Comm_group", || ffi::MPI_Comm_group(world, &mut world_group))?;
            let mut group = ffi::RSMPI_GROUP_NULL;
            mpi_call("MPI_Group_incl", || {
                let count = world_ranks.len() as c_int;
                ffi::MPI_Group_incl(world_group, count, world_ranks.as_ptr(), &mut group)
            })?;
            let mut comm = ffi::RSMPI_COMM_NULL;
            mpi_call("MPI_Comm_create_group", || {
                ffi::MPI_Comm_create_group(world, group, *tag, &mut comm)
            })?;
            mpi_call("MPI_Group_free", || ffi::MPI_Group_free(&mut world_group))?;
            mpi_call("MPI_Group_free", || ffi::MPI_Group_free(&mut group))?;
            set_errors_return(comm)?;
            Ok(Self(comm))
        }
    }

    pub fn raw(&self) -> ffi::MPI_Comm {
        self.0
    }

    /// # Safety
    /// MPI is not finalized, and every request on this communicator has completed.
    pub unsafe fn free(mut self) -> Result<()> {
        // SAFETY: the handle is live and is consumed here, and the caller promises that it is idle.
        mpi_call("MPI_Comm_free", || unsafe { ffi::MPI_Comm_free(&mut self.0) })
    }
}
