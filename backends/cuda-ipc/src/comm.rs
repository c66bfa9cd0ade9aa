//! The communicator: creating it, launching on it, and ending it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rankwise_backend::{
    Deadline, DeviceRuntime, Direction, Dump, Error, ErrorKind, Init, Launch, Op, RankList,
    RegisteredMemory, Result, Stream,
};

use crate::driver::Gpu;
use crate::layout::Layout;
use crate::poll::poll_until;
use crate::registered::Registered;
use crate::staging::Staging;
use crate::transfers::Transfers;
use crate::{coalesced, collectives};

/// `CU_STREAM_LEGACY`. This handle and 0 both name the default stream.
const LEGACY_STREAM: usize = 1;

/// One rank's end of a communicator.
//
// Its life has these steps:
//
// 1. `create` sets the staging memory up, together with the other ranks.
// 2. `launch` queues work, which waits for the peers on the GPU and not on the host.
// 3. `destroy` ends it cleanly, or `abort` releases its streams and makes all ranks fail.
// 4. Dropping it aborts, unless it was destroyed, and frees the staging memory in the background.
pub struct CudaIpcComm {
    /// `drop` moves this to another thread, or leaks it.
    staging: ManuallyDrop<Staging>,
    /// Only `launch` and `alloc` lock this, and they do so before they take the GPU's `FreeGuard`.
    launch_state: Mutex<LaunchState>,
    is_destroyed: AtomicBool,
    /// Whether a launch has been captured in a CUDA graph.
    was_captured: AtomicBool,
}

/// What one launch leaves for the next.
struct LaunchState {
    /// The parity of the slot for the next round of a collective.
    collective_parity: usize,
    transfers: Transfers,
    registered: Registered,
}

impl fmt::Debug for CudaIpcComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.dump()).finish()
    }
}

impl CudaIpcComm {
    pub(crate) fn create(init: &Init<'_>) -> Result<Self> {
        let layout = Layout::new(init)?;
        let device = init.device.ok_or_else(|| Error::unsupported("cuda-ipc on host memory"))?;
        let gpu = Gpu::open(device.id().ordinal())?;
        let transfers = Transfers::new(gpu, layout)?;
        let staging = Staging::connect(init, gpu, layout)?;
        Ok(Self {
            staging: ManuallyDrop::new(staging),
            launch_state: Mutex::new(LaunchState {
                collective_parity: 0,
                transfers,
                registered: Registered::default(),
            }),
            is_destroyed: AtomicBool::new(false),
            was_captured: AtomicBool::new(false),
        })
    }

    /// Waits until the peers have read what this rank has staged, since its process may exit next.
    pub(crate) fn destroy(&self) -> Result<()> {
        let Staging { flags, rank, .. } = &*self.staging;
        // A peer that has detached will never read, so it is not waited for.
        let is_all_read =
            || flags.pending_readers(*rank).into_iter().all(|peer| flags.has_detached(peer));
        poll_until(|| is_all_read() || flags.aborted_by().is_some());
        self.health()?;
        self.is_destroyed.store(true, SeqCst);
        Ok(())
    }

    pub(crate) fn abort(&self) {
        // After a clean destroy, the peers may still be finishing work that needs nothing more from
        // this rank. An abort would make that work fail.
        if !self.is_destroyed.load(SeqCst) {
            self.staging.flags.abort(self.staging.rank);
        }
    }

