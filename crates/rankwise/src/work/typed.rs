//! The public face of started work. Each method only boxes or unboxes a value.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rankwise_backend::Result;

use super::completion::Completion;
use super::erased::ErasedWork;
use super::output::AnyValue;
use super::stage::Stage;
use super::{Rejected, Submitted};
use crate::memory::Device;

/// An operation that has been started, and the buffers that it owns.
///
/// It progresses by itself. Dropping or forgetting a `Work` does not stop it, and its buffers are
/// freed only when it is over. It is a [`Future`] on any executor.
///
/// ```
/// use rankwise::{Device, ReduceOp};
///
/// rankwise::local(2, |_| Ok(Device::host()), |group| {
///     let work = group.start().all_reduce(vec![1.5_f32; 4], ReduceOp::Sum)?;
///     assert_eq!(work.then(|sums, _| Ok(sums[0] * 10.0)).wait()?, 30.0);
///     Ok(())
/// })?;
/// # Ok::<(), rankwise::Error>(())
/// ```
///
/// It cannot borrow, since forgetting it would end the borrow:
///
/// ```compile_fail,E0597
/// # fn f(group: rankwise::ProcessGroup) {
/// let mut values = [1.0_f32; 4];
/// std::mem::forget(group.start().all_reduce(&mut values, rankwise::ReduceOp::Sum));
/// # }
/// ```
///
/// Nor can its buffers be touched while it runs:
///
/// ```compile_fail,E0382
/// # fn f(group: rankwise::ProcessGroup) {
/// let mut values = vec![1.0_f32; 4];
/// let work = group.start().all_reduce(values, rankwise::ReduceOp::Sum);
/// values[0] = 2.0;
/// # }
/// ```
#[must_use = "waiting is the only way to get the buffers back and to hear of a failure"]
pub struct Work<T, K = Awaitable> {
    erased: ErasedWork,
    /// It is invariant in `T`, since the value is recovered by its exact type.
    types: PhantomData<fn(T) -> (T, K)>,
}

/// [`Work`] that may start a further collective, from [`Work::and_then`].
///
/// It has `wait` but is no [`Future`]: an executor polls in another order on each rank, and would
/// start the collectives in that order.
///
/// ```compile_fail,E0277
/// async fn finish(chain: rankwise::Chain<()>) {
///     let _ = chain.await;
/// }
/// ```
pub type Chain<T> = Work<T, Sequential>;

/// The kind of [`Work`] that is a [`Future`].
#[derive(Debug)]
pub enum Awaitable {}

/// The kind of [`Work`] that is a [`Chain`].
#[derive(Debug)]
pub enum Sequential {}

/// `T` must be the type of the buffers that were submitted.
pub(crate) fn restore_type<T: Send + 'static>(
    submitted: Submitted,
) -> Result<Work<T>, Rejected<T>> {
    match submitted {
        Ok(erased) => Ok(Work::new(erased)),
        Err(Rejected { error, buffers }) => Err(Rejected { error, buffers: unbox(buffers) }),
    }
}

fn unbox<T: 'static>(value: AnyValue) -> T {
    match value.downcast() {
        Ok(value) => *value,
        Err(_) => unreachable!("a `Work<T>` holds a `T`"),
    }
}

