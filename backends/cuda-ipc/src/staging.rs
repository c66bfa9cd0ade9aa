//! The GPU memory that the ranks share: setting it up, and releasing it in a safe order.

use std::fs::File;
use std::sync::Arc;

use rankwise_backend::{DeviceRuntime, Event, Init, Result};

use crate::background::drop_in_background;
use crate::driver::Gpu;
use crate::layout::{Layout, Slot};
use crate::poll::poll_until;
use crate::rendezvous;
use crate::shared_memory::{ExportedMemory, Processes, SharedMemory};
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
/// 4. Unregister and unmap the flags, unless registered memory still needs them.
pub struct Staging {
    pub gpu: &'static Gpu,
    pub flags: Arc<SyncFlags>,
    pub layout: Layout,
    pub rank: usize,
    /// Each launch records this after its work.
    pub last_use: Event,
    memory: SharedMemory,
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
            flags: Arc::new(flags),
            layout,
            rank: init.rank,
            last_use,
            memory: SharedMemory::new(gpu, Processes { own_rank: init.rank, pids }),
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
        let mut own = ExportedMemory::default();
        if self.layout.has_memory(self.rank) {
            let purpose = format!("the hint {}", self.layout.hint());
            own = self.memory.allocate(self.layout.bytes, &purpose)?;
        }
        for part in rendezvous::all_gather(init, "memory", &own)? {
            self.memory.map_next(part)?;
        }
        // This is a barrier, since no rank may queue a wait for a peer until all have mapped the memory.
        rendezvous::all_gather(init, "readiness", &())?;
        Ok(())
    }

    pub fn processes(&self) -> &Processes {
        &self.memory.processes
    }

    /// The device address of `slot` in this process.
    pub fn address(&self, slot: Slot) -> *mut u8 {
        self.memory.address(slot.from, self.layout.offset(slot))
    }

    /// Drops `self` on another thread, and waits up to [`FREE_TIMEOUT`] for that.
    pub fn free_in_background(self) {
        if let Some(task) = drop_in_background(self) {
            let _ = task.wait(FREE_TIMEOUT);
        }
    }

    /// Whether `rank` has unmapped this rank's memory, or its process has exited.
    fn has_unmapped(&self, rank: usize) -> bool {
        self.flags.has_detached(rank) || self.processes().has_exited(rank)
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

        // SAFETY: this rank's work is done, and the communicator has gone.
        unsafe { self.memory.unmap_peers() };
        self.flags.set_detached(self.rank);

        if self.memory.has_own_part() {
            poll_until(|| (0..self.layout.ranks).all(|rank| self.has_unmapped(rank)));
            // SAFETY: every rank has finished with it, and has unmapped it.
            unsafe { self.memory.free_own_part() };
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