    pub(crate) fn health(&self) -> Result<()> {
        match self.staging.flags.aborted_by() {
            Some(rank) if !self.is_destroyed.load(SeqCst) => {
                let error = Error::new(ErrorKind::Aborted, "the communicator was aborted");
                Err(error.with_ranks([rank]))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn dump(&self) -> Dump {
        let Staging { flags, rank, layout, .. } = &*self.staging;
        Dump::from([
            ("staging_bytes".into(), layout.bytes.to_string()),
            ("unread_by".into(), describe_ranks(&flags.pending_readers(*rank))),
            ("aborted_by".into(), describe_ranks(flags.aborted_by().as_slice())),
        ])
    }

    pub(crate) fn alloc(
        &self,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        let staging = &*self.staging;
        let check = || {
            self.health()?;
            deadline.check()
        };
        let allocation = self.launch_state.lock().registered.allocate(staging, bytes, &check)?;
        let Some(allocation) = allocation else { return Ok(None) };
        let address = allocation.buffer_address(staging.rank);
        // SAFETY: the driver has allocated that much on this GPU, aligned to 256 bytes, and only the allocation's drop
        // frees it. A peer writes it only in an all-reduce to which this rank has passed it.
        Ok(Some(unsafe { RegisteredMemory::new(address, bytes, allocation) }))
    }

    /// # Safety
    /// The operation keeps the rules of [`Op`], and its buffers are on this GPU and last until the work
    /// is done. The stream is live, and is ordered after the previous launch's work.
    pub(crate) unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let staging = &*self.staging;
        let stream = launch.stream;
        self.health()?;
        self.check_stream_is_not_shared(stream)?;
        if staging.layout.is_link && !is_transfer_of_link(launch.op, staging.rank) {
            return Err(Error::unsupported("anything on a link but sends from rank 0 to rank 1"));
        }
        let mut state = self.launch_state.lock();
        let _no_frees = staging.gpu.free_guard.begin_launch();

        // SAFETY: the stream is live.
        let is_capturing = unsafe { staging.gpu.runtime.is_capturing(stream) };
        // SAFETY: this function requires the same of the operation and the stream as these four do.
        // The staging memory is freed only after `last_use`, which is recorded below, or never.
        let enqueued = unsafe {
            match *launch.op {
                Op::Transfers(batch) => {
                    state.transfers.enqueue(staging, stream, batch, is_capturing)
                }
                Op::Coalesced(calls) => {
                    coalesced::enqueue(staging, &mut state.collective_parity, launch, calls)
                }
                _ => match state.registered.plan(staging, launch.op) {
                    Some(direct) => direct.enqueue(staging, stream),
                    None => collectives::enqueue(staging, &mut state.collective_parity, launch),
                },
            }
        };

        // The next two steps run even after an error, since part of the work may be queued already.
        // SAFETY: the stream is live, and the flags are freed only after `last_use`, or never.
        let gated = unsafe { staging.flags.stream_wait_at_exit(stream, staging.rank) };
        let recorded = if is_capturing {
            self.was_captured.store(true, SeqCst);
            Ok(())
        } else {
            // SAFETY: the stream is live, and `staging` owns the event.
            unsafe { staging.gpu.runtime.record(staging.last_use, stream) }
        };
        enqueued?;
        gated?;
        recorded
    }

    /// Fails if this rank and another thread's rank both use the process's default stream. One of
    /// them would wait there for work that is queued behind its own wait.
    fn check_stream_is_not_shared(&self, stream: Stream) -> Result<()> {
        let is_default_stream = stream.0.addr() <= LEGACY_STREAM;
        if !is_default_stream {
            return Ok(());
        }
        let staging = &*self.staging;
        let rank = staging.rank;
        let users = staging.flags.add_default_stream_user(rank);
        for peer in 0..staging.layout.ranks {
            if peer != rank && staging.processes().is_in_this_process(peer) && users.contains(peer)
            {
                let message = "ranks that are threads cannot share the default stream; give each a \
                               device from `Device::with_new_stream`, and make its buffers there";
                return Err(Error::new(ErrorKind::InvalidConfig, message).with_ranks([rank, peer]));
            }
        }
        Ok(())
    }
}

impl Drop for CudaIpcComm {
    fn drop(&mut self) {
        self.abort();
        // A graph may be replayed at any later time, so the memory that it uses is leaked.
        if !*self.was_captured.get_mut() {
            // SAFETY: the field is not used again, and has no destructor of its own.
            let staging = unsafe { ManuallyDrop::take(&mut self.staging) };
            staging.free_in_background();
        }
    }
}

/// A link has staging memory for no other operation.
fn is_transfer_of_link(op: &Op<'_>, rank: usize) -> bool {
    let direction = if rank == 0 { Direction::Send } else { Direction::Recv };
    matches!(op, Op::Transfers(batch) if batch.iter().all(|transfer| transfer.direction == direction))
}

fn describe_ranks(ranks: &[usize]) -> String {
    if ranks.is_empty() { "nobody".into() } else { RankList(ranks).to_string() }
}
