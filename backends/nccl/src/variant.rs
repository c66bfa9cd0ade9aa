//! [`Variant`], by which a vendor describes how its library differs from NVIDIA's NCCL.

use std::sync::Arc;

use nccl_sys::ncclComm_t;
use rankwise_backend::{BackendInfo, DeviceRuntime, Dump, Error, Launch, OpKind, Result};
use rankwise_cuda::Cuda;

use crate::handle::Entered;
use crate::library::Library;

/// What a library adds to NCCL, or does differently. [`NcclBased`](crate::NcclBased) does the rest.
///
/// ```
/// use rankwise_backend::{BackendInfo, Error, Result};
/// use rankwise_nccl::{Library, NcclBased, Variant};
///
/// struct Acme(unsafe extern "C" fn() -> i32);
///
/// impl Variant for Acme {
///     const NAME: &str = "acme";
///
///     fn recognize(library: &Library) -> Result<Self> {
///         // SAFETY: Acme's header declares `int acmeTune(void)`, which is the field's type.
///         let tune = unsafe { library.function("acmeTune") };
///         tune.map(Self).ok_or_else(|| Error::unsupported("a library without acmeTune"))
///     }
///
///     fn describe(&self, info: BackendInfo) -> BackendInfo {
///         info.with_vendor("Acme")
///     }
/// }
///
/// rankwise_backend::export_backend!(NcclBased<Acme>);
/// ```
pub trait Variant: Sized + Send + Sync + 'static {
    /// The backend's name.
    const NAME: &'static str;
    /// The file to search for when the user names none.
    const FILE: &'static str = "libnccl.so.2";
    /// How to install the library, for the error message when the search finds nothing.
    const HOW_TO_INSTALL: &'static str = "see its vendor's instructions";
    /// Whether [`dump`](Self::dump) is implemented.
    const HAS_DUMP: bool = false;
    /// Whether the library also has the pre-multiplied sum and the reductions of 8-bit floats, wherever
    /// NVIDIA's NCCL of the same version does. [`launch`](Self::launch) then gets those too.
    const HAS_PREMUL_SUM_AND_FP8: bool = false;
    /// Whether to use the library's `ncclMemAlloc` and its registration, where it has them.
    const HAS_REGISTERED_MEMORY: bool = false;

    /// Looks up the extra functions, or says why `library` is not of this kind.
    fn recognize(library: &Library) -> Result<Self>;

    /// Amends the backend's info, for example with its vendor, its device, or the operations and
    /// extensions that it adds.
    ///
    /// Add [`OpKind::Coalesced`] to have such calls go in one NCCL group. They are then all standard NCCL calls,
    /// unless [`launch`](Self::launch) takes the whole list.
    fn describe(&self, info: BackendInfo) -> BackendInfo {
        info
    }

    /// Opens a device, by default through CUDA.
    fn device(&self, ordinal: usize) -> Result<Arc<dyn DeviceRuntime>> {
        Ok(Arc::new(Cuda::open(ordinal)?))
    }

    /// Sets up a communicator that `create` has just made. `hints` are the user's, among them those
    /// that [`describe`](Self::describe) adds.
    fn configure(&self, _comm: &Entered<'_>, _hints: &[(String, String)]) -> Result<()> {
        Ok(())
    }

    /// Describes a communicator, while another thread may be stuck in a call on it.
    ///
    /// This is also called just before an abort, and later dumps return that result. The abort waits
    /// only a second for it, and leaks the communicator if it never returns, so it must not block.
    ///
    /// # Safety
    /// `comm` is a live communicator of `library`.
    unsafe fn dump(&self, _library: &Library, _comm: ncclComm_t) -> Result<Dump> {
        Err(Error::unsupported("dump"))
    }

    /// Runs an operation in the library's own way, or gives `None` to have it run by the standard
    /// NCCL call. The calls of its extensions arrive here too.
    ///
    /// # Safety
    /// The caller meets the conditions of `CommBackend::launch`.
    #[inline]
    unsafe fn launch(&self, _comm: &Entered<'_>, _launch: &Launch<'_>) -> Option<Result<()>> {
        None
    }
}

/// NVIDIA's NCCL, or any compatible library without its extras.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Stock;

impl Variant for Stock {
    const NAME: &'static str = "nccl";
    const HOW_TO_INSTALL: &'static str = "`pip install nvidia-nccl-cu12`, or the libnccl2 package";
    const HAS_PREMUL_SUM_AND_FP8: bool = true;
    const HAS_REGISTERED_MEMORY: bool = true;

    fn recognize(_: &Library) -> Result<Self> {
        Ok(Self)
    }

    fn describe(&self, info: BackendInfo) -> BackendInfo {
        info.with_ops([OpKind::Coalesced])
    }
}
