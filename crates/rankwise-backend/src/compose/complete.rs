//! A backend together with all that can be composed for it.

use std::ffi::OsStr;
use std::sync::Arc;

use rankwise_util::hash::mix;

use super::exchange::TransferList;
use super::{Composer, transfer_fingerprint};
use crate::operands::Operands;
use crate::{
    BackendInfo, Child, CommBackend, DType, Deadline, DeviceRuntime, Dump, Error, Init, Launch, Op,
    OpKind, Parts, ReduceOp, RegisteredMemory, Result, Split,
};

/// `B` as the backend that wraps it sees it. It takes every operation that a group on `B` would, and
/// passes on only the hints that `B` knows.
pub(crate) struct Complete<B> {
    backend: B,
    /// What `B` itself says.
    info: BackendInfo,
}

pub(crate) struct CompleteComm<C> {
    comm: C,
    rank: usize,
    size: usize,
    device: Option<Arc<dyn DeviceRuntime>>,
}

impl<C> CompleteComm<C> {
    fn new(comm: C, init: &Init<'_>) -> Self {
        Self { comm, rank: init.rank, size: init.size(), device: init.device.cloned() }
    }
}

impl<B: CommBackend> Complete<B> {
    pub fn new(backend: B) -> Self {
        Self { info: backend.info(), backend }
    }

    fn known_hints(&self, init: &Init<'_>) -> Vec<(String, String)> {
        init.hints.iter().filter(|(key, _)| self.info.hints.contains(key)).cloned().collect()
    }

    /// Has `make_child` split or shrink a communicator of `B`.
    fn derive(
        &self,
        split: &Split<'_>,
        make_child: impl FnOnce(&Split<'_>) -> Result<Option<B::Comm>>,
    ) -> Result<Option<CompleteComm<B::Comm>>> {
        let Some(child) = split.child else { return make_child(split).map(|_| None) };
        let init = Init { hints: &self.known_hints(&child.init), ..child.init };
        let comm = make_child(&Split { child: Some(Child { init, ..child }), ..*split })?;
        Ok(comm.map(|comm| CompleteComm::new(comm, &init)))
    }
}

impl<B: CommBackend> CommBackend for Complete<B> {
    type Comm = CompleteComm<B::Comm>;

    fn open(library: Option<&OsStr>) -> Result<Self> {
        B::open(library).map(Self::new)
    }

    fn info(&self) -> BackendInfo {
        let mut info = self.info.clone();
        info.wrapped_hash = self.info.hash();
        for &op in OpKind::ALL {
            for &dtype in DType::ALL {
                let mut reductions = ReduceOp::ALL.to_vec();
                reductions.retain(|&reduction| self.info.can_reduce(op, dtype, reduction));
                info = info.with_capability([op], &[dtype], &reductions);
            }
        }
        info
    }

    fn device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        self.backend.device(ordinal)
    }

    fn create(&self, init: &Init<'_>) -> Result<Self::Comm> {
        init.validate()?;
        let comm = self.backend.create(&Init { hints: &self.known_hints(init), ..*init })?;
        Ok(CompleteComm::new(comm, init))
    }

    fn split(&self, parent: &Self::Comm, split: &Split<'_>) -> Result<Option<Self::Comm>> {
        self.derive(split, |split| self.backend.split(&parent.comm, split))
    }

    fn shrink(&self, parent: &Self::Comm, split: &Split<'_>) -> Result<Self::Comm> {
        let child =
            self.derive(split, |split| self.backend.shrink(&parent.comm, split).map(Some))?;
        child.ok_or_else(|| Error::unsupported("a shrink without a child"))
    }

    fn destroy(&self, comm: &Self::Comm) -> Result<()> {
        self.backend.destroy(&comm.comm)
    }

    fn abort(&self, comm: &Self::Comm) {
        self.backend.abort(&comm.comm);
    }

    fn dump(&self, comm: &Self::Comm) -> Result<Dump> {
        self.backend.dump(&comm.comm)
    }

    fn health(&self, comm: &Self::Comm) -> Result<()> {
        self.backend.health(&comm.comm)
    }

    fn is_recv_posted(&self, comm: &Self::Comm, peer: usize) -> Option<bool> {
        self.backend.is_recv_posted(&comm.comm, peer)
    }

    unsafe fn alloc(
        &self,
        comm: &Self::Comm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: that method has the same conditions as this one, which the caller meets.
        unsafe { self.backend.alloc(&comm.comm, bytes, deadline) }
    }

    unsafe fn launch(&self, comm: &Self::Comm, launch: &Launch<'_>) -> Result<()> {
        // The fingerprints describe the application's call. If a layer has changed that on only some ranks,
        // a backend that compares calls has to notice.
        let mut transfers = TransferList::new();
        let mut op = *launch.op;
        if let Op::Transfers(given) = op {
            for &(mut transfer) in given {
                transfer.fingerprint = transfer_fingerprint(transfer.buffer, transfer.fingerprint);
                transfers.push(transfer);
            }
            op = Op::Transfers(&transfers);
        }
        let fingerprint = mix(launch.fingerprint, hash_of_operands(&op));
        let launch = &Launch { op: &op, fingerprint, ..*launch };
        let composer = Composer {
            backend: &self.backend,
            info: &self.info,
            comm: &comm.comm,
            rank: comm.rank,
            size: comm.size,
            device: comm.device.as_deref(),
            launch,
        };
        // SAFETY: `run` asks no more than this method does, and only fingerprints were changed.
        unsafe { composer.run() }
    }
}

/// A hash of those arguments of `op` that are the same on all ranks.
fn hash_of_operands(op: &Op<'_>) -> u64 {
    if let Op::Coalesced(calls) = op {
        return calls.iter().map(hash_of_operands).fold(0, mix);
    }
    let Operands { input, input_parts, output_parts, reduction, root, .. } = Operands::of(op);
    let even_count = |parts| if let Parts::Even(count) = parts { count } else { 0 };
    let count = match op {
        Op::AllReduce { .. } | Op::Reduce { .. } | Op::Broadcast { .. } => input.len(),
        _ => even_count(input_parts).max(even_count(output_parts)),
    };
    let words = [op.kind() as usize, input.dtype() as usize, reduction as usize, root, count];
    words.into_iter().fold(0, |hash, word| mix(hash, word as u64))
}