impl<T: Send + 'static, K> Work<T, K> {
    pub(super) fn new(erased: ErasedWork) -> Self {
        Self { erased, types: PhantomData }
    }

    /// Work that is already complete.
    pub fn ready(value: T) -> Self {
        Self::new(ErasedWork::ready(Box::new(value)))
    }

    /// Blocks the host until the work is complete, and returns its result.
    #[doc(alias = "synchronize")]
    pub fn wait(self) -> Result<T> {
        self.erased.wait().map(unbox)
    }

    /// Makes the stream of `device` wait for the work, and returns its result for use there. The
    /// buffers' own streams wait for the operation too.
    ///
    /// The host goes on, so a failure may show only at the group's next call or
    /// [`check`](crate::ProcessGroup::check). On the host, or for another device than the group's,
    /// this is [`wait`](Self::wait).
    pub fn stream_wait(self, device: &Device) -> Result<T> {
        self.erased.stream_wait(device).map(unbox)
    }

    /// Like [`stream_wait`](Self::stream_wait), but it drops the result, and can be waited for again.
    #[doc(hidden)]
    pub fn __into_completion(self, device: &Device) -> Result<Completion> {
        self.erased.into_completion(device)
    }

    /// Goes on with `next`, which must start no collective. Its error or panic becomes the result.
    ///
    /// On the host it runs inside `wait` or `poll`. On a device it runs at once, and is given a stream
    /// that is ordered after the operation, to queue its kernels on. That is a stream of its own if the
    /// buffers can [follow](crate::Buffer::follow) one, or else the handle's.
    pub fn then<U: Send + 'static>(
        self,
        next: impl FnOnce(T, &Device) -> Result<U> + Send + 'static,
    ) -> Work<U, K> {
        Work::new(self.erased.then(Box::new(|value, device| {
            Ok(Stage::ready(Box::new(next(unbox(value), device)?)))
        })))
    }

    /// Like [`then`](Self::then), for a `next` that starts further work.
    ///
    /// On the host that is started by the wait, so all ranks must wait for their chains in one order.
    pub fn and_then<U: Send + 'static, L>(
        self,
        next: impl FnOnce(T, &Device) -> Result<Work<U, L>> + Send + 'static,
    ) -> Chain<U> {
        Work::new(self.erased.and_then(Box::new(|value, device| {
            Ok(next(unbox(value), device)?.erased.into_stage())
        })))
    }

    /// Converts the result when it is handed back. Unlike [`then`](Self::then) it involves no stream.
    pub fn map<U: Send + 'static>(
        self,
        convert: impl FnOnce(T) -> U + Send + 'static,
    ) -> Work<U, K> {
        Work::new(self.erased.map(Box::new(|value| Box::new(convert(unbox(value))))))
    }

    /// Work that is complete when both are.
    pub fn join<U: Send + 'static>(self, other: Work<U, K>) -> Work<(T, U), K> {
        let both = Work::<Vec<AnyValue>, K>::new(ErasedWork::all(vec![self.erased, other.erased]));
        both.map(|mut values| {
            let second = unbox(values.remove(1));
            (unbox(values.remove(0)), second)
        })
    }

    /// Work that is complete when all are, with their results in order.
    pub fn all(works: impl IntoIterator<Item = Self>) -> Work<Vec<T>, K> {
        let parts = works.into_iter().map(|work| work.erased).collect();
        let all = Work::<Vec<AnyValue>, K>::new(ErasedWork::all(parts));
        all.map(|values| values.into_iter().map(unbox).collect())
    }
}

impl<T: Send + 'static> Work<T> {
    /// Blocks the host for `timeout` at most, and returns whether the work is complete. Running out of
    /// time harms neither the work nor the group.
    ///
    /// Work that has failed counts as incomplete until the failure's root cause is known, which can
    /// take a few seconds. Then this returns the error.
    pub fn wait_for(&mut self, timeout: Duration) -> Result<bool> {
        self.erased.wait_for(timeout)
    }

    /// Like [`wait_for`](Self::wait_for), without blocking.
    #[doc(alias = "is_completed", alias = "MPI_Test")]
    pub fn is_complete(&mut self) -> Result<bool> {
        self.wait_for(Duration::ZERO)
    }
}

impl<T: Send + 'static> From<Work<T>> for Chain<T> {
    fn from(work: Work<T>) -> Self {
        Self::new(work.erased)
    }
}

impl<T: Send + 'static> Future for Work<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.erased.poll(context.waker()).map_ok(unbox)
    }
}

impl<T, K> fmt::Debug for Work<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").finish_non_exhaustive()
    }
}
