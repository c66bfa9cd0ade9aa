//! What validation needs to know about a group.

use rankwise_backend::{DeviceId, Error, Result};

use crate::util::error::invalid_argument;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RankInfo {
    /// This rank in the group.
    pub rank: usize,
    pub size: usize,
    pub device: DeviceId,
}

impl RankInfo {
    /// Fails unless `rank` is in the group. `role` is its name in the error, such as "root".
    #[inline]
    pub fn check_rank(&self, role: &str, rank: usize) -> Result<()> {
        if rank < self.size { Ok(()) } else { Err(self.out_of_range(role, rank)) }
    }

    /// Fails unless `peer` is another rank of the group.
    pub fn check_other_rank(&self, peer: usize) -> Result<()> {
        self.check_rank("peer", peer)?;
        if peer == self.rank {
            return Err(invalid_argument(
                "the peer is this rank; a rank can send to itself only in a batch",
            ));
        }
        Ok(())
    }

    #[cold]
    fn out_of_range(&self, role: &str, rank: usize) -> Error {
        let last = self.size - 1;
        invalid_argument(format!(
            "{role} {rank} is out of range: the group's ranks are 0 to {last}"
        ))
    }
}
