//! The arithmetic of one element, without branches so that it vectorises.

use std::ops::{BitAnd, BitOr, BitXor};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::Element;

/// A type in which the arithmetic is done.
pub(super) trait Number: Copy {
    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn min(self, other: Self) -> Self;
    fn max(self, other: Self) -> Self;
    fn div(self, count: usize) -> Self;
    /// Replaces any NaN with one fixed quiet NaN. Otherwise the result's bits would depend on an
    /// instruction's operand order, which the compiler picks.
    fn canonical(self) -> Self;
}

/// A type that also has the bitwise reductions.
pub(super) trait Integer:
    Number + BitAnd<Output = Self> + BitOr<Output = Self> + BitXor<Output = Self>
{
}

/// An element type as it is stored in a buffer.
pub(super) trait Stored: Element {
    /// The type in which it is accumulated: `f32` for the narrower floats, and otherwise itself.
    type Wide: Number;

    /// Converts a block of elements to the accumulator's type.
    ///
    /// # Safety
    /// `F16C` is true only if the processor has those instructions.
    unsafe fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [Self::Wide; N];

    /// Converts a block of accumulators back, rounding to nearest.
    ///
    /// # Safety
    /// `F16C` is true only if the processor has those instructions.
    unsafe fn narrow<const N: usize, const F16C: bool>(block: [Self::Wide; N]) -> [Self; N];
}

/// Stands in for `array::map`, which is not always inlined. A call would spill the block from the
/// vector registers.
#[inline(always)]
fn map<A: Copy, B: Copy, const N: usize>(from: [A; N], f: impl Fn(A) -> B) -> [B; N] {
    let mut to = [f(from[0]); N];
    for index in 0..N {
        to[index] = f(from[index]);
    }
    to
}

macro_rules! integers {
    ($($ty:ty)*) => {$(
        impl Integer for $ty {}
        impl Number for $ty {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn min(self, other: Self) -> Self { Ord::min(self, other) }
            #[inline(always)]
            fn max(self, other: Self) -> Self { Ord::max(self, other) }
            #[inline(always)]
            fn div(self, count: usize) -> Self { (self as i128 / count as i128) as Self }
            #[inline(always)]
            fn canonical(self) -> Self { self }
        }
    )*};
}

