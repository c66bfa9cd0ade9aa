//! The hooks that all-reduce a 16-bit copy of the gradients.

use rankwise::{Chain, CommBackend, DType, Device, DeviceBuffer, ProcessGroup, ReduceOp, Result};

use super::comm_hook::CommHook;
use crate::bucket::Bucket;
use crate::math;

/// Sends half the bytes, as `f16`: 11 bits of precision, and values above 65504 become infinite.
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias = "fp16_compress_hook")]
pub struct F16;

impl<B: CommBackend> CommHook<B> for F16 {
    fn run(&mut self, group: &ProcessGroup<B>, bucket: Bucket) -> Result<Chain<Bucket>> {
        average_as(DType::F16, group, bucket)
    }
}

/// Sends half the bytes, as `bf16`: 8 bits of precision, and the range of `f32`.
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias = "bf16_compress_hook")]
pub struct BF16;

impl<B: CommBackend> CommHook<B> for BF16 {
    fn run(&mut self, group: &ProcessGroup<B>, bucket: Bucket) -> Result<Chain<Bucket>> {
        average_as(DType::BF16, group, bucket)
    }
}

fn average_as<B: CommBackend>(
    dtype: DType,
    group: &ProcessGroup<B>,
    mut bucket: Bucket,
) -> Result<Chain<Bucket>> {
    let compressed = compress(group.device(), &mut bucket, dtype)?;
    let work = group.start().all_reduce(compressed, ReduceOp::Avg)?;
    Ok(work.then(|compressed, device| decompress(device, bucket, compressed)).into())
}

/// Converts the gradients to `dtype`, in the buffer that the last step used if there is one.
fn compress(device: &Device, bucket: &mut Bucket, dtype: DType) -> Result<DeviceBuffer> {
    let mut compressed = match bucket.take_hook_state::<DeviceBuffer>() {
        // The type can differ, since an application's hook may switch between `F16` and `BF16`.
        Some(kept) if kept.dtype() == dtype => kept,
        _ => DeviceBuffer::zeroed(device, dtype, bucket.values.len())?,
    };
    math::convert(device, &mut compressed, &bucket.values)?;
    Ok(compressed)
}

/// Converts the average back into the bucket, which keeps `compressed` for the next step.
fn decompress(device: &Device, mut bucket: Bucket, compressed: DeviceBuffer) -> Result<Bucket> {
    math::convert(device, &mut bucket.values, &compressed)?;
    Ok(bucket.with_hook_state(compressed))
}
