//! The GPU memory that the ranks share: setting it up, and releasing it in a safe order.

use std::fs::File;
use std::mem::ManuallyDrop;

use rankwise_backend::{DeviceRuntime, Error, ErrorKind, Event, Init, Result};
use rankwise_util::thread::Task;
use serde::{Deserialize, Serialize};

use crate::driver::{Gpu, IpcHandle};
use crate::layout::{Layout, Slot};
use crate::poll::poll_until;
use crate::rendezvous;
use crate::sync_flags::SyncFlags;
use crate::timeouts::FREE_TIMEOUT;

/// The store key for the path at which rank 0's flags can be opened.
const FLAGS_PATH_KEY: &str = "sync_flags";

/// One rank's staging memory, its mappings of its peers', and the flags that guard them all.
///
/// Dropping it takes these steps, which can block without limit, so use
/// [`free_in_background`](Self::free_in_background):
///
/// 1. Wait until this rank's work is done.
/// 2. Unmap the peers' memory, and tell them so.
/// 3. Wait until every peer has done the same or has exited, and free this rank's memory.
/// 4. Unregister and unmap the flags.
pub struct Staging {
    pub gpu: &'static Gpu,
    pub flags: SyncFlags,
    pub layout: Layout,
    pub rank: usize,
    /// Each launch records this after its work.
    pub last_use: Event,
    /// Each rank's process ID.
    pids: Vec<u32>,
    /// This rank's memory, once it is allocated.
    own_allocation: Option<u64>,
    /// The address of each rank's memory in this process. It is incomplete after a failed setup.
    base_addresses: Vec<u64>,
}

/// How the other ranks can reach one rank's staging memory.
#[derive(Serialize, Deserialize)]
struct ExportedMemory {
    /// For the ranks in the same process, which cannot open the handle.
    address: u64,
    /// For the ranks in other processes. It is empty if there are none.
    ipc_handle: Vec<u8>,
}

impl Staging {
    /// Sets the memory up together with the other ranks.
    pub fn connect(init: &Init<'_>, gpu: &'static Gpu, layout: Layout) -> Result<Self> {
        let pids = rendezvous::check_ranks(init, gpu, layout)?;
        // Rank 0 keeps the file open until this function returns, when every peer has opened it.
        let (flags, _flags_file) = share_flags(init, gpu)?;
        let last_use = gpu.runtime.create_event()?;
        // SAFETY: only `drop` destroys the event, and it unregisters the event first.
        unsafe { gpu.free_guard.register(last_use) };
        let mut staging = Self {
            gpu,
            flags,
            layout,
            rank: init.rank,
            last_use,
            pids,
            own_allocation: None,
            base_addresses: Vec::new(),
        };
        match staging.allocate_and_map(init) {
            Ok(()) => Ok(staging),
            Err(error) => {
                staging.free_in_background();
                Err(error)
            }
        }
    }

    fn allocate_and_map(&mut self, init: &Init<'_>) -> Result<()> {
        let mut own = ExportedMemory { address: 0, ipc_handle: Vec::new() };
        if self.layout.has_memory(self.rank) {
            own.address = self.gpu.allocate(self.layout.bytes, self.layout.hint())?;
            self.own_allocation = Some(own.address);
            if (0..init.size()).any(|rank| !self.is_in_this_process(rank)) {
                // SAFETY: the memory was just allocated, and only `drop` frees it.
                own.ipc_handle = unsafe { self.gpu.get_ipc_handle(own.address) }?.to_vec();
            }
        }

        let all = rendezvous::all_gather(init, "memory", &own)?;
        for (rank, memory) in all.into_iter().enumerate() {
            let base_address = if !self.needs_mapping(rank) {
                memory.address
            } else {
                let handle = IpcHandle::try_from(memory.ipc_handle).map_err(|_| {
                    Error::new(ErrorKind::Store, "a rank's memory handle is garbled")
                })?;
                self.gpu.open_ipc_handle(handle)?
            };
            self.base_addresses.push(base_address);
        }

        // This is a barrier. Opening a handle may wait for all of the process's streams, so no rank may
        // queue a wait for a peer until every rank has opened its handles.
        rendezvous::all_gather(init, "readiness", &())?;
        Ok(())
    }

    pub fn is_in_this_process(&self, rank: usize) -> bool {
        self.pids[rank] == self.pids[self.rank]
    }

    fn needs_mapping(&self, rank: usize) -> bool {
        self.layout.has_memory(rank) && !self.is_in_this_process(rank)
    }

    /// The device address of `slot` in this process.
    pub fn address(&self, slot: Slot) -> *mut u8 {
        (self.base_addresses[slot.from] as usize + self.layout.offset(slot)) as *mut u8
    }

    /// Drops `self` on another thread, and waits up to [`FREE_TIMEOUT`] for that.
    ///
    /// Freeing waits for all streams, and one of them may depend on what the caller does next.
    pub fn free_in_background(self) {
        // If no thread can be started, the closure is dropped on this one. `ManuallyDrop` then leaks
        // the memory, where a drop could block forever.
        let staging = ManuallyDrop::new(self);
        let task = Task::spawn("cuda-ipc", move || drop(ManuallyDrop::into_inner(staging)));
        if let Ok(task) = task {
            let _ = task.wait(FREE_TIMEOUT);
        }
    }

    /// Whether `rank` has unmapped this rank's memory, or its process has exited.
    fn has_unmapped(&self, rank: usize) -> bool {
        let process = format!("/proc/{}", self.pids[rank]);
        self.flags.has_detached(rank) || matches!(std::fs::exists(process), Ok(false))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let gpu = self.gpu;
        gpu.relax_capture_mode();

        // An error ends this wait too, because a context that has failed runs nothing more.
        // SAFETY: the event is live until it is destroyed below.
        poll_until(|| unsafe { gpu.runtime.is_done(self.last_use) } != Ok(false));
        gpu.free_guard.unregister(self.last_use);
        // SAFETY: the event is live, and with it unregistered nothing else refers to it.
        unsafe { gpu.runtime.destroy_event(self.last_use) };

        for (rank, &address) in self.base_addresses.iter().enumerate() {
            if self.needs_mapping(rank) {
                // SAFETY: the address of another process's memory is from `open_ipc_handle`, and this
                // rank's work is done.
                let _ = unsafe { gpu.close_ipc_handle(address) };
            }
        }
        self.flags.set_detached(self.rank);

        if let Some(address) = self.own_allocation {
            poll_until(|| (0..self.layout.ranks).all(|rank| self.has_unmapped(rank)));
            // SAFETY: the address is from `allocate`, and every rank has finished with it.
            let _ = unsafe { gpu.free(address) };
        }
    }
}

/// Creates the flags on rank 0, and opens them on the other ranks. Rank 0 also gets their file.
fn share_flags(init: &Init<'_>, gpu: &'static Gpu) -> Result<(SyncFlags, Option<File>)> {
    if init.rank == 0 {
        let (flags, file) = SyncFlags::create(gpu)?;
        init.store.set(FLAGS_PATH_KEY, SyncFlags::path(&file).as_bytes())?;
        return Ok((flags, Some(file)));
    }
    let path = init.store.wait(FLAGS_PATH_KEY)?;
    let flags = SyncFlags::open(gpu, &String::from_utf8_lossy(&path))?;
    Ok((flags, None))
}