macro_rules! floats {
    ($($ty:ty: $nan:literal),*) => {$(
        impl Number for $ty {
            #[inline(always)]
            fn add(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn mul(self, other: Self) -> Self { self * other }
            // `first` and `second` differ only for zeros of opposite sign and for NaNs. The OR of
            // their bits is then -0 or a NaN, which is the result that we want.
            #[inline(always)]
            fn min(self, other: Self) -> Self {
                let first = if self < other { self } else { other };
                let second = if other < self { other } else { self };
                Self::from_bits(first.to_bits() | second.to_bits())
            }
            #[inline(always)]
            fn max(self, other: Self) -> Self { -Number::min(-self, -other) }
            #[inline(always)]
            fn div(self, count: usize) -> Self { self / count as Self }
            #[inline(always)]
            fn canonical(self) -> Self {
                Self::from_bits(if self.is_nan() { $nan } else { self.to_bits() })
            }
        }
    )*};
}

macro_rules! computed_as_stored {
    ($($ty:ty)*) => {$(
        impl Stored for $ty {
            type Wide = Self;
            #[inline(always)]
            unsafe fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [Self; N] { block }
            #[inline(always)]
            unsafe fn narrow<const N: usize, const F16C: bool>(block: [Self; N]) -> [Self; N] { block }
        }
    )*};
}

integers!(i8 u8 i16 u16 i32 u32 i64 u64);
floats!(f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);
computed_as_stored!(i8 u8 i16 u16 i32 u32 i64 u64 f32 f64);

/// A result beyond the type's range becomes its largest finite value, as in NCCL.
macro_rules! eight_bit_floats {
    ($($ty:ty)*) => {$(
        impl Stored for $ty {
            type Wide = f32;

            #[inline(always)]
            unsafe fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [f32; N] {
                static VALUES: [f32; 256] = {
                    let mut values = [0.0; 256];
                    let mut bits = 0;
                    while bits < values.len() {
                        values[bits] = <$ty>::from_bits(bits as u8).to_f32();
                        bits += 1;
                    }
                    values
                };
                map(block, |x| VALUES[usize::from(x.to_bits())])
            }

            // The conversion has branches and cannot be vectorised, so inlining would only add code.
            #[inline(never)]
            unsafe fn narrow<const N: usize, const F16C: bool>(block: [f32; N]) -> [Self; N] {
                block.map(Self::from_f32)
            }
        }
    )*};
}

eight_bit_floats!(F8E4M3 F8E5M2);

impl Stored for bf16 {
    type Wide = f32;

    #[inline(always)]
    unsafe fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [f32; N] {
        map(block, |x| f32::from_bits(u32::from(x.to_bits()) << 16))
    }

    /// Rounds to nearest, ties to even. The canonical NaN needs no special case.
    #[inline(always)]
    unsafe fn narrow<const N: usize, const F16C: bool>(block: [f32; N]) -> [Self; N] {
        map(block, |x| {
            let bits = x.to_bits();
            Self::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
        })
    }
}

impl Stored for f16 {
    type Wide = f32;

    #[inline(always)]
    unsafe fn widen<const N: usize, const F16C: bool>(block: [Self; N]) -> [f32; N] {
        #[cfg(target_arch = "x86_64")]
        if F16C && N.is_multiple_of(8) {
            let mut wide = [0.0; N];
            for (to, from) in wide.as_chunks_mut::<8>().0.iter_mut().zip(block.as_chunks::<8>().0) {
                // SAFETY: `F16C` is true here, so the caller promises that the processor has it.
                let vector = unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*from)) };
                *to = bytemuck::cast(vector);
            }
            return wide;
        }
        map(block, Self::to_f32_const)
    }

    #[inline(always)]
    unsafe fn narrow<const N: usize, const F16C: bool>(block: [f32; N]) -> [Self; N] {
        #[cfg(target_arch = "x86_64")]
        if F16C && N.is_multiple_of(8) {
            use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT as NEAREST, _mm256_cvtps_ph};
            let mut half = [Self::ZERO; N];
            for (to, from) in half.as_chunks_mut::<8>().0.iter_mut().zip(block.as_chunks::<8>().0) {
                // SAFETY: `F16C` is true here, so the caller promises that the processor has it.
                *to = bytemuck::cast(unsafe { _mm256_cvtps_ph::<NEAREST>(bytemuck::cast(*from)) });
            }
            return half;
        }
        map(block, Self::from_f32_const)
    }
}

/// A [`ReduceOp`](crate::ReduceOp) on `W` as a type, so that each kernel is compiled for one reduction.
pub(super) trait Operator<W> {
    /// Combines the running total with the next operand.
    fn combine(total: W, next: W) -> W;

    /// Turns the total of `count` operands into the result.
    #[inline(always)]
    fn finish(total: W, _count: usize) -> W {
        total
    }
}

macro_rules! operators {
    ($bound:ident: $($name:ident $method:ident),*) => {$(
        pub(super) struct $name;

        impl<W: $bound> Operator<W> for $name {
            #[inline(always)]
            fn combine(total: W, next: W) -> W { total.$method(next) }
        }
    )*};
}

operators!(Number: Sum add, Prod mul, Min min, Max max);
operators!(Integer: And bitand, Or bitor, Xor bitxor);

pub(super) struct Avg;

impl<W: Number> Operator<W> for Avg {
    #[inline(always)]
    fn combine(total: W, next: W) -> W {
        total.add(next)
    }

    #[inline(always)]
    fn finish(total: W, count: usize) -> W {
        total.div(count)
    }
}
