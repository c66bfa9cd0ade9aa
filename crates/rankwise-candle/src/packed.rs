//! candle's microscaling (MX) types, which are moved as bytes.
//!
//! candle stores these packed in bytes, and can neither allocate, copy nor compute with them.

#[cfg(feature = "cuda")]
use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Storage, Tensor};

use crate::error::{Result, invalid_argument, unsupported_device};

/// The bits in an element of an MX type. Other types have `None`.
fn element_bits(dtype: DType) -> Option<usize> {
    match dtype {
        DType::F4 => Some(4),
        DType::F6E2M3 | DType::F6E3M2 => Some(6),
        DType::F8E8M0 => Some(8),
        _ => None,
    }
}

pub(crate) fn is_packed(dtype: DType) -> bool {
    element_bits(dtype).is_some()
}

/// What `len` elements of `dtype` count as in a collective: bytes for an MX type, and otherwise elements.
pub(crate) fn stored_len(dtype: DType, len: usize) -> Result<usize> {
    let Some(bits) = element_bits(dtype) else { return Ok(len) };
    match len.checked_mul(bits) {
        Some(bits) if bits.is_multiple_of(8) => Ok(bits / 8),
        _ => {
            let name = dtype.as_str();
            Err(invalid_argument(format!(
                "{len} elements of {name} do not fill whole bytes; pad them"
            ))
            .into())
        }
    }
}

pub(crate) fn cannot_rearrange(dtype: DType) -> rankwise::Error {
    invalid_argument(format!(
        "candle cannot rearrange {0} elements, so a {0} tensor must be contiguous, and can be \
         gathered only along its first dimension",
        dtype.as_str()
    ))
}

/// A copy of the bytes of a tensor of an MX type, as a `u8` tensor.
pub(crate) fn to_bytes(tensor: &Tensor) -> Result<Tensor> {
    let dtype = tensor.dtype();
    let len = stored_len(dtype, tensor.elem_count())?;
    if len == 0 {
        return Ok(Tensor::zeros(0, DType::U8, tensor.device())?);
    }
    if !tensor.is_contiguous() {
        return Err(cannot_rearrange(dtype).into());
    }
    let (storage, layout) = tensor.storage_and_layout();
    let start = stored_len(dtype, layout.start_offset())?;
    let range = start..start + len;
    // candle makes such a tensor from any bytes, without comparing them with its shape.
    let too_short = || invalid_argument("the tensor has fewer bytes than its shape needs");
    let copy = match &*storage {
        Storage::Cpu(cpu) => {
            use CpuStorage::{F4, F6E2M3, F6E3M2, F8E8M0};
            let (F4(bytes) | F6E2M3(bytes) | F6E3M2(bytes) | F8E8M0(bytes)) = cpu else {
                unreachable!("the storage has the tensor's type")
            };
            Storage::Cpu(CpuStorage::U8(bytes.get(range).ok_or_else(too_short)?.to_vec()))
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(cuda) => {
            use CudaStorageSlice::{F4, F6E2M3, F6E3M2, F8E8M0};
            let (F4(bytes) | F6E2M3(bytes) | F6E3M2(bytes) | F8E8M0(bytes)) = &cuda.slice else {
                unreachable!("the storage has the tensor's type")
            };
            let mut copy = cuda.device.alloc_zeros::<u8>(len)?;
            cuda.device.memcpy_dtod(&bytes.try_slice(range).ok_or_else(too_short)?, &mut copy)?;
            Storage::Cuda(candle_core::CudaStorage::wrap_cuda_slice(copy, cuda.device.clone()))
        }
        _ => return Err(unsupported_device().into()),
    };
    Ok(Tensor::from_storage(copy, len, BackpropOp::none(), false))
}

/// Gives a storage of `u8` the type `dtype`, if that is an MX type. Any other storage stays as it is.
pub(crate) fn restore_type(storage: Storage, dtype: DType) -> Storage {
    macro_rules! retyped {
        ($kind:ident, $storage:expr) => {
            match ($storage, dtype) {
                ($kind::U8(bytes), DType::F4) => $kind::F4(bytes),
                ($kind::U8(bytes), DType::F6E2M3) => $kind::F6E2M3(bytes),
                ($kind::U8(bytes), DType::F6E3M2) => $kind::F6E3M2(bytes),
                ($kind::U8(bytes), DType::F8E8M0) => $kind::F8E8M0(bytes),
                (other, _) => other,
            }
        };
    }
    match storage {
        Storage::Cpu(cpu) => Storage::Cpu(retyped!(CpuStorage, cpu)),
        #[cfg(feature = "cuda")]
        Storage::Cuda(candle_core::CudaStorage { slice, device }) => {
            let slice = retyped!(CudaStorageSlice, slice);
            Storage::Cuda(candle_core::CudaStorage { slice, device })
        }
        other => other,
    }
}
