//! The default hook.

use rankwise::{Chain, CommBackend, ProcessGroup, ReduceOp, Result};

use super::comm_hook::CommHook;
use crate::bucket::Bucket;

/// Computes the exact average, with one all-reduce for each bucket.
#[derive(Clone, Copy, Debug, Default)]
pub struct AllReduce;

impl<B: CommBackend> CommHook<B> for AllReduce {
    fn run(&mut self, group: &ProcessGroup<B>, bucket: Bucket) -> Result<Chain<Bucket>> {
        Ok(group.start().all_reduce(bucket, ReduceOp::Avg)?.into())
    }
}
