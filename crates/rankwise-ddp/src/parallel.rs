//! [`DataParallel`] and its [`Builder`], which tie a [`Reducer`] to a process group and a hook.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use rankwise::{
    AnyBackend, Buffer, BufferMut, CommBackend, Error, ErrorKind, ProcessGroup, Result,
};

use crate::bucket::allocate_buckets;
use crate::hooks::{self, CommHook};
use crate::math;
use crate::reducer::Reducer;

/// The same as PyTorch's default.
const DEFAULT_BUCKET_BYTES: usize = 25 << 20;

/// Averages the gradients of a model's parameters over the ranks, step after step.
///
/// In each step:
///
/// 1. Pass each parameter's gradient to [`ready`](Self::ready), in any order.
/// 2. Call [`finish`](Self::finish).
/// 3. Get the averages with [`read`](Self::read).
///
/// On a GPU none of those calls blocks the host. After a failure of the group or the hook, build a new
/// `DataParallel`.
#[doc(alias = "DistributedDataParallel", alias = "DDP")]
pub struct DataParallel<B: CommBackend = AnyBackend> {
    group: ProcessGroup<B>,
    hook: Box<dyn CommHook<B>>,
    reducer: Reducer,
    /// The first error from starting or awaiting a bucket, which every later step returns too.
    failure: Option<Error>,
}

impl<B: CommBackend> DataParallel<B> {
    /// Starts configuring data-parallel training over `group`. Its work runs on that handle's stream.
    pub fn builder(group: &ProcessGroup<B>) -> Builder<B> {
        Builder {
            group: group.clone(),
            bucket_bytes: DEFAULT_BUCKET_BYTES,
            hook: Box::new(hooks::AllReduce),
        }
    }

    /// Gives every rank the parameter values of rank 0. Call it before the first step.
    #[track_caller]
    pub fn broadcast_parameters(
        &self,
        parameters: impl IntoIterator<Item: BufferMut>,
    ) -> Result<()> {
        let parameters = Vec::from_iter(parameters);
        let mut lens = Vec::new();
        for parameter in &parameters {
            lens.push(self.group.device().reading(parameter, |raw| Ok(raw.len()))?);
        }
        self.reducer.check_parameter_lens(&lens)?;
        for mut parameter in parameters {
            self.group.broadcast(&mut parameter, 0)?;
        }
        Ok(())
    }

    /// Adds to a parameter's gradient for this step, and communicates nothing.
    #[doc(alias = "no_sync")]
    pub fn accumulate(
        &mut self,
        parameter: usize,
        gradient: &(impl Buffer + ?Sized),
    ) -> Result<()> {
        self.check_not_failed()?;
        self.reducer.accumulate(self.group.device(), parameter, gradient)
    }

    /// Adds a parameter's last gradient for this step. A bucket starts once all its parameters are
    /// ready and all buckets before it have started.
    #[track_caller]
    pub fn ready(&mut self, parameter: usize, gradient: &(impl Buffer + ?Sized)) -> Result<()> {
        self.accumulate(parameter, gradient)?;
        self.reducer.mark_ready(parameter);
        // This handle attributes the hook's collectives to the application's line.
        let group = self.group.with_caller_location();
        let result = self.reducer.start_ready_buckets(&mut |bucket| self.hook.run(&group, bucket));
        self.abort_on_error(result)
    }

    /// Starts the remaining buckets, and makes the handle's stream, or the host, wait for all buckets.
    /// A parameter that got no gradient on this rank counts as zeros.
    #[track_caller]
    pub fn finish(&mut self) -> Result<()> {
        // This handle attributes the hook's collectives to the application's line.
        let group = self.group.with_caller_location();
        let result = self.check_not_failed().and_then(|()| {
            self.reducer.finish(self.group.device(), &mut |bucket| self.hook.run(&group, bucket))
        });
        self.abort_on_error(result)
    }

    /// Copies a parameter's average gradient to `gradient`. Call it after [`finish`](Self::finish),
    /// and before the next step's first gradient.
    pub fn read(&self, parameter: usize, gradient: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        self.check_not_failed()?;
        self.reducer.read(self.group.device(), parameter, gradient)
    }

    fn check_not_failed(&self) -> Result<()> {
        match &self.failure {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Aborts the group after an error, since the other ranks would wait for this rank's buckets.
    #[track_caller]
    fn abort_on_error(&mut self, result: Result<()>) -> Result<()> {
        if let Err(error) = &result {
            self.group.abort(format_args!("averaging the gradients failed: {error}"));
            self.failure = Some(error.clone());
        }
        result
    }
}

impl<B: CommBackend> fmt::Debug for DataParallel<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataParallel")
            .field("parameters", &self.reducer.parameter_count())
            .field("buckets", &self.reducer.bucket_count())
            .finish_non_exhaustive()
    }
}

/// Makes a [`DataParallel`]. Get one from [`DataParallel::builder`].
#[must_use]
pub struct Builder<B: CommBackend = AnyBackend> {
    group: ProcessGroup<B>,
    bucket_bytes: usize,
    hook: Box<dyn CommHook<B>>,
}

impl<B: CommBackend> Builder<B> {
    /// Sets the size at which a bucket takes no more parameters. The default is 25 MiB.
    #[doc(alias = "bucket_cap_mb")]
    pub fn bucket_bytes(self, bucket_bytes: usize) -> Self {
        Self { bucket_bytes, ..self }
    }

    /// Sets the hook that averages each bucket. The default is [`hooks::AllReduce`].
    #[doc(alias = "register_comm_hook")]
    pub fn hook(self, hook: impl CommHook<B> + 'static) -> Self {
        Self { hook: Box::new(hook), ..self }
    }

    /// Allocates the buckets. Every rank calls this, with the shapes of the parameters in the order of
    /// the forward pass. Buckets are filled from the last parameter, whose gradient is ready first.
    #[track_caller]
    pub fn build(self, shapes: impl IntoIterator<Item: AsRef<[usize]>>) -> Result<DataParallel<B>> {
        let shapes: Vec<_> = shapes.into_iter().map(|shape| shape.as_ref().to_vec()).collect();
        math::load_kernels(self.group.device())?;

        // Buckets of the same size can hold different parameters, which no collective would notice.
        let hashes = self.group.all_gather_bytes(&hash_layout(&shapes, self.bucket_bytes))?;
        check_same_layout(&hashes, self.group.members())?;

        let buckets = allocate_buckets(&self.group, shapes, self.bucket_bytes)?;
        let reducer = Reducer::new(buckets);
        Ok(DataParallel { group: self.group, hook: self.hook, reducer, failure: None })
    }
}

impl<B: CommBackend> fmt::Debug for Builder<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("bucket_bytes", &self.bucket_bytes).finish_non_exhaustive()
    }
}

/// A hash of all that decides which parameter goes where.
fn hash_layout(shapes: &[Vec<usize>], bucket_bytes: usize) -> [u8; 8] {
    let mut hasher = DefaultHasher::new();
    shapes.hash(&mut hasher);
    bucket_bytes.hash(&mut hasher);
    hasher.finish().to_le_bytes()
}

/// Blames the members whose hash differs from the first rank's.
fn check_same_layout(hashes: &[Vec<u8>], members: &[usize]) -> Result<()> {
    let mut differing = Vec::new();
    for (hash, &member) in hashes.iter().zip(members) {
        if *hash != hashes[0] {
            differing.push(member);
        }
    }
    if differing.is_empty() {
        return Ok(());
    }
    let message = "the parameters' shapes or the bucket size differ from the first rank's";
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks(differing))
}
