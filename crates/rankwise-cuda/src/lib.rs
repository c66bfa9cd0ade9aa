//! CUDA as a [`DeviceRuntime`], for the process group and for every CUDA backend.
//!
//! The driver is loaded at run time: building needs no CUDA toolkit, and a machine without a driver
//! gets an error.

#[doc(hidden)]
pub mod kernel;
mod nvml;
mod pool;
mod runtime;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys};
#[cfg(doc)]
use rankwise_backend::DeviceRuntime;
use rankwise_backend::{Error, ErrorKind, Result};

#[doc(hidden)]
pub use crate::nvml::oldest_generation;

/// The [kind](rankwise_backend::DeviceId::kind) of CUDA devices.
pub const KIND: &str = "cuda";

/// The primary context of one GPU.
#[derive(Debug)]
pub struct Cuda {
    context: Arc<CudaContext>,
}

impl Cuda {
    /// The number of GPUs that this process can see.
    pub fn count() -> Result<usize> {
        // cudarc panics if the driver is missing, so look for it first.
        static DRIVER: OnceLock<Result<()>> = OnceLock::new();
        let probe = || {
            // SAFETY: loading a library runs its initialisers, and those of NVIDIA's driver are safe
            // to run at any time and on any thread.
            let driver = unsafe { rankwise_backend::open_library(Path::new("libcuda.so.1")) };
            driver.map(drop).map_err(|error| {
                error.context("no NVIDIA driver; install one, or use a host backend such as shm")
            })
        };
        DRIVER.get_or_init(probe).clone()?;
        match CudaContext::device_count() {
            Ok(count) => Ok(count as usize),
            Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
            Err(DriverError(code)) => {
                let mut message = format!("the NVIDIA driver does not start: {code:?}");
                if code == sys::CUresult::CUDA_ERROR_STUB_LIBRARY {
                    message += &format!(
                        "; {} is the CUDA toolkit's stub, which is only for linking; take its folder \
                         out of LD_LIBRARY_PATH, or out of the program's run path",
                        loaded_stub().as_deref().unwrap_or("the libcuda.so that was loaded")
                    );
                }
                Err(Error::new(ErrorKind::Unavailable, message).with_vendor_code(code as i64))
            }
        }
    }

    /// Opens GPU number `ordinal`, and makes its primary context current on this thread.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if count == 0 {
            let message = "no GPU is visible; check CUDA_VISIBLE_DEVICES and nvidia-smi";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        if ordinal >= count {
            let message = format!(
                "there is no GPU {ordinal}: this process sees {count}. If each rank is shown only its own, \
                 use Device::cuda_for_rank. If there are more ranks than GPUs, start fewer, or put them all on GPU 0 with --share-gpu on `rankwise run`, \
                 `bench` or `check`; the cuda-ipc backend is the fast one for that"
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let context = CudaContext::new(ordinal).map_err(failed("open the GPU"))?;
        Ok(Self { context })
    }

    /// The newest CUDA that the driver supports, such as `13.0`.
    #[doc(hidden)]
    pub fn driver_version() -> Result<String> {
        let code = Self::driver_version_code()?;
        Ok(format!("{}.{}", code / 1000, code % 1000 / 10))
    }

    /// The newest CUDA that the driver supports, as `1000 * major + 10 * minor`.
    #[doc(hidden)]
    pub fn driver_version_code() -> Result<i32> {
        // This fails if there is no driver, where cudarc's call below would panic.
        Self::count()?;
        let mut code = 0;
        // SAFETY: the driver writes one int, to a local variable.
        let status = unsafe { sys::cuDriverGetVersion(&mut code) };
        status.result().map_err(failed("tell its version"))?;
        Ok(code)
    }

    /// The model of each GPU that this process can see. This creates no context.
    #[doc(hidden)]
    pub fn models() -> Result<Vec<String>> {
        use cudarc::driver::result::device;
        let model = |ordinal| device::get(ordinal as i32).and_then(device::get_name);
        (0..Self::count()?).map(|ordinal| model(ordinal).map_err(failed("name a GPU"))).collect()
    }

    /// A new stream for cudarc, made without synchronising the GPU or changing how the application's
    /// own `CudaContext` tracks events.
    #[doc(hidden)]
    pub fn new_stream(ordinal: usize) -> Result<Arc<CudaStream>> {
        let Self { context } = Self::open(ordinal)?;
        // SAFETY: cudarc requires that memory which is allocated while tracking is off be synchronised
        // by hand. Nothing is allocated through this new handle before tracking is on again.
        let stream = unsafe {
            context.disable_event_tracking();
            let stream = context.new_stream();
            context.enable_event_tracking();
            stream
        };
        stream.map_err(failed("make a stream"))
    }

    /// Lets kernels on GPU `accessor` read and write memory from the current pool of GPU `owner`. It
    /// does nothing if the one cannot reach the other, or if `owner` has no pools.
    #[doc(hidden)]
    pub fn grant_pool_access(owner: usize, accessor: usize) -> Result<()> {
        // This fails if there is no driver, where cudarc's calls below would panic.
        Self::count()?;
        pool::grant_access(owner, accessor).map_err(failed("share a memory pool"))
    }

    /// The context, for allocating memory and launching kernels with cudarc.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.context
    }
}

/// The path of the stub that this process has loaded. A real driver's file has its whole version in its name.
fn loaded_stub() -> Option<String> {
    let mappings = std::fs::read_to_string("/proc/self/maps").ok()?;
    let paths = || mappings.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let stub = paths()
        .find(|path| path.ends_with("/libcuda.so"))
        .or_else(|| paths().find(|path| path.ends_with("/libcuda.so.1")));
    stub.map(String::from)
}

/// A function for `map_err` that turns the driver's error into one that reads "CUDA cannot `action`".
pub fn failed(action: &str) -> impl FnOnce(DriverError) -> Error {
    move |DriverError(code)| {
        Error::new(ErrorKind::Device, format!("CUDA cannot {action}: {code:?}"))
            .with_vendor_code(code as i64)
    }
}
