//! One loaded NCCL: its functions, its version and its errors.

use std::ffi::{CStr, c_char};
use std::fmt;
use std::path::{Path, PathBuf};

use nccl_sys::ncclResult_t;
use rankwise_backend::{Error, ErrorKind, Result};

/// NCCL's version code, such as 21803 for 2.18.3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(i32);

/// The first version with each behaviour that has no symbol to probe for.
impl Version {
    /// The oldest that is supported, which is the first with `ncclCommSplit`.
    pub const OLDEST: Self = Self(21800);
    /// Within a group, `ncclCommAbort` raises the abort flag at once and frees at the group's end.
    pub const GROUPED_ABORT: Self = Self(22200);
    /// Ranks of one process no longer write into each other's buffers.
    pub const NO_DIRECT_WRITES: Self = Self(22300);
    /// The two 8-bit floats exist.
    pub const FP8: Self = Self(22400);
    /// `NCCL_LAUNCH_ORDER_IMPLICIT` exists.
    pub const IMPLICIT_LAUNCH_ORDER: Self = Self(22600);
    /// The config has `commName`.
    pub const COMM_NAME: Self = Self(22700);
    /// An abort stops the symmetric kernels, and releases the windows that are still registered.
    pub const ABORTABLE_WINDOWS: Self = Self(22907);
    /// The one release of NCCLX whose own fields of the config are known.
    pub const NCCLX_LAYOUT: Self = Self(23000);
    /// `ncclCommFinalize` waits for the other ranks of the machine.
    pub const FINALIZE_BARRIER: Self = Self(23100);
    /// The config has `nvlsHostMode`.
    pub const NVLS_HOST_MODE: Self = Self(23200);

    pub fn code(self) -> u32 {
        self.0 as u32
    }

    /// Whether the two differ at most in their patch level.
    pub fn is_release_of(self, other: Self) -> bool {
        self.0 / 100 == other.0 / 100
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let code = self.0;
        // Up to 2.8 the code has one digit for the minor version, and since then two.
        let major_unit = if code < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", code / major_unit, code % major_unit / 100, code % 100)
    }
}

/// One loaded build of NCCL.
pub struct Library {
    /// NCCL's functions. Those that `open` requires are always there; check any other before a call.
    pub(crate) api: nccl_sys::Nccl,
    /// A second handle to the same library, for a variant's own symbols. `api` keeps its handle private.
    extras: libloading::Library,
    path: PathBuf,
    pub(crate) version: Version,
}

impl Library {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let unusable = |reason: String| {
            Error::new(ErrorKind::Unavailable, format!("cannot use {}: {reason}", path.display()))
        };
        // SAFETY: the user named or installed this file as NCCL, and so trusts its initialisers.
        let open = || unsafe { rankwise_backend::open_library_apart(path, "ncclGetVersion") };
        let library = open()?;
        let extras = open()?;
        // SAFETY: in every build of NCCL, the functions with these names have the signatures in the
        // `nccl.h` from which the bindings were made.
        let api = unsafe { nccl_sys::Nccl::from_library(library) };
        let api = api.map_err(|error| unusable(error.to_string()))?;
        let Ok(get_version) = api.ncclGetVersion else {
            return Err(unusable("it is not NCCL (it has no ncclGetVersion)".into()));
        };
        let mut version = Version(0);
        // SAFETY: `ncclGetVersion` writes one int, and needs no GPU.
        unsafe { get_version(&mut version.0) };
        if version < Version::OLDEST {
            return Err(unusable(format!("it is NCCL {version}; install 2.18 or newer")));
        }
        macro_rules! require {
            ($($symbol:ident)*) => {$(
                if api.$symbol.is_err() {
                    return Err(unusable(concat!("it lacks ", stringify!($symbol)).into()));
                }
            )*};
        }
        require! {
            ncclGetErrorString ncclGetLastError ncclGetUniqueId ncclCommInitRankConfig
            ncclCommSplit ncclCommFinalize ncclCommDestroy ncclCommAbort ncclCommGetAsyncError
            ncclAllReduce ncclReduce ncclBroadcast ncclAllGather ncclReduceScatter
            ncclSend ncclRecv ncclGroupStart ncclGroupEnd
        }
        Ok(Self { api, extras, path: path.to_owned(), version })
    }

    /// Where it was loaded from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// One of its functions, by name. The pointer stays valid, since the library is never unloaded.
    ///
    /// # Safety
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller promises that `F` is the function's type, and the library is never unloaded.
        unsafe { self.extras.get::<F>(name) }.ok().map(|symbol| *symbol)
    }

    /// Whether this is Meta's NCCLX, which has NCCL's file name and version numbers.
    pub fn is_ncclx(&self) -> bool {
        // SAFETY: the function is never called, so its type does not matter.
        unsafe { self.function::<unsafe extern "C" fn()>("ncclCommGetUniqueHash") }.is_some()
    }

    /// Turns the status of `call` into a result. "In progress" is no error.
    #[inline]
    pub fn check(&self, call: &str, status: ncclResult_t) -> Result<()> {
        match status {
            ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress => Ok(()),
            _ => Err(self.error(call, status)),
        }
    }

    #[cold]
    fn error(&self, call: &str, status: ncclResult_t) -> Error {
        let kind = match status {
            ncclResult_t::ncclUnhandledCudaError => ErrorKind::Device,
            ncclResult_t::ncclRemoteError => ErrorKind::PeerLost,
            ncclResult_t::ncclTimeout => ErrorKind::Timeout,
            _ => ErrorKind::Backend,
        };
        // SAFETY: `ncclGetErrorString` returns a static C string.
        let meaning = unsafe { copy_c_string(self.api.ncclGetErrorString(status)) };
        // SAFETY: `ncclGetLastError` ignores its argument, and returns a C string in a static buffer.
        let warning = unsafe { copy_c_string(self.api.ncclGetLastError(std::ptr::null_mut())) };
        let mut message = format!("{call} failed in NCCL {}: {meaning}", self.version);
        if !warning.is_empty() {
            // NCCL keeps one warning for the whole process, so it may be about an earlier call.
            message += &format!("; NCCL's latest warning was: {warning}");
        }
        Error::new(kind, message).with_vendor_code(status.0.into())
    }
}

/// # Safety
/// `ptr` is null or a C string.
unsafe fn copy_c_string(ptr: *const c_char) -> String {
    if ptr.is_null() {
        return String::new();
    }
    // SAFETY: `ptr` is not null, so the caller promises that it is a C string.
    unsafe { CStr::from_ptr(ptr) }.to_string_lossy().trim().to_owned()
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NCCL {} ({})", self.version, self.path.display())
    }
}
