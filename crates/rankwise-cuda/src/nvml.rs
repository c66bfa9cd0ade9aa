//! Asks NVML about the machine's GPUs. Unlike the driver's API, that leaves CUDA uninitialised, so the
//! program can still fork or set `CUDA_VISIBLE_DEVICES`.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

const SUCCESS: c_int = 0;

type Gpu = *mut c_void;
type InitOrShutdown = unsafe extern "C" fn() -> c_int;
type GetCount = unsafe extern "C" fn(*mut c_uint) -> c_int;
type GetGpu = unsafe extern "C" fn(c_uint, *mut Gpu) -> c_int;
type GetCapability = unsafe extern "C" fn(Gpu, *mut c_int, *mut c_int) -> c_int;

/// The lowest major compute capability among the GPUs that this process may use, if it finds any.
pub fn oldest_generation() -> Option<i32> {
    static OLDEST: OnceLock<Option<i32>> = OnceLock::new();
    *OLDEST.get_or_init(query)
}

fn query() -> Option<i32> {
    // SAFETY: NVML's initialisers may run on any thread, and the types are those of `nvml.h`. Each query
    // comes between an init and its shutdown, and writes only to local variables.
    unsafe {
        let nvml = rankwise_backend::open_library(Path::new("libnvidia-ml.so.1")).ok()?;
        let init = nvml.get::<InitOrShutdown>("nvmlInit_v2").ok()?;
        let shutdown = nvml.get::<InitOrShutdown>("nvmlShutdown").ok()?;
        let get_count = nvml.get::<GetCount>("nvmlDeviceGetCount_v2").ok()?;
        let get_gpu = nvml.get::<GetGpu>("nvmlDeviceGetHandleByIndex_v2").ok()?;
        let get_capability =
            nvml.get::<GetCapability>("nvmlDeviceGetCudaComputeCapability").ok()?;
        if init() != SUCCESS {
            return None;
        }
        let mut count = 0;
        get_count(&mut count);
        let mut generations = Vec::new();
        for index in 0..count {
            let mut gpu = std::ptr::null_mut();
            let [mut major, mut minor] = [0; 2];
            // A scheduler may have denied this process some of the GPUs.
            if get_gpu(index, &mut gpu) == SUCCESS
                && get_capability(gpu, &mut major, &mut minor) == SUCCESS
            {
                generations.push(major);
            }
        }
        shutdown();
        generations.into_iter().min()
    }
}
