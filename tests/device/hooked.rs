//! A backend that wraps another, and runs a test's code at chosen points.

use std::ffi::OsStr;
use std::sync::Arc;

use rankwise::{BackendInfo, CommBackend, Device, ProcessGroup, Result, Stream};
use rankwise_backend::{Init, Launch};

type Hook<Argument, Output> = Arc<dyn Fn(Argument) -> Output + Send + Sync>;

pub struct Hooked<B> {
    inner: B,
    after_launch: Hook<Stream, Result<()>>,
    before_health: Hook<(), ()>,
    before_abort: Hook<(), ()>,
}

impl<B: CommBackend> Hooked<B> {
    pub fn new(inner: B) -> Self {
        Self {
            inner,
            after_launch: Arc::new(|_| Ok(())),
            before_health: Arc::new(drop),
            before_abort: Arc::new(drop),
        }
    }

    /// The hook gets the operation's stream, and its result becomes that of the launch.
    pub fn after_launch(self, hook: impl Fn(Stream) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { after_launch: Arc::new(hook), ..self }
    }

    pub fn before_health(self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        Self { before_health: Arc::new(move |()| hook()), ..self }
    }

    pub fn before_abort(self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        Self { before_abort: Arc::new(move |()| hook()), ..self }
    }

    /// A group of one rank, on a new stream of the backend's first device.
    pub fn into_group(self) -> ProcessGroup<Self> {
        let device = Device::for_backend(&self.inner, 0).unwrap().with_new_stream().unwrap();
        ProcessGroup::builder(device).build_with(self).unwrap()
    }
}

impl<B: CommBackend> CommBackend for Hooked<B> {
    type Comm = B::Comm;

    fn open(library: Option<&OsStr>) -> Result<Self> {
        B::open(library).map(Self::new)
    }

    fn info(&self) -> BackendInfo {
        self.inner.info()
    }

    fn create(&self, init: &Init<'_>) -> Result<B::Comm> {
        self.inner.create(init)
    }

    fn destroy(&self, comm: &B::Comm) -> Result<()> {
        self.inner.destroy(comm)
    }

    fn abort(&self, comm: &B::Comm) {
        (self.before_abort)(());
        self.inner.abort(comm);
    }

    fn health(&self, comm: &B::Comm) -> Result<()> {
        (self.before_health)(());
        self.inner.health(comm)
    }

    unsafe fn launch(&self, comm: &B::Comm, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the inner backend has this method's contract, and gets the same arguments.
        unsafe { self.inner.launch(comm, launch) }?;
        (self.after_launch)(launch.stream)
    }
}
