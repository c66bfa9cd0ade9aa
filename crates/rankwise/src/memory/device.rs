//! Where a group's buffers live.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

#[cfg(feature = "cuda")]
use cudarc::driver::CudaStream;
use rankwise_backend::__private::copy;
use rankwise_backend::{CommBackend, DeviceId, DeviceRuntime, RawBuffer, Result, Stream};
#[cfg(feature = "cuda")]
use rankwise_cuda::Cuda;
use rankwise_store::Env;

/// The host, or an accelerator together with one of its streams. Cloning is cheap.
#[derive(Clone)]
pub struct Device(Option<Arc<Accelerator>>);

struct Accelerator {
    runtime: Arc<dyn DeviceRuntime>,
    id: DeviceId,
    stream: Stream,
    /// Keeps `stream` alive.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    stream_owner: Box<dyn Any + Send + Sync>,
}

/// A stream that rankwise created.
struct OwnedStream {
    runtime: Arc<dyn DeviceRuntime>,
    stream: Stream,
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream came from this runtime's `create_stream`, and the last `Device` that
        // could use it is being dropped.
        unsafe { self.runtime.destroy_stream(self.stream) }
    }
}

impl Device {
    /// The host's memory.
    pub const fn host() -> Self {
        Self(None)
    }

    /// The device that `backend` works on: the host, or its device number `ordinal` with the default
    /// stream. For programs that run on any backend.
    pub fn for_backend(backend: &impl CommBackend, ordinal: usize) -> Result<Self> {
        Ok(backend.device(ordinal)?.map_or(Self::host(), Self::new))
    }

    /// Like [`for_backend`](Self::for_backend), for this rank: a GPU's number is that of `cuda_for_rank`, and
    /// any other device's is the [local rank](Env::local_rank).
    pub fn for_rank(backend: &impl CommBackend) -> Result<Self> {
        #[cfg(feature = "cuda")]
        if backend.info().device_kind == rankwise_cuda::KIND {
            return Self::for_backend(backend, Self::gpu_of_rank()?);
        }
        Self::for_backend(backend, Env::read()?.local_rank())
    }

    /// A vendor's device, with its default stream.
    pub fn new(runtime: Arc<dyn DeviceRuntime>) -> Self {
        // SAFETY: the stream must outlive its owner, and a runtime's default stream is never destroyed.
        unsafe { Self::with_owned_stream(runtime, Stream::DEFAULT, ()) }
    }

    /// A vendor's device, with a stream that `owner` keeps alive.
    ///
    /// # Safety
    /// `stream` belongs to `runtime`, and is valid until `owner` is dropped.
    pub unsafe fn with_owned_stream(
        runtime: Arc<dyn DeviceRuntime>,
        stream: Stream,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let id = runtime.id();
        Self(Some(Arc::new(Accelerator { runtime, id, stream, stream_owner: Box::new(owner) })))
    }

    /// The same device with a stream that another library has made, such as a `cudaStream_t`. The host is
    /// returned as it is.
    ///
    /// # Safety
    /// `stream` belongs to this device, and stays valid for as long as any group that it is used with.
    pub unsafe fn with_raw_stream(&self, stream: Stream) -> Self {
        let Some(runtime) = self.runtime() else { return Self::host() };
        // SAFETY: the caller promises that the stream belongs to this runtime, and outlives its uses.
        unsafe { Self::with_owned_stream(Arc::clone(runtime), stream, ()) }
    }

    /// The same device with a new stream of its own. The host is returned as it is.
    pub fn with_new_stream(&self) -> Result<Self> {
        let Some(runtime) = self.runtime() else { return Ok(Self::host()) };
        #[cfg(feature = "cuda")]
        if self.as_cuda_stream().is_some() {
            return Self::cuda_stream(&Cuda::new_stream(self.id().ordinal())?);
        }
        let stream = runtime.create_stream()?;
        let owner = OwnedStream { runtime: Arc::clone(runtime), stream };
        // SAFETY: this runtime made the stream, and `owner` destroys it only when it is dropped.
        Ok(unsafe { Self::with_owned_stream(Arc::clone(runtime), stream, owner) })
    }

    /// Which memory this is.
    #[inline]
    pub fn id(&self) -> DeviceId {
        self.0.as_ref().map_or(DeviceId::HOST, |device| device.id)
    }

    /// Whether this is the host.
    #[inline]
    pub fn is_host(&self) -> bool {
        self.0.is_none()
    }

    /// The raw stream; null on the host.
    #[inline]
    pub fn stream(&self) -> Stream {
        self.0.as_ref().map_or(Stream::DEFAULT, |device| device.stream)
    }

