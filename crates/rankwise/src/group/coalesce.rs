//! Many collectives in one launch.

use std::any::Any;

use rankwise_backend::{CommBackend, Result};
use self_cell::{MutBorrow, self_cell};

use super::{ProcessGroup, Start};
use crate::memory::Device;
use crate::op::{Coalesced, RankInfo, Request, UseOp};
use crate::work::{OwnedRequest, Rejected, Work, restore_type};

impl<B: CommBackend> ProcessGroup<B> {
    /// Runs the collectives that `add_calls` adds, of any kinds and types, as one operation. All ranks must add
    /// the same calls in the same order; there may be up to 1024.
    ///
    /// If any call has a bad argument, none of them runs.
    ///
    /// ```
    /// use rankwise::{Device, ReduceOp};
    ///
    /// rankwise::local(2, |_| Ok(Device::host()), |group| {
    ///     let mut tensors = vec![vec![group.rank() as f32; 256]; 100];
    ///     let mut step = 7 + group.rank();
    ///     group.coalesce(|calls| {
    ///         for tensor in &mut tensors {
    ///             calls.all_reduce(tensor, ReduceOp::Avg);
    ///         }
    ///         calls.broadcast(&mut step, 0);
    ///     })?;
    ///     assert_eq!((tensors[99][0], step), (0.5, 7));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "ncclGroupStart", alias = "_coalescing_manager", alias = "all_reduce_coalesced")]
    pub fn coalesce<'a>(&self, add_calls: impl FnOnce(&mut Coalesced<'a>)) -> Result<()> {
        let mut calls = Coalesced::new();
        add_calls(&mut calls);
        self.handle.run(&mut calls)
    }
}

impl<B: CommBackend> Start<'_, B> {
    /// Starts [`ProcessGroup::coalesce`]. It takes `buffers`, which may be any value that holds them, and lends
    /// it to `add_calls`.
    ///
    /// ```
    /// use rankwise::{Device, ReduceOp};
    ///
    /// rankwise::local(2, |_| Ok(Device::host()), |group| {
    ///     let work = group.start().coalesce(vec![vec![1.5_f32; 256]; 100], |tensors, calls| {
    ///         for tensor in tensors {
    ///             calls.all_reduce(tensor, ReduceOp::Sum);
    ///         }
    ///     })?;
    ///     assert_eq!(work.wait()?[99][0], 3.0);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    ///
    /// The calls can borrow nothing else, since they outlast this method:
    ///
    /// ```compile_fail
    /// # fn f(group: rankwise::ProcessGroup) {
    /// let mut other = [1.0_f32; 4];
    /// group.start().coalesce((), |_, calls| calls.all_reduce(&mut other, rankwise::ReduceOp::Sum));
    /// # }
    /// ```
    #[track_caller]
    pub fn coalesce<T: Send + 'static>(
        self,
        buffers: T,
        add_calls: impl for<'a> FnOnce(&'a mut T, &mut Coalesced<'a>),
    ) -> Result<Work<T>, Rejected<T>> {
        let request = OwningCalls::new(MutBorrow::new(Box::new(buffers)), |buffers| {
            let mut calls = Coalesced::new();
            let buffers = buffers.borrow_mut().downcast_mut().expect("the box holds a `T`");
            add_calls(buffers, &mut calls);
            calls
        });
        restore_type(self.0.handle.start(Box::new(request)))
    }
}

self_cell! {
    /// Calls, together with the value that they borrow their buffers from.
    struct OwningCalls {
        owner: MutBorrow<Box<dyn Any + Send>>,
        #[not_covariant]
        dependent: Coalesced,
    }
}

impl Request for OwningCalls {
    fn method(&self) -> &'static str {
        self.with_dependent(|_, calls| calls.method())
    }

    fn with_validated(&mut self, group: &RankInfo, use_op: UseOp<'_>) -> Result<()> {
        self.with_dependent_mut(|_, calls| calls.with_validated(group, use_op))
    }

    fn follow(&mut self, device: &Device) -> Result<bool> {
        self.with_dependent_mut(|_, calls| calls.follow(device))
    }
}

impl OwnedRequest for OwningCalls {
    fn into_value(self: Box<Self>) -> Box<dyn Any + Send> {
        self.into_owner().into_inner()
    }
}
