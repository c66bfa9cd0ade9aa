//! Every element type of candle can be moved.

use candle_core::{CpuStorage, DType, Device, Storage, Tensor};
use rankwise::ErrorKind::InvalidArgument;
use rankwise::ReduceOp::Sum;
use rankwise_candle::{Result, TensorGroup};
use rankwise_tests::assert_error;

use crate::group_result;

on_each_device! { [2]:
    every_type_can_be_moved
    small_types_are_reduced_or_refused
}

/// Each type, with the bytes in a row of 8 elements.
const TYPES: [(DType, usize); 14] = [
    (DType::U8, 8),
    (DType::U32, 32),
    (DType::I16, 16),
    (DType::I32, 32),
    (DType::I64, 64),
    (DType::BF16, 16),
    (DType::F16, 16),
    (DType::F32, 32),
    (DType::F64, 64),
    (DType::F8E4M3, 8),
    (DType::F8E8M0, 8),
    (DType::F6E2M3, 6),
    (DType::F6E3M2, 6),
    (DType::F4, 4),
];

/// The bytes of a tensor's whole storage.
fn bytes_of(tensor: &Tensor) -> Result<Vec<u8>> {
    use CpuStorage::{F4, F6E2M3, F6E3M2, F8E8M0};
    #[cfg(feature = "cuda")]
    if let Storage::Cuda(cuda) = &*tensor.storage_and_layout().0 {
        use candle_core::cuda_backend::CudaStorageSlice::{F4, F6E2M3, F6E3M2, F8E8M0};
        // candle cannot copy these to the CPU.
        if let F4(bytes) | F6E2M3(bytes) | F6E3M2(bytes) | F8E8M0(bytes) = &cuda.slice {
            return Ok(cuda.device.clone_dtoh(bytes)?);
        }
    }
    let on_cpu = tensor.to_device(&Device::Cpu)?;
    if let Storage::Cpu(F4(bytes) | F6E2M3(bytes) | F6E3M2(bytes) | F8E8M0(bytes)) =
        &*on_cpu.storage_and_layout().0
    {
        return Ok(bytes.clone());
    }
    Ok(safetensors::View::data(&on_cpu).into_owned())
}

fn every_type_can_be_moved(group: &TensorGroup) -> Result<()> {
    let rank = group.rank();
    let link = group.link(1 - rank)?;
    for (dtype, row_bytes) in TYPES {
        // Each rank has rows 1 and 2 of three, so that its tensor starts at an offset.
        let row = |rank: usize, index: usize| vec![(10 * rank + index) as u8; row_bytes];
        let stored = [row(rank, 0), row(rank, 1), row(rank, 2)].concat();
        let own =
            Tensor::from_raw_buffer(&stored, dtype, &[3, 8], group.device())?.narrow(0, 1, 2)?;
        let check = |result: Tensor, rows: &[Vec<u8>]| {
            assert_eq!((result.dtype(), result.dims()), (dtype, &[rows.len(), 8][..]));
            assert_eq!(bytes_of(&result).unwrap(), rows.concat(), "{dtype:?}");
        };
        check(group.broadcast(&own, 1)?, &[row(1, 1), row(1, 2)]);
        check(
            group.start().all_gather(&own, 0)?.wait()?,
            &[row(0, 1), row(0, 2), row(1, 1), row(1, 2)],
        );
        check(group.all_to_all(&own)?, &[row(0, 1 + rank), row(1, 1 + rank)]);
        check(
            group.all_gather_uneven(&own.narrow(0, 0, 1 + rank)?, 0, &[1, 2])?,
            &[row(0, 1), row(1, 1), row(1, 2)],
        );
        if row_bytes >= 8 && dtype != DType::F8E8M0 {
            let columns = group.all_gather(&own.t()?, 1)?.to_device(&Device::Cpu)?;
            check(columns.t()?.contiguous()?, &[row(0, 1), row(0, 2), row(1, 1), row(1, 2)]);
        }
        link.send(&own)?;
        check(link.recv((2, 8), dtype)?, &[row(1 - rank, 1), row(1 - rank, 2)]);
    }
    Ok(group.group().destroy()?)
}

fn small_types_are_reduced_or_refused(group: &TensorGroup) -> Result<()> {
    let device = group.device();
    let bytes = |dtype, shape: &[usize]| Tensor::from_raw_buffer(&[0x38; 4], dtype, shape, device);
    // In this format 0x38 is 1, and 0x40 is 2.
    assert_eq!(bytes_of(&group.all_reduce(&bytes(DType::F8E4M3, &[4])?, Sum)?)?, [0x40; 4]);

    let refused = |result: Result<Tensor>, text| {
        assert_error(group_result(result), InvalidArgument, text);
    };
    let packed = bytes(DType::F4, &[2, 4])?;
    refused(group.all_reduce(&packed, Sum), "can be moved, but not reduced");
    refused(group.all_gather(&packed, 1), "only along its first dimension");
    refused(group.all_gather(&packed.t()?, 0), "must be contiguous");
    refused(group.broadcast(&bytes(DType::F4, &[7])?, 0), "whole bytes");
    refused(group.all_gather(&bytes(DType::F4, &[100])?, 0), "fewer bytes than its shape");
    Ok(group.group().destroy()?)
}
