//! The `shm` backend: collectives through shared memory, for ranks that are processes or threads of
//! one machine.
//!
//! - Rank 0 creates one anonymous shared-memory segment and passes it to the other ranks over a Unix
//!   socket. The segment has no name, so the kernel frees it with the last rank, however that ends.
//! - The segment's size depends only on the number of ranks. Long messages pass through in chunks.
//! - Buffers from `alloc` are mapped by all ranks, which use them without that detour.
//! - Reductions go in rank order, so results repeat bit for bit across ranks, runs and sizes.
//! - Every chunk carries the operation's fingerprint, so ranks that disagree get an error and never
//!   wrong data.

// A guide to the modules, from the bottom up:
//
// - `layout`, `segment` and `bootstrap`: what the segment holds, its mapping, and how ranks get it.
// - `peers`: waiting for other ranks, waking them, and telling them of a failure.
// - `copy` and `copy_tuner`: the choice of a copy loop.
// - `lanes`: the lockstep exchange.
// - `windows`: registered memory.
// - `collective`: the collectives, which are built on those two.
// - `pipes`: sends and receives.
mod bootstrap;
mod collective;
mod copy;
mod copy_tuner;
mod lanes;
mod layout;
mod peers;
mod pipes;
mod segment;
mod timeouts;
mod windows;

use std::ffi::OsStr;

use rankwise_backend::{
    BackendInfo, CommBackend, DType, Deadline, Dump, Error, ErrorKind, Init, Launch, Op, OpKind,
    ReduceOp, RegisteredMemory, Result,
};

use crate::lanes::Lanes;
use crate::layout::Layout;
use crate::peers::Peers;
use crate::pipes::Pipes;
use crate::windows::Windows;
#[doc(hidden)]
pub use crate::{bootstrap::memory_scope, layout::MAX_RANKS};

rankwise_backend::register_backend!("shm", Shm);

const OPS: [OpKind; 16] = [
    OpKind::Transfers,
    OpKind::Barrier,
    OpKind::AllReduce,
    OpKind::Reduce,
    OpKind::Broadcast,
    OpKind::AllGather,
    OpKind::AllGatherUneven,
    OpKind::ReduceScatter,
    OpKind::ReduceScatterUneven,
    OpKind::AllToAll,
    OpKind::AllToAllUneven,
    OpKind::Gather,
    OpKind::GatherUneven,
    OpKind::Scatter,
    OpKind::ScatterUneven,
    OpKind::Coalesced,
];

/// The fingerprint of an `alloc`, whose size the group has compared already.
const ALLOC_FINGERPRINT: u64 = u64::from_be_bytes(*b"   alloc");

/// The shared-memory backend.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Shm;

/// One rank's communicator: its mapping of the shared segment, and its position in each exchange.
#[derive(Debug)]
pub struct ShmComm {
    peers: Peers,
    lanes: Lanes,
    pipes: Pipes,
    windows: Windows,
}

impl CommBackend for Shm {
    type Comm = ShmComm;

    fn open(library: Option<&OsStr>) -> Result<Self> {
        let Some(library) = library else { return Ok(Self) };
        let message = format!("shm loads no library, but was given {library:?}; write \"shm\"");
        Err(Error::new(ErrorKind::InvalidConfig, message))
    }

    fn info(&self) -> BackendInfo {
        // `Reducer` has every type and reduction, since the two crates are released together. The
        // scaling of a pre-multiplied sum is left to the group.
        let mut reductions = ReduceOp::ALL.to_vec();
        reductions.retain(|&reduction| reduction != ReduceOp::PreMulSum);
        BackendInfo::new("shm", env!("CARGO_PKG_VERSION"))
            .with_compares_calls(true)
            .with_capability(OPS, DType::ALL, &reductions)
    }

    fn create(&self, init: &Init<'_>) -> Result<ShmComm> {
        let size = init.size();
        if size > MAX_RANKS || init.rank >= size {
            let message = format!(
                "shm serves 1 to {MAX_RANKS} ranks, not {} of {size}; use the tcp backend",
                init.rank
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let segment = bootstrap::share_segment(init, Layout::new(size))?;
        let peers = Peers::join(segment, init.rank, init.deadline)?;
        Ok(ShmComm {
            peers,
            lanes: Lanes::default(),
            pipes: Pipes::new(size),
            windows: Windows::default(),
        })
    }

    fn destroy(&self, comm: &ShmComm) -> Result<()> {
        comm.peers.leave();
        Ok(())
    }

    fn abort(&self, comm: &ShmComm) {
        comm.peers.abort();
    }

    fn dump(&self, comm: &ShmComm) -> Result<Dump> {
        Ok(Dump::from([
            ("segment_bytes".into(), comm.peers.segment().layout().segment_bytes.to_string()),
            ("swaps".into(), comm.lanes.swaps().to_string()),
            ("more_ranks_than_cores".into(), comm.peers.is_oversubscribed().to_string()),
        ]))
    }

    fn health(&self, comm: &ShmComm) -> Result<()> {
        comm.peers.health()
    }

    fn is_recv_posted(&self, comm: &ShmComm, peer: usize) -> Option<bool> {
        Some(comm.pipes.is_recv_posted(&comm.peers, peer))
    }

    unsafe fn alloc(
        &self,
        comm: &ShmComm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        if comm.peers.size() == 1 {
            return Ok(None);
        }
        let exchange = comm.lanes.begin(&comm.peers, ALLOC_FINGERPRINT, deadline);
        // SAFETY: `alloc` requires the same size on all ranks, and rules out a concurrent launch on `comm`.
        unsafe { comm.windows.create(&exchange, bytes) }.map(Some)
    }

    unsafe fn launch(&self, comm: &ShmComm, launch: &Launch<'_>) -> Result<()> {
        let result = match launch.op {
            // SAFETY: `launch` requires a valid `Op`, so each transfer's peer is another rank and its
            // buffer is valid host memory. It also rules out a concurrent launch on `comm`.
            Op::Transfers(transfers) => unsafe {
                comm.pipes.run(&comm.peers, transfers, launch.deadline)
            },
            op => {
                let exchange = comm.lanes.begin(&comm.peers, launch.fingerprint, launch.deadline);
                // SAFETY: `launch` requires a valid `Op` whose buffers are valid host memory, and rules
                // out a concurrent launch on `comm`.
                unsafe { collective::run(&exchange, &comm.windows, op) }
            }
        };
        // Only a mismatch is reported to the peers here. After any other error, the process group
        // first records it and then calls `abort`, which tells them.
        result.inspect_err(|error| {
            if error.kind() == ErrorKind::Mismatch {
                comm.peers.report_failure(error);
            }
        })
    }
}
