//! The multiplication of a pre-multiplied sum.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::Reducer;
use crate::{DType, Error, RawBuffer, ReduceOp, Result};

/// How many elements are multiplied at a time. That many copies of the factor fit the first-level cache.
const BLOCK_LEN: usize = 512;

/// Writes `input` times `factor` to `output`. The factor is first rounded to the buffers' type.
///
/// # Safety
/// Both buffers are valid host memory of one type and length, are equal or disjoint, and are used by
/// nothing else.
pub(crate) unsafe fn scale(input: RawBuffer, output: RawBuffer, factor: f64) -> Result<()> {
    let multiply = Reducer::new(input.dtype(), ReduceOp::Prod)?;
    let factor = input.dtype().encode_float(factor)?;
    let factors = factor[..input.dtype().size()].repeat(BLOCK_LEN.min(input.len()));
    for start in (0..input.len()).step_by(BLOCK_LEN) {
        let from = input.slice(start..start + BLOCK_LEN);
        let to = output.slice(start..start + BLOCK_LEN);
        // SAFETY: the caller vouches for both buffers, and `factors` is at least as long as a block.
        unsafe { multiply.run(&[from.ptr(), factors.as_ptr()], &[to.ptr()], from.len()) };
    }
    Ok(())
}

impl DType {
    /// Rounds `value` to this floating-point type. The element is in the first bytes of the result.
    pub fn encode_float(self, value: f64) -> Result<[u8; 8]> {
        let mut bytes = [0; 8];
        let mut put = |element: &[u8]| bytes[..element.len()].copy_from_slice(element);
        match self {
            Self::F8E4M3 => put(&[F8E4M3::from_f64(value).to_bits()]),
            Self::F8E5M2 => put(&[F8E5M2::from_f64(value).to_bits()]),
            Self::F16 => put(&f16::from_f64(value).to_ne_bytes()),
            Self::BF16 => put(&bf16::from_f64(value).to_ne_bytes()),
            Self::F32 => put(&(value as f32).to_ne_bytes()),
            Self::F64 => put(&value.to_ne_bytes()),
            _ => return Err(Error::unsupported(format_args!("a factor of {self}"))),
        }
        Ok(bytes)
    }
}
