//! From candle's devices to rankwise's.

use crate::error::{Result, unsupported_device};

/// The device to build a process group on, for the tensors of `device`. On CUDA it has candle's own
/// stream, so that collectives are ordered with candle's kernels.
pub fn group_device(device: &candle_core::Device) -> Result<rankwise::Device> {
    match device {
        candle_core::Device::Cpu => Ok(rankwise::Device::host()),
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(cuda) => Ok(rankwise::Device::cuda_stream(&cuda.cuda_stream())?),
        _ => Err(unsupported_device().into()),
    }
}
