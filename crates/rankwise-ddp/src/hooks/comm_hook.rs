//! The trait that all hooks implement.

use rankwise::{AnyBackend, Chain, CommBackend, ProcessGroup, Result};

use crate::bucket::Bucket;

/// Replaces a bucket's gradients with their average over the ranks, or an estimate of that.
///
/// A function or a closure with the signature of [`run`](Self::run) is a hook too:
///
/// ```
/// use rankwise::{Chain, ProcessGroup, ReduceOp, Result};
/// use rankwise_ddp::Bucket;
///
/// fn tenfold(group: &ProcessGroup, bucket: Bucket) -> Result<Chain<Bucket>> {
///     let work = group.start().all_reduce(bucket, ReduceOp::Avg)?;
///     Ok(work.then(|mut bucket, device| bucket.scale(10.0, device).map(|()| bucket)).into())
/// }
/// # fn check(_: impl rankwise_ddp::CommHook) {}
/// # check(tenfold);
/// ```
pub trait CommHook<B: CommBackend = AnyBackend>: Send {
    /// Starts averaging `bucket`, and returns work whose result is that bucket. Every rank calls this
    /// for its buckets in the same order.
    fn run(&mut self, group: &ProcessGroup<B>, bucket: Bucket) -> Result<Chain<Bucket>>;
}

impl<B: CommBackend, F: FnMut(&ProcessGroup<B>, Bucket) -> Result<Chain<Bucket>> + Send> CommHook<B>
    for F
{
    fn run(&mut self, group: &ProcessGroup<B>, bucket: Bucket) -> Result<Chain<Bucket>> {
        self(group, bucket)
    }
}
