//! Finds the CUDA driver, the GPUs and the NCCL libraries.

use rankwise::Result;
use serde::Serialize;

use super::probe::Probe;

#[derive(Default, Serialize)]
pub struct CudaReport {
    /// The CUDA version that the driver supports.
    pub driver: Option<String>,
    /// The model of each GPU.
    pub gpus: Vec<String>,
    /// Why the driver or GPU 0 cannot be used.
    pub error: Option<String>,
}

pub fn cuda_report() -> CudaReport {
    query_cuda()
        .unwrap_or_else(|error| CudaReport { error: Some(error.to_string()), ..Default::default() })
}

#[cfg(feature = "cuda")]
fn query_cuda() -> Result<CudaReport> {
    use rankwise_cuda::Cuda;

    Ok(CudaReport {
        driver: Some(Cuda::driver_version()?),
        gpus: Cuda::models()?,
        error: Cuda::open(0).err().map(|error| error.to_string()),
    })
}

#[cfg(not(feature = "cuda"))]
fn query_cuda() -> Result<CudaReport> {
    let message = "this program was built without CUDA; build it with its default features";
    Err(rankwise::Error::new(rankwise::ErrorKind::Unavailable, message))
}

/// Loads every NCCL on the search path, in the order of the search.
#[cfg(feature = "cuda")]
pub fn nccl_libraries() -> Vec<Probe> {
    let mut probes = Vec::new();
    for path in rankwise::Nccl::installed() {
        let mut selection = std::ffi::OsString::from("nccl:");
        selection.push(&path);
        probes.push(Probe { selection: path.display().to_string(), ..Probe::run(&selection) });
    }
    probes
}

#[cfg(not(feature = "cuda"))]
pub fn nccl_libraries() -> Vec<Probe> {
    Vec::new()
}
