//! Vectorised reductions on host memory, for any host backend to use.
//!
//! The result depends only on the operands and their order. The processor, the length and the
//! position in the buffer make no difference:
//!
//! - Operands are combined from first to last. `f16` and `bf16` accumulate in `f32` and round once.
//! - Any NaN result is the one quiet NaN of its type.
//! - `Min` and `Max` give NaN if any operand is NaN, and order -0 before +0.

mod arithmetic;
mod kernel;

use half::{bf16, f16};

use self::arithmetic::{Avg, Max, Min, Prod, Stored, Sum};
use self::kernel::{Isa, Kernel};
use crate::{DType, Error, ReduceOp, Result};

/// A reduction over one element type, using the widest vectors that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Reducer(Kernel);

impl Reducer {
    /// Picks the code for `op` on `dtype`. This takes a few nanoseconds.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp) -> Result<Self> {
        Self::for_isa(dtype, op, Isa::best())
    }

    fn for_isa(dtype: DType, op: ReduceOp, isa: Isa) -> Result<Self> {
        fn pick<T: Stored>(op: ReduceOp, isa: Isa) -> Option<Kernel> {
            match op {
                ReduceOp::Sum => Some(isa.kernel::<T, Sum>()),
                ReduceOp::Prod => Some(isa.kernel::<T, Prod>()),
                ReduceOp::Min => Some(isa.kernel::<T, Min>()),
                ReduceOp::Max => Some(isa.kernel::<T, Max>()),
                ReduceOp::Avg if T::DTYPE.is_float() => Some(isa.kernel::<T, Avg>()),
                ReduceOp::Avg => None,
            }
        }
        let kernel = match dtype {
            DType::I8 => pick::<i8>(op, isa),
            DType::U8 => pick::<u8>(op, isa),
            DType::I32 => pick::<i32>(op, isa),
            DType::U32 => pick::<u32>(op, isa),
            DType::I64 => pick::<i64>(op, isa),
            DType::U64 => pick::<u64>(op, isa),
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

#[cfg(test)]
mod tests;
