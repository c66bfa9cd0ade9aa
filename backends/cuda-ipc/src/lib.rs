//! The `cuda-ipc` backend, for up to 8 processes or threads that share one GPU.
//!
//! Each rank copies what it sends into staging memory of its own, which the other ranks have mapped
//! through CUDA IPC. The ranks synchronise through flags that their streams write and wait for, with
//! CUDA's stream memory operations. No kernel spins on a flag: processes take turns on a GPU, so a
//! spinning kernel would waste its whole time slice.
//!
//! This crate is a plugin. To link it instead, depend on it without its default features, and name it:
//!
//! ```
//! use rankwise_cuda_ipc as _;
//! # assert!(rankwise_backend::__private::linked_backends().contains(&"cuda-ipc"));
//! ```

// A guide to the modules, from the bottom up:
//
// - `layout`: the slots of a rank's staging memory.
// - `driver` and `free_guard`: the driver calls, and when it is safe to make those that free memory.
// - `shared_memory` and `background`: GPU memory that all ranks have mapped, and the thread that frees it.
// - `directory` and `sync_flags`: the shared host memory, with the flags that say whether a slot is full or empty.
// - `rendezvous` and `staging`: setting the staging memory up, and releasing it.
// - `allocation`: the same for registered memory.
// - `plan` and `handshake`: what a collective stages, and the use of the flags around that.
// - `collectives`, `coalesced`, `registered` and `transfers`: the operations.
// - `comm`: the communicator, which ties these together.
mod allocation;
mod background;
mod coalesced;
mod collectives;
mod comm;
mod directory;
mod driver;
mod free_guard;
mod handshake;
mod layout;
mod plan;
mod poll;
mod registered;
mod rendezvous;
mod shared_memory;
mod staging;
mod sync_flags;
mod timeouts;
mod transfers;

use std::ffi::OsStr;
use std::sync::Arc;

use rankwise_backend::{
    BackendInfo, CommBackend, Deadline, DeviceRuntime, Dump, Error, ErrorKind, Init, Launch,
    OpKind, RegisteredMemory, Result,
};
use rankwise_cuda::Cuda;

pub use crate::comm::CudaIpcComm;

const NAME: &str = "cuda-ipc";
const REDUCING_OPS: [OpKind; 4] =
    [OpKind::AllReduce, OpKind::Reduce, OpKind::ReduceScatter, OpKind::ReduceScatterUneven];

rankwise_backend::register_backend!(NAME, CudaIpc);
#[cfg(feature = "plugin")]
rankwise_backend::export_backend!(CudaIpc);

/// The backend for ranks that share one GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CudaIpc;

impl CommBackend for CudaIpc {
    type Comm = CudaIpcComm;

    fn open(library: Option<&OsStr>) -> Result<Self> {
        if library.is_some() {
            let message = "cuda-ipc needs only the driver, and takes no library after a colon";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        Ok(Self)
    }

    fn info(&self) -> BackendInfo {
        BackendInfo::new(NAME, env!("CARGO_PKG_VERSION"))
            .with_device_kind(rankwise_cuda::KIND)
            .with_hints([layout::STAGING_HINT, layout::LINK_STAGING_HINT])
            .with_ops([OpKind::Broadcast, OpKind::AllToAll, OpKind::Coalesced])
            .with_ops([OpKind::AllGather, OpKind::AllGatherUneven])
            .with_capability(REDUCING_OPS, &driver::KERNEL_TYPES, &driver::KERNEL_REDUCTIONS)
    }

    // Callers pass their local rank as the ordinal, but all ranks have to be on one GPU.
    fn device(&self, _ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        Ok(Some(Arc::new(Cuda::open(0)?)))
    }

    fn create(&self, init: &Init<'_>) -> Result<CudaIpcComm> {
        init.validate()?;
        CudaIpcComm::create(init)
    }

    fn destroy(&self, comm: &CudaIpcComm) -> Result<()> {
        comm.destroy()
    }

    fn abort(&self, comm: &CudaIpcComm) {
        comm.abort();
    }

    fn dump(&self, comm: &CudaIpcComm) -> Result<Dump> {
        Ok(comm.dump())
    }

    fn health(&self, comm: &CudaIpcComm) -> Result<()> {
        comm.health()
    }

    unsafe fn alloc(
        &self,
        comm: &CudaIpcComm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        comm.alloc(bytes, deadline)
    }

    unsafe fn launch(&self, comm: &CudaIpcComm, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: `CommBackend::launch` requires a valid `Op` with buffers on this GPU, and a live
        // stream that is ordered after the previous launch. `CudaIpcComm::launch` needs no more.
        unsafe { comm.launch(launch) }
    }
}