    /// The accelerator's runtime, or `None` on the host.
    #[inline]
    pub(crate) fn runtime(&self) -> Option<&Arc<dyn DeviceRuntime>> {
        self.0.as_ref().map(|device| &device.runtime)
    }

    /// Whether work in the stream is now recorded into a graph instead of being run.
    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        // SAFETY: the runtime needs a live stream, and `stream_owner` keeps it alive.
        self.runtime().is_some_and(|runtime| unsafe { runtime.is_capturing(self.stream()) })
    }

    /// Whether the stream's handle means a different stream on each thread.
    #[inline]
    pub(crate) fn has_per_thread_stream(&self) -> bool {
        self.runtime().is_some_and(|runtime| runtime.is_per_thread(self.stream()))
    }

    /// Makes this the thread's current device.
    pub(crate) fn bind(&self) -> Result<()> {
        match self.runtime() {
            Some(runtime) => runtime.bind(),
            None => Ok(()),
        }
    }

    /// Blocks until the stream is empty. This is the last resort when a buffer's owner stream cannot be
    /// made to wait for work that uses the buffer. It needs neither an event nor an allocation.
    ///
    /// # Safety
    /// `buffer` is valid memory of this device.
    #[cold]
    pub(crate) unsafe fn drain_stream(&self, buffer: RawBuffer) {
        if let Some(runtime) = self.runtime()
            && !buffer.is_empty()
        {
            // Apart from events, a runtime can wait for a stream only with a download. If even that
            // fails, the device has a fatal error and runs no more work.
            // SAFETY: the source must hold one valid byte, and the buffer is valid and not empty.
            let _ = unsafe { runtime.download(&mut [0], buffer.ptr(), self.stream()) };
        }
    }

    /// Copies `from` to `to`, in the order of the stream.
    ///
    /// # Safety
    /// Both are in this device's memory, equally long, and equal or disjoint. They stay valid until
    /// the stream has made the copy.
    pub(crate) unsafe fn copy(&self, to: RawBuffer, from: RawBuffer) -> Result<()> {
        // SAFETY: the caller vouches for the memory, and `stream_owner` keeps the stream alive.
        unsafe { copy(self.runtime().map(Arc::as_ref), to, from, self.stream()) }
    }
}

#[cfg(feature = "cuda")]
impl Device {
    /// GPU number `ordinal`, with its default stream.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let cuda = Cuda::open(ordinal)?;
        let stream = cuda.context().default_stream();
        Self::cuda_with_stream(cuda, stream)
    }

    /// The GPU that this rank should use, with its default stream.
    ///
    /// That is the GPU of its [local rank](Env::local_rank), modulo the number of GPUs that the process can
    /// see. So it is also right if the launcher shows each rank only its own GPU, or gives no local rank.
    /// If two ranks do end up on one GPU, `nccl` refuses to build their group.
    #[doc(alias = "set_device", alias = "LOCAL_RANK")]
    pub fn cuda_for_rank() -> Result<Self> {
        Self::cuda(Self::gpu_of_rank()?)
    }

    fn gpu_of_rank() -> Result<usize> {
        Ok(Env::read()?.local_rank() % Cuda::count()?.max(1))
    }

    /// The GPU of `stream`, with that stream.
    pub fn cuda_stream(stream: &Arc<CudaStream>) -> Result<Self> {
        Self::cuda_with_stream(Cuda::open(stream.context().ordinal())?, Arc::clone(stream))
    }

    /// The stream of a device from [`cuda`](Self::cuda) or [`cuda_stream`](Self::cuda_stream), or
    /// of one that derives from it as a continuation's does, for allocating and launching kernels.
    pub fn as_cuda_stream(&self) -> Option<&Arc<CudaStream>> {
        self.0.as_ref()?.stream_owner.downcast_ref()
    }

    fn cuda_with_stream(cuda: Cuda, stream: Arc<CudaStream>) -> Result<Self> {
        if cuda.context().cu_ctx() != stream.context().cu_ctx() {
            return Err(crate::util::error::invalid_argument(
                "the stream is not in its GPU's primary context; use CudaContext::new",
            ));
        }
        let raw = Stream(stream.cu_stream().cast());
        // SAFETY: the stream is in the runtime's context, as just checked, and cudarc keeps it alive
        // for as long as the `Arc` that is passed as its owner.
        Ok(unsafe { Self::with_owned_stream(Arc::new(cuda), raw, stream) })
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.id())
    }
}
