//! [`AnyBackend`], which lets a program choose its backend at run time.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use crate::compose::Complete;
use crate::erased::{ErasedBackend, ErasedComm};
use crate::plugin::abi::{RankwiseHost, RankwisePlugin};
use crate::plugin::export::table_of;
use crate::plugin::host_table;
use crate::selection::selected_backend;
use crate::{
    BackendInfo, CommBackend, Deadline, DeviceRuntime, Dump, Init, Launch, Plugin,
    RegisteredMemory, Result, Split, registry,
};

/// Any backend, with its type erased.
///
/// [`open`](CommBackend::open) takes the string that users write. That is the name of a linked
/// backend or of a plugin, such as `shm`, or a plugin's path. A colon and a library for that backend
/// may follow, as in `nccl:/opt/x/libnccl.so.2`. Given `None`, it uses `RANKWISE_BACKEND`, or else
/// `shm`, for which a group whose ranks cannot share memory then takes `tcp`.
///
/// Within a plugin, a name may also be that of a backend in the program that has loaded it.
#[derive(Clone)]
pub struct AnyBackend {
    erased: Arc<dyn ErasedBackend>,
    is_unnamed_default: bool,
}

/// A communicator of an [`AnyBackend`].
pub struct AnyComm(Box<dyn ErasedComm>);

impl AnyBackend {
    /// Erases the type of `backend`.
    pub fn new(backend: impl CommBackend) -> Self {
        Self { erased: Arc::new(backend), is_unnamed_default: false }
    }

    /// The host's default, even if `RANKWISE_BACKEND` selects a backend for another device.
    #[doc(hidden)]
    pub fn open_unnamed_default() -> Result<Self> {
        let erased = registry::open(registry::DEFAULT_BACKEND.as_ref(), &HOST_TABLE)?;
        Ok(Self { erased, is_unnamed_default: true })
    }

    /// Whether nobody has named this backend, so that a group may use `tcp` in its place.
    #[doc(hidden)]
    pub fn is_unnamed_default(&self) -> bool {
        self.is_unnamed_default
    }
}

/// What every plugin is given. It is defined here because it lets a plugin open an [`AnyBackend`].
static HOST_TABLE: RankwiseHost = host_table(backends_for_plugins);

extern "C" fn backends_for_plugins(is_composed: bool) -> *const RankwisePlugin {
    if is_composed { table_of::<Complete<AnyBackend>>() } else { table_of::<AnyBackend>() }
}

impl Plugin {
    /// Loads the plugin at `path`, and opens its backend over `library`.
    ///
    /// This runs the file's code. The file is never unloaded.
    pub fn load(path: &Path, library: Option<&OsStr>) -> Result<Self> {
        Self::load_for(&HOST_TABLE, path, library)
    }
}

impl CommBackend for AnyBackend {
    type Comm = AnyComm;

    fn open(selection: Option<&OsStr>) -> Result<Self> {
        let erased = match selection {
            Some(selection) => registry::open(selection, &HOST_TABLE)?,
            None => registry::open_default(&HOST_TABLE)?,
        };
        Ok(Self { erased, is_unnamed_default: selection.is_none() && selected_backend().is_none() })
    }

    fn info(&self) -> BackendInfo {
        self.erased.erased_info()
    }

    fn device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        self.erased.erased_device(ordinal)
    }

    fn create(&self, init: &Init<'_>) -> Result<AnyComm> {
        Arc::clone(&self.erased).erased_create(init).map(AnyComm)
    }

    fn split(&self, parent: &AnyComm, split: &Split<'_>) -> Result<Option<AnyComm>> {
        Ok(parent.0.split(split)?.map(AnyComm))
    }

    fn shrink(&self, parent: &AnyComm, split: &Split<'_>) -> Result<AnyComm> {
        parent.0.shrink(split).map(AnyComm)
    }

    fn destroy(&self, comm: &AnyComm) -> Result<()> {
        comm.0.destroy()
    }

    fn abort(&self, comm: &AnyComm) {
        comm.0.abort();
    }

    fn dump(&self, comm: &AnyComm) -> Result<Dump> {
        comm.0.dump()
    }

    fn health(&self, comm: &AnyComm) -> Result<()> {
        comm.0.health()
    }

    fn is_recv_posted(&self, comm: &AnyComm, peer: usize) -> Option<bool> {
        comm.0.is_recv_posted(peer)
    }

    unsafe fn alloc(
        &self,
        comm: &AnyComm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: that method has the same conditions as this one, which the caller meets.
        unsafe { comm.0.alloc(bytes, deadline) }
    }

    #[inline]
    unsafe fn launch(&self, comm: &AnyComm, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: `ErasedComm::launch` has the same conditions as this method, which the caller meets.
        unsafe { comm.0.launch(launch) }
    }
}

impl fmt::Debug for AnyBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AnyBackend({})", self.info())
    }
}

impl fmt::Debug for AnyComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnyComm").finish_non_exhaustive()
    }
}
