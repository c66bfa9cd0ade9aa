//! Vectorised reductions on host memory, for any host backend to use.
//!
//! The result depends only on the operands and their order. The processor, the length and the
//! position in the buffer make no difference:
//!
//! - Operands are combined from first to last. Floats narrower than `f32` accumulate in `f32` and round
//!   once. An 8-bit result beyond the range of its type becomes the largest finite value.
//! - Any NaN result is the one quiet NaN of its type.
//! - `Min` and `Max` give NaN if any operand is NaN, and order -0 before +0.

mod arithmetic;
mod kernel;
mod scale;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use self::arithmetic::{And, Avg, Integer, Max, Min, Or, Prod, Stored, Sum, Xor};
use self::kernel::{Isa, Kernel};
pub(crate) use self::scale::scale;
use crate::{DType, Error, ReduceOp, Result};

/// A reduction over one element type, using the widest vectors that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Reducer(Kernel);

impl Reducer {
    /// Picks the code for `op` on `dtype`. This takes a few nanoseconds.
    ///
    /// For [`ReduceOp::PreMulSum`] it only sums, since each rank has to scale its own operand.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp) -> Result<Self> {
        Self::for_isa(dtype, op, Isa::best())
    }

    fn for_isa(dtype: DType, op: ReduceOp, isa: Isa) -> Result<Self> {
        // The bitwise reductions ignore the sign, so both signs share their kernels.
        let kernel = match dtype {
            _ if !op.supports(dtype) => None,
            DType::Bool => pick_integer::<u8, u8>(op.on_bool_bytes(), isa),
            DType::I8 => pick_integer::<i8, u8>(op, isa),
            DType::U8 => pick_integer::<u8, u8>(op, isa),
            DType::I16 => pick_integer::<i16, u16>(op, isa),
            DType::U16 => pick_integer::<u16, u16>(op, isa),
            DType::I32 => pick_integer::<i32, u32>(op, isa),
            DType::U32 => pick_integer::<u32, u32>(op, isa),
            DType::I64 => pick_integer::<i64, u64>(op, isa),
            DType::U64 => pick_integer::<u64, u64>(op, isa),
            DType::F8E4M3 => pick::<F8E4M3>(op, isa),
            DType::F8E5M2 => pick::<F8E5M2>(op, isa),
            DType::F16 => pick::<f16>(op, isa),
            DType::BF16 => pick::<bf16>(op, isa),
            DType::F32 => pick::<f32>(op, isa),
            DType::F64 => pick::<f64>(op, isa),
        };
        kernel.map(Self).ok_or_else(|| Error::unsupported(format_args!("{op} of {dtype}")))
    }

    /// Combines `len` elements of all `sources`, and writes the result to each of `targets`.
    ///
    /// # Safety
    /// Each pointer is valid for `len` elements that no other thread touches meanwhile, except to
    /// read a source. A target is either equal to a source or disjoint from it.
    #[inline]
    pub unsafe fn run(self, sources: &[*const u8], targets: &[*mut u8], len: usize) {
        // SAFETY: the caller promises that the pointers are valid for `len` elements. The kernel was
        // picked for an `Isa` that this processor has.
        unsafe { (self.0)(sources, targets, len) }
    }
}

fn pick<T: Stored>(op: ReduceOp, isa: Isa) -> Option<Kernel> {
    match op {
        ReduceOp::Sum | ReduceOp::PreMulSum => Some(isa.kernel::<T, Sum>()),
        ReduceOp::Prod => Some(isa.kernel::<T, Prod>()),
        ReduceOp::Min => Some(isa.kernel::<T, Min>()),
        ReduceOp::Max => Some(isa.kernel::<T, Max>()),
        ReduceOp::Avg if T::DTYPE.is_float() => Some(isa.kernel::<T, Avg>()),
        _ => None,
    }
}

fn pick_integer<T: Stored, Unsigned: Stored<Wide: Integer>>(
    op: ReduceOp,
    isa: Isa,
) -> Option<Kernel> {
    match op {
        ReduceOp::BitAnd => Some(isa.kernel::<Unsigned, And>()),
        ReduceOp::BitOr => Some(isa.kernel::<Unsigned, Or>()),
        ReduceOp::BitXor => Some(isa.kernel::<Unsigned, Xor>()),
        _ => pick::<T>(op, isa),
    }
}

#[cfg(test)]
mod tests;
