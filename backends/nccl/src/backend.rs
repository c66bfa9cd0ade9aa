//! Implements `CommBackend` for every [`Variant`] of NCCL.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nccl_sys::ncclComm_t;
use rankwise_backend::{
    BackendInfo, CommBackend, Deadline, DeviceRuntime, Dump, Error, ErrorKind, Init, Launch,
    OpKind, PYTORCH_HINT, RegisteredMemory, Result, Split,
};

use crate::comm::NcclComm;
use crate::config::Config;
use crate::dump::{DumpSource, Dumper};
use crate::handle::CommContext;
use crate::hints::HINT_KEYS;
use crate::launch::enqueue;
use crate::library::Library;
use crate::pool_access::share_pools;
use crate::reductions::add_optional_reductions;
use crate::rendezvous::{Rendezvous, explain_init_failure, meet};
use crate::search::{InstallAdvice, Search, file_in_home};
use crate::settings::check_settings;
use crate::variant::{Stock, Variant};

rankwise_backend::register_backend!("nccl", Nccl);

/// The `nccl` backend, over one loaded library.
pub type Nccl = NcclBased<Stock>;

/// The backend for a [`Variant`] of NCCL, over one loaded library.
#[derive(Debug)]
pub struct NcclBased<V> {
    library: Arc<Library>,
    variant: Arc<V>,
}

impl<V> Clone for NcclBased<V> {
    fn clone(&self) -> Self {
        Self { library: Arc::clone(&self.library), variant: Arc::clone(&self.variant) }
    }
}

impl<V: Variant> NcclBased<V> {
    /// The libraries that [`open`](CommBackend::open) tries if it is given none, in that order.
    #[doc(hidden)]
    pub fn installed() -> Vec<PathBuf> {
        Search::new(V::FILE.as_ref()).candidates()
    }

    fn new_dumper(&self) -> Dumper {
        if V::HAS_DUMP { Dumper::new(Some(Arc::new(self.clone()))) } else { Dumper::new(None) }
    }

    /// Makes the backend over `library`, if the variant accepts it.
    fn recognize(library: Library) -> Result<Self> {
        let variant = V::recognize(&library).map_err(|error| {
            error.context(format_args!("cannot use {}", library.path().display()))
        })?;
        tracing::debug!("loaded {library:?}");
        Ok(Self { library: Arc::new(library), variant: Arc::new(variant) })
    }
}

impl<V: Variant> CommBackend for NcclBased<V> {
    type Comm = NcclComm;

    /// Loads `library`, which is a file or a folder like `NCCL_HOME`. Without one, looks in
    /// `NCCL_HOME`, `LD_LIBRARY_PATH`, the active Python or
    /// conda environment and the system's folders, in that order. This needs no GPU.
    fn open(library: Option<&OsStr>) -> Result<Self> {
        if let Some(home) = library.map(Path::new).filter(|path| path.is_dir()) {
            let library =
                Library::open(&file_in_home(home, V::FILE.as_ref())).map_err(|error| {
                    error.context(format_args!(
                        "{} is a directory, and was searched as NCCL_HOME is",
                        home.display()
                    ))
                })?;
            return Self::recognize(library);
        }
        if let Some(path) = library
            && path.as_encoded_bytes().contains(&b'/')
        {
            return Self::recognize(Library::open(path.as_ref())?);
        }
        let file_name = library.unwrap_or(V::FILE.as_ref());
        let advice = InstallAdvice { backend_name: V::NAME, how_to_install: V::HOW_TO_INSTALL };
        Search::new(file_name).load_first(&advice, Self::recognize)
    }

    fn info(&self) -> BackendInfo {
        let mut info = base_info(V::NAME, &self.library);
        if V::HAS_PREMUL_SUM_AND_FP8 {
            info = add_optional_reductions(info, &self.library);
        }
        self.variant.describe(info)
    }

