//! Byte strings whose length the other ranks do not know: first the length goes, then the bytes.

use rankwise_backend::{CommBackend, DType, Result};

use super::composite::{CompositeCall, start_composite};
use super::{GroupHandle, ProcessGroup, Start};
use crate::op::{Collective, Composite, InPlace, OutOfPlace, RecvFrom, SendTo};
use crate::state::CallResult;
use crate::work::Work;

/// # Byte strings
///
/// These take and return host memory, also in a group on a device, where they block the host.
impl<B: CommBackend> ProcessGroup<B> {
    /// Returns the root's `bytes`; the other ranks' are ignored.
    #[track_caller]
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<u8>> {
        self.handle.broadcast_bytes(bytes, root)
    }

    /// Returns every rank's `bytes`, in rank order.
    #[track_caller]
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.handle.all_gather_bytes(bytes)
    }

    /// Sends `bytes` to rank `to`, which calls [`recv_bytes`](Self::recv_bytes).
    #[track_caller]
    pub fn send_bytes(&self, bytes: &[u8], to: usize) -> Result<()> {
        self.handle.send_bytes(bytes, to)
    }

    /// Returns what rank `from` gave to [`send_bytes`](Self::send_bytes).
    #[track_caller]
    pub fn recv_bytes(&self, from: usize) -> Result<Vec<u8>> {
        self.handle.recv_bytes(from)
    }
}

/// # Byte strings
///
/// These copy `bytes`. They match the blocking forms on other ranks.
///
/// On a device they are refused in a group that shares its launch order, since the moment at which the
/// bytes follow their length differs between ranks. See [`ProcessGroup::run_apart`].
impl<B: CommBackend> Start<'_, B> {
    /// Starts [`ProcessGroup::broadcast_bytes`].
    #[track_caller]
    pub fn broadcast_bytes(self, bytes: &[u8], root: usize) -> Result<Work<Vec<u8>>> {
        let GroupHandle { comm, options, .. } = &self.0.handle;
        let root_check = comm.rank_info.check_rank("root", root);
        let bytes = if comm.rank_info.rank == root { bytes.to_vec() } else { Vec::new() };
        start_composite(comm, &options.call(), Composite::BroadcastBytes, root_check, move |call| {
            call.broadcast_bytes(&bytes, root)
        })
    }

    /// Starts [`ProcessGroup::all_gather_bytes`].
    #[track_caller]
    pub fn all_gather_bytes(self, bytes: &[u8]) -> Result<Work<Vec<Vec<u8>>>> {
        let GroupHandle { comm, options, .. } = &self.0.handle;
        let bytes = bytes.to_vec();
        start_composite(comm, &options.call(), Composite::AllGatherBytes, Ok(()), move |call| {
            call.all_gather_bytes(&bytes)
        })
    }

    /// Starts [`ProcessGroup::send_bytes`].
    #[track_caller]
    pub fn send_bytes(self, bytes: &[u8], to: usize) -> Result<Work<()>> {
        let GroupHandle { comm, options, .. } = &self.0.handle;
        let peer_check = comm.rank_info.check_other_rank(to);
        let bytes = bytes.to_vec();
        start_composite(comm, &options.call(), Composite::SendBytes, peer_check, move |call| {
            call.send_bytes(&bytes, to)
        })
    }

    /// Starts [`ProcessGroup::recv_bytes`].
    #[track_caller]
    pub fn recv_bytes(self, from: usize) -> Result<Work<Vec<u8>>> {
        let GroupHandle { comm, options, .. } = &self.0.handle;
        let peer_check = comm.rank_info.check_other_rank(from);
        start_composite(comm, &options.call(), Composite::RecvBytes, peer_check, move |call| {
            call.recv_bytes(from)
        })
    }
}

impl GroupHandle {
    #[track_caller]
    fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<u8>> {
        let root_check = self.comm.rank_info.check_rank("root", root);
        self.run_composite(Composite::BroadcastBytes, root_check, |call| {
            call.broadcast_bytes(bytes, root)
        })
    }

    #[track_caller]
    fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.run_composite(Composite::AllGatherBytes, Ok(()), |call| call.all_gather_bytes(bytes))
    }

    #[track_caller]
    fn send_bytes(&self, bytes: &[u8], to: usize) -> Result<()> {
        let peer_check = self.comm.rank_info.check_other_rank(to);
        self.run_composite(Composite::SendBytes, peer_check, |call| call.send_bytes(bytes, to))
    }

    #[track_caller]
    fn recv_bytes(&self, from: usize) -> Result<Vec<u8>> {
        let peer_check = self.comm.rank_info.check_other_rank(from);
        self.run_composite(Composite::RecvBytes, peer_check, |call| call.recv_bytes(from))
    }
}

impl CompositeCall<'_> {
    /// The root's `bytes`.
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> CallResult<Vec<u8>> {
        let is_root = self.group.rank == root;
        let mut len = self.upload(&[bytes.len() as u64])?;
        self.run(&mut InPlace::new(Collective::Broadcast { root }, &mut len))?;
        let len = self.download::<u64>(&len)?[0] as usize;
        let mut data = if is_root { self.upload(bytes)? } else { self.scratch(DType::U8, len)? };
        self.run(&mut InPlace::new(Collective::Broadcast { root }, &mut data))?;
        if !is_root {
            return self.download(&data);
        }
        // The root frees its copy before it makes the one that it returns.
        self.guard.synchronize()?;
        drop(data);
        Ok(bytes.to_vec())
    }

    fn all_gather_bytes(&self, bytes: &[u8]) -> CallResult<Vec<Vec<u8>>> {
        let lens = self.all_gather_words(&[bytes.len() as u64])?;
        let counts: Vec<_> = lens.iter().map(|&len| len as usize).collect();
        let total = counts.iter().copied().fold(0, usize::saturating_add);
        let mut all = self.scratch(DType::U8, total)?;
        let all_gather = Collective::AllGather { counts: Some(counts.as_slice().into()) };
        self.run(&mut OutOfPlace::new(all_gather, self.upload(bytes)?, &mut all))?;
        let mut all = self.download::<u8>(&all)?.into_iter();
        Ok(counts.iter().map(|&count| all.by_ref().take(count).collect()).collect())
    }

    pub(super) fn send_bytes(&self, bytes: &[u8], to: usize) -> CallResult<()> {
        self.run(&mut SendTo(self.upload(&[bytes.len() as u64])?, to))?;
        self.run(&mut SendTo(self.upload(bytes)?, to))?;
        self.guard.synchronize()
    }

    pub(super) fn recv_bytes(&self, from: usize) -> CallResult<Vec<u8>> {
        let mut len = self.upload(&[0_u64])?;
        self.run(&mut RecvFrom(&mut len, from))?;
        let len = self.download::<u64>(&len)?[0] as usize;
        let mut data = self.scratch(DType::U8, len)?;
        self.run(&mut RecvFrom(&mut data, from))?;
        self.download(&data)
    }
}
