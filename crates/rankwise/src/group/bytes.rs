//! Byte strings whose length the other ranks do not know: first the length goes, then the bytes.

use rankwise_backend::{CommBackend, DType, Result};

use super::{GroupHandle, ProcessGroup};
use crate::op::{Collective, Composite, OutOfPlace, RecvFrom, SendTo};

/// # Byte strings
///
/// These take and return host memory, also in a group on a device, where they block the host.
impl<B: CommBackend> ProcessGroup<B> {
    /// Returns the root's `bytes`; the other ranks' are ignored.
    #[track_caller]
    #[doc(alias = "broadcast_object_list")]
    pub fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<u8>> {
        self.handle.broadcast_bytes(bytes, root)
    }

    /// Returns every rank's `bytes`, in rank order.
    #[track_caller]
    #[doc(alias = "all_gather_object")]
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

impl GroupHandle {
    #[track_caller]
    fn broadcast_bytes(&self, bytes: &[u8], root: usize) -> Result<Vec<u8>> {
        let group = self.comm.rank_info;
        self.run_composite(Composite::BroadcastBytes, group.check_rank("root", root), |call| {
            call.broadcast_bytes(bytes, root)
        })
    }

    #[track_caller]
    fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.run_composite(Composite::AllGatherBytes, Ok(()), |call| {
            let lens = call.all_gather_words(&[bytes.len() as u64])?;
            let counts: Vec<_> = lens.iter().map(|&len| len as usize).collect();
            let total = counts.iter().copied().fold(0, usize::saturating_add);
            let mut all = call.scratch(DType::U8, total)?;
            let all_gather = Collective::AllGather { counts: Some(counts.as_slice().into()) };
            call.run(&mut OutOfPlace::new(all_gather, call.upload(bytes)?, &mut all))?;
            let mut all = call.download::<u8>(&all)?.into_iter();
            Ok(counts.iter().map(|&count| all.by_ref().take(count).collect()).collect())
        })
    }

    #[track_caller]
    fn send_bytes(&self, bytes: &[u8], to: usize) -> Result<()> {
        let peer_check = self.comm.rank_info.check_other_rank(to);
        self.run_composite(Composite::SendBytes, peer_check, |call| {
            call.run(&mut SendTo(call.upload(&[bytes.len() as u64])?, to))?;
            call.run(&mut SendTo(call.upload(bytes)?, to))?;
            call.guard.synchronize()
        })
    }

    #[track_caller]
    fn recv_bytes(&self, from: usize) -> Result<Vec<u8>> {
        let peer_check = self.comm.rank_info.check_other_rank(from);
        self.run_composite(Composite::RecvBytes, peer_check, |call| {
            let mut len = call.upload(&[0_u64])?;
            call.run(&mut RecvFrom(&mut len, from))?;
            let len = call.download::<u64>(&len)?[0] as usize;
            let mut data = call.scratch(DType::U8, len)?;
            call.run(&mut RecvFrom(&mut data, from))?;
            call.download(&data)
        })
    }
}
