//! GPU memory of which each rank allocates its own part, and maps those of the others.

use rankwise_backend::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::driver::{Gpu, IpcHandle};

/// The processes that a communicator's ranks run in.
#[derive(Clone)]
pub struct Processes {
    pub own_rank: usize,
    /// Each rank's process ID.
    pub pids: Vec<u32>,
}

impl Processes {
    pub fn is_in_this_process(&self, rank: usize) -> bool {
        self.pids[rank] == self.pids[self.own_rank]
    }

    pub fn has_exited(&self, rank: usize) -> bool {
        matches!(std::fs::exists(format!("/proc/{}", self.pids[rank])), Ok(false))
    }
}

/// How the other ranks can reach one rank's memory. The default stands for no memory.
#[derive(Default, Serialize, Deserialize)]
pub struct ExportedMemory {
    /// For the ranks in the same process, which cannot open the handle.
    pub address: u64,
    /// For the ranks in other processes. It is empty if there are none.
    pub ipc_handle: Vec<u8>,
}

/// A drop of this releases nothing, since only its owner knows when the peers have finished with it.
pub struct SharedMemory {
    gpu: &'static Gpu,
    pub processes: Processes,
    own_allocation: Option<u64>,
    /// The address of each rank's memory in this process. It is incomplete after a failed setup.
    addresses: Vec<u64>,
    /// Those of the addresses that are mappings of another process's memory.
    mappings: Vec<u64>,
}

impl SharedMemory {
    pub fn new(gpu: &'static Gpu, processes: Processes) -> Self {
        Self { gpu, processes, own_allocation: None, addresses: Vec::new(), mappings: Vec::new() }
    }

    /// Allocates this rank's part. An error names `purpose`.
    pub fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<ExportedMemory> {
        let address = self.gpu.allocate(bytes, purpose)?;
        self.own_allocation = Some(address);
        if (0..self.processes.pids.len()).all(|rank| self.processes.is_in_this_process(rank)) {
            return Ok(ExportedMemory { address, ipc_handle: Vec::new() });
        }
        // SAFETY: the memory was just allocated.
        let ipc_handle = unsafe { self.gpu.get_ipc_handle(address) }?.to_vec();
        Ok(ExportedMemory { address, ipc_handle })
    }

    /// Call this for each rank in order, this one included.
    ///
    /// It may wait for all of the process's streams. So no rank may queue a wait for a peer until every rank
    /// has mapped all parts.
    pub fn map_next(&mut self, part: ExportedMemory) -> Result<()> {
        let rank = self.addresses.len();
        if part.address == 0 || self.processes.is_in_this_process(rank) {
            self.addresses.push(part.address);
            return Ok(());
        }
        let handle = IpcHandle::try_from(part.ipc_handle)
            .map_err(|_| Error::new(ErrorKind::Store, "a rank's memory handle is garbled"))?;
        let address = self.gpu.open_ipc_handle(handle)?;
        self.addresses.push(address);
        self.mappings.push(address);
        Ok(())
    }

    /// The device address, in this process, of the byte at `offset` in the part of `rank`.
    pub fn address(&self, rank: usize, offset: usize) -> *mut u8 {
        (self.addresses[rank] as usize + offset) as *mut u8
    }

    pub fn has_own_part(&self) -> bool {
        self.own_allocation.is_some()
    }

    /// # Safety
    /// This rank's work on the memory is done, and it queues no more.
    pub unsafe fn unmap_peers(&mut self) {
        for address in self.mappings.drain(..) {
            // SAFETY: the address is from `open_ipc_handle`, and no stream uses it any more.
            let _ = unsafe { self.gpu.close_ipc_handle(address) };
        }
    }

    /// # Safety
    /// Every rank has finished with this rank's part, and has unmapped it.
    pub unsafe fn free_own_part(&mut self) {
        if let Some(address) = self.own_allocation.take() {
            // SAFETY: the address is from `allocate`, and no rank uses it or has it mapped.
            let _ = unsafe { self.gpu.free(address) };
        }
    }
}