    fn device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        self.variant.device(ordinal).map(Some)
    }

    fn create(&self, init: &Init<'_>) -> Result<NcclComm> {
        let comm = create_comm(V::NAME, &self.library, self.new_dumper(), init)?;
        self.variant.configure(&comm.enter()?, init.hints)?;
        Ok(comm)
    }

    fn split(&self, parent: &NcclComm, split: &Split<'_>) -> Result<Option<NcclComm>> {
        parent.split(split)
    }

    fn shrink(&self, parent: &NcclComm, split: &Split<'_>) -> Result<NcclComm> {
        parent.shrink(split)
    }

    fn destroy(&self, comm: &NcclComm) -> Result<()> {
        comm.destroy()
    }

    fn abort(&self, comm: &NcclComm) {
        comm.abort();
    }

    fn dump(&self, comm: &NcclComm) -> Result<Dump> {
        comm.dump()
    }

    fn health(&self, comm: &NcclComm) -> Result<()> {
        comm.health()
    }

    unsafe fn alloc(
        &self,
        comm: &NcclComm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        if !V::HAS_REGISTERED_MEMORY {
            return Ok(None);
        }
        // SAFETY: that method has the same conditions as this one, which the caller meets.
        unsafe { comm.alloc(bytes, deadline) }
    }

    #[inline]
    unsafe fn launch(&self, comm: &NcclComm, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: a launch's stream is a live one of the communicator's device.
        unsafe { comm.note_launch(launch) };
        let comm = comm.enter()?;
        // SAFETY: `Variant::launch` has the same conditions as this method, which the caller meets.
        if let Some(result) = unsafe { self.variant.launch(&comm, launch) } {
            return result;
        }
        // SAFETY: `enqueue` has the same conditions as this method, which the caller meets.
        unsafe { enqueue(&comm, launch) }
    }
}

impl<V: Variant> DumpSource for NcclBased<V> {
    unsafe fn dump(&self, comm: ncclComm_t) -> Result<Dump> {
        // SAFETY: the caller promises that `comm` is a live communicator of `self.library`.
        unsafe { self.variant.dump(&self.library, comm) }
    }
}

/// Describes `library` before a variant amends the description.
fn base_info(name: &str, library: &Library) -> BackendInfo {
    let mut ops = vec![
        OpKind::AllReduce,
        OpKind::Reduce,
        OpKind::Broadcast,
        OpKind::AllGather,
        OpKind::ReduceScatter,
    ];
    // NCCL has these three since 2.28. Without them, the group uses sends and receives.
    if library.api.ncclAlltoAll.is_ok() {
        ops.push(OpKind::AllToAll);
    }
    if library.api.ncclGather.is_ok() {
        ops.push(OpKind::Gather);
    }
    if library.api.ncclScatter.is_ok() {
        ops.push(OpKind::Scatter);
    }
    BackendInfo::new(name, library.version.to_string())
        .with_vendor(if library.is_ncclx() { "Meta (NCCLX)" } else { "NVIDIA" })
        .with_library(library.path())
        .with_device_kind(rankwise_cuda::KIND)
        .with_hints(HINT_KEYS)
        .with_hints([PYTORCH_HINT])
        .with_native_handle("ncclComm_t")
        .with_ops(ops)
}

/// The part of `create` that is the same for every variant.
fn create_comm(
    backend_name: &str,
    library: &Arc<Library>,
    dumper: Dumper,
    init: &Init<'_>,
) -> Result<NcclComm> {
    let Some(device) = init.device else {
        return Err(Error::new(ErrorKind::InvalidConfig, "nccl needs a group on a GPU"));
    };
    check_settings(library, init)?;
    let config = Config::new(library, init)?;
    share_pools(library, device.as_ref())?;
    let Rendezvous { id, may_use_network } = meet(library, device.as_ref(), init)?;
    let context = CommContext {
        library: Arc::clone(library),
        device: Arc::clone(device),
        dumper,
        may_use_network,
    };
    NcclComm::create(context, id, config, init)
        .map_err(|error| explain_init_failure(backend_name, library, init, error))
}
