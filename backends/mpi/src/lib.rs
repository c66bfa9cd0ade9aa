//! The `mpi` backend: host buffers across machines, through the site's MPI.
//!
//! MPI cannot cancel a collective, so it is never given a user's buffer. Data passes through
//! [`staging`] memory in chunks, and after an abort that memory is leaked, since MPI may still use it.
//! The chunks also keep every count below 2³¹, which is the limit of MPI's `int`.
//!
//! MPI only moves bytes. Reductions are rankwise's own, so all types and `Avg` work, and results have
//! the same bits as on `shm`.

mod call;
mod collectives;
mod comm;
mod handle;
mod library;
mod pipeline;
mod rendezvous;
mod session;
mod staging;
mod timeouts;
mod transfers;
mod world;

use std::ffi::OsStr;

use rankwise_backend::{
    BackendInfo, CommBackend, Dump, Error, ErrorKind, Init, Launch, Op, OpKind, Result,
};

use crate::collectives::{all_gather, all_reduce, all_to_all, barrier, broadcast, reduce_scatter};
use crate::comm::Comm;
use crate::library::{library_path, library_version};
use crate::session::Session;
use crate::transfers::run_transfers;

rankwise_backend::export_backend!(Mpi);

struct Mpi;

impl CommBackend for Mpi {
    type Comm = Comm;

    // This does not initialise MPI, because `rankwise run` and `rankwise doctor` open a backend too, and
    // are no part of the MPI job. The first `create` does it.
    fn open(library: Option<&OsStr>) -> Result<Self> {
        if library.is_some() {
            let message = "the mpi plugin uses the MPI that it was built for; build one for each";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        Ok(Self)
    }

    fn info(&self) -> BackendInfo {
        let info = BackendInfo::new("mpi", library_version())
            .with_ops([OpKind::Barrier, OpKind::Broadcast, OpKind::AllReduce, OpKind::AllToAll])
            .with_ops([OpKind::AllGather, OpKind::AllGatherUneven])
            .with_ops([OpKind::ReduceScatter, OpKind::ReduceScatterUneven]);
        match library_path() {
            Some(path) => info.with_library(path),
            None => info,
        }
    }

    fn create(&self, init: &Init<'_>) -> Result<Comm> {
        Comm::create(init)
    }

    fn destroy(&self, comm: &Comm) -> Result<()> {
        comm.destroy()
    }

    fn abort(&self, comm: &Comm) {
        comm.abort();
    }

    fn dump(&self, comm: &Comm) -> Result<Dump> {
        Ok(comm.dump())
    }

    unsafe fn launch(&self, comm: &Comm, launch: &Launch<'_>) -> Result<()> {
        let session = &mut Session::begin(comm, launch.deadline)?;
        // SAFETY: each function has the conditions that `CommBackend::launch` sets for its `Op`, which
        // the caller meets. `info` lists no device, so the buffers are host memory.
        unsafe {
            match *launch.op {
                Op::Barrier => barrier(session),
                Op::Broadcast { buffer, root } => broadcast(session, buffer, root),
                Op::AllReduce { input, output, op } => all_reduce(session, input, output, op),
                Op::AllGather { input, output, parts } => all_gather(session, input, output, parts),
                Op::ReduceScatter { input, output, parts, op } => {
                    reduce_scatter(session, input, output, parts, op)
                }
                Op::AllToAll { input, output, input_parts, .. } => {
                    all_to_all(session, input, output, input_parts)
                }
                Op::Transfers(transfers) => run_transfers(session, transfers),
                _ => Err(Error::unsupported(launch.op.kind())),
            }
        }
    }
}
