//! Test data that varies by rank and index, and what reducing it must give.
//!
//! Floating-point operands are chosen so that every partial sum and product is exact. So the order
//! in which a backend combines them does not matter, and only an average needs a tolerance, unless the
//! backend is lossy.

use rankwise::{DType, F8E4M3, F8E5M2, ReduceOp, bf16, f16};

/// The data repeats after this many elements. It is prime, so no chunk size is a multiple of it.
const PERIOD: usize = 8191;

/// For a lossy backend, sums have at most this many bits, so that it can send them as `f16`.
const LOSSY_SUM_BITS: i32 = 15;

/// The largest factor of a floating-point product.
const MAX_FACTOR: f64 = 3.0;

/// A pseudo-random number that depends only on `words`, so every rank can compute any rank's data.
pub fn hash(words: &[usize]) -> u64 {
    words.iter().fold(0x243f_6a88_85a3_08d3, |state: u64, &word| {
        let state = (state ^ word as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let state = (state ^ state >> 31).wrapping_mul(0x94d0_49bb_1331_11eb);
        state ^ state >> 29
    })
}

/// The factor of `rank` in a pre-multiplied sum. Halving is exact, and the signs tell the ranks apart.
pub fn premul_factor(rank: usize) -> f64 {
    if rank.is_multiple_of(2) { 0.5 } else { -0.5 }
}

/// Whose data a segment of a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The input of this rank.
    Rank(usize),
    /// The reduction of all ranks' inputs.
    Reduced,
    /// What an output holds before the operation.
    Filler,
}

/// A contiguous range of a buffer, which holds `len` elements of `source`, from its index `start`.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub source: Source,
    pub start: usize,
    pub len: usize,
}

/// Generates the elements of each [`Source`].
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub dtype: DType,
    /// This is `None` if the operation only moves data, which can then have any bits.
    pub reduction: Option<ReduceOp>,
    pub ranks: usize,
    pub seed: usize,
    /// The error that a floating-point reduction may have, as `Suite::tolerance` defines it.
    pub tolerance: f64,
}

impl Pattern {
    /// The contents of a buffer that consists of `segments`.
    pub fn bytes(&self, segments: &[Segment]) -> Vec<u8> {
        let size = self.dtype.size();
        let mut bytes = Vec::new();
        for &Segment { source, start, len } in segments {
            let begin = bytes.len();
            let end = begin + len * size;
            // Only the first period is computed, and the rest is copied from it.
            for index in start..start + len.min(PERIOD) {
                bytes.extend(&self.element(source, index % PERIOD).to_le_bytes()[..size]);
            }
            while bytes.len() < end {
                bytes.extend_from_within(begin..begin + (end - bytes.len()).min(PERIOD * size));
            }
        }
        bytes
    }

    /// The indices at which `actual` is not what `segments` describe.
    pub fn differences(&self, segments: &[Segment], actual: &[u8]) -> Vec<usize> {
        let expected = self.bytes(segments);
        if expected == actual {
            return Vec::new();
        }
        let size = self.dtype.size();
        let sources =
            segments.iter().flat_map(|segment| std::iter::repeat_n(segment.source, segment.len));
        let elements = expected.chunks(size).zip(actual.chunks(size));
        let mut indices = Vec::new();
        for (index, ((expected, actual), source)) in elements.zip(sources).enumerate() {
            if !self.is_acceptable(source, expected, actual) {
                indices.push(index);
            }
        }
        indices
    }

    /// Only a floating-point reduction may differ from the expected bits, and only within tolerance.
    fn is_acceptable(&self, source: Source, expected: &[u8], actual: &[u8]) -> bool {
        if expected == actual {
            return true;
        }
        if source != Source::Reduced || !self.dtype.is_float() {
            return false;
        }
        let expected = self.decode(expected);
        (expected - self.decode(actual)).abs() <= self.rounding_error() + self.lossy_error(expected)
    }

    /// Formats the element of `bytes` at `index`. Integers are in hexadecimal, where a stray byte
    /// stands out.
    pub fn format_element(&self, bytes: &[u8], index: usize) -> String {
        let element = &bytes[index * self.dtype.size()..][..self.dtype.size()];
        if self.dtype.is_float() {
            format!("{:?}", self.decode(element))
        } else {
            format!("{:#x}", bits(element))
        }
    }

    /// The bits of one element, in the low bytes of the result.
    fn element(&self, source: Source, index: usize) -> u64 {
        let is_float = self.dtype.is_float();
        match source {
            Source::Filler => hash(&[self.seed, usize::MAX, index]),
            Source::Rank(rank) if is_float && self.reduction.is_some() => {
                self.encode(self.float(rank, index))
            }
            Source::Rank(rank) => self.integer(rank, index) as u64,
            Source::Reduced if is_float => self.encode(self.reduce_floats(index)),
            // The truncation makes sums and products wrap, as they do in the element's own type.
            Source::Reduced => self.reduce_integers(index) as u64,
        }
    }

    fn reduce_floats(&self, index: usize) -> f64 {
        let operands = (0..self.ranks).map(|rank| self.float(rank, index));
        match self.reduction {
            Some(ReduceOp::Prod) => operands.product(),
            Some(ReduceOp::Min) => operands.fold(f64::INFINITY, f64::min),
            Some(ReduceOp::Max) => operands.fold(f64::NEG_INFINITY, f64::max),
            Some(ReduceOp::Avg) => operands.sum::<f64>() / self.ranks as f64,
            Some(ReduceOp::PreMulSum) => {
                operands.enumerate().map(|(rank, operand)| premul_factor(rank) * operand).sum()
            }
            _ => operands.sum(),
        }
    }

    fn reduce_integers(&self, index: usize) -> i128 {
        let operands = (0..self.ranks).map(|rank| self.integer(rank, index));
        match self.reduction {
            Some(ReduceOp::Prod) => operands.fold(1, i128::wrapping_mul),
            Some(ReduceOp::Min) => operands.fold(i128::MAX, i128::min),
            Some(ReduceOp::Max) => operands.fold(i128::MIN, i128::max),
            Some(ReduceOp::BitAnd) => operands.fold(-1, |bits, operand| bits & operand),
            Some(ReduceOp::BitOr) => operands.fold(0, |bits, operand| bits | operand),
            Some(ReduceOp::BitXor) => operands.fold(0, |bits, operand| bits ^ operand),
            _ if self.dtype == DType::Bool => operands.sum::<i128>().min(1),
            _ => operands.sum(),
        }
    }

    /// An integer operand from anywhere in the type's range. The factors of a product are odd, since
    /// even ones would soon make it wrap to zero.
    fn integer(&self, rank: usize, index: usize) -> i128 {
        let unused = 64 - 8 * self.dtype.size() as u32;
        let bits = hash(&[self.seed, rank, index]);
        let value = match self.dtype {
            DType::Bool => return i128::from(bits & 1),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => i128::from(bits as i64 >> unused),
            _ => i128::from(bits >> unused),
        };
        value | i128::from(self.reduction == Some(ReduceOp::Prod))
    }

    /// A floating-point operand. Most factors of a product are powers of two, and those of the later
    /// ranks are 1, so that the product is exact and in range even for the narrow types.
    fn float(&self, rank: usize, index: usize) -> f64 {
        let bits = hash(&[self.seed, rank, index]);
        let is_narrowest = self.dtype.size() == 1;
        let ranks_with_any_factor = if is_narrowest { 1 } else { 4 };
        let ranks_with_powers = if is_narrowest { 5 } else { 10 };
        let magnitude = match self.reduction {
            Some(ReduceOp::Prod) if rank < ranks_with_any_factor => {
                [0.5, 1.0, 2.0, MAX_FACTOR][(bits >> 1) as usize % 4]
            }
            Some(ReduceOp::Prod) if rank < ranks_with_powers => {
                [0.5, 1.0, 2.0][(bits >> 1) as usize % 3]
            }
            Some(ReduceOp::Prod) => 1.0,
            // In a larger job even a sum of ones could be inexact.
            _ if rank as u64 >= 1 << self.significand_bits() => 0.0,
            _ => (1 + (bits >> 1) % self.max_magnitude()) as f64,
        };
        if bits & 1 == 0 { magnitude } else { -magnitude }
    }

    fn significand_bits(&self) -> i32 {
        match self.dtype {
            DType::F8E5M2 => 3,
            DType::F8E4M3 => 4,
            DType::BF16 => 8,
            DType::F16 => 11,
            DType::F32 => 24,
            _ => 53,
        }
    }

    /// The largest whole operand for which a sum over all ranks is still exact.
    fn max_magnitude(&self) -> u64 {
        let mut bits = self.significand_bits();
        if self.tolerance > 0.0 {
            bits = bits.min(LOSSY_SUM_BITS);
        }
        ((1 << bits) / self.ranks as u64).max(1)
    }

    /// The error that the tolerance allows. It is not relative to `expected` alone, because operands
    /// that cancel keep their own errors.
    fn lossy_error(&self, expected: f64) -> f64 {
        let largest_operand = match self.reduction {
            Some(ReduceOp::Prod) => MAX_FACTOR,
            _ => self.max_magnitude() as f64,
        };
        self.tolerance * expected.abs().max(largest_operand)
    }

    /// The error that any backend is allowed. It may compute an average by scaling each operand before
    /// the sum, which rounds at every step.
    fn rounding_error(&self) -> f64 {
        if self.reduction != Some(ReduceOp::Avg) {
            return 0.0;
        }
        (self.ranks + 2) as f64
            * self.max_magnitude() as f64
            * 0.5_f64.powi(self.significand_bits())
    }

    fn encode(&self, value: f64) -> u64 {
        match self.dtype {
            DType::F8E4M3 => F8E4M3::from_f64(value).to_bits().into(),
            DType::F8E5M2 => F8E5M2::from_f64(value).to_bits().into(),
            DType::BF16 => bf16::from_f64(value).to_bits().into(),
            DType::F16 => f16::from_f64(value).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    fn decode(&self, bytes: &[u8]) -> f64 {
        let bits = bits(bytes);
        match self.dtype {
            DType::F8E4M3 => F8E4M3::from_bits(bits as u8).to_f64(),
            DType::F8E5M2 => F8E5M2::from_bits(bits as u8).to_f64(),
            DType::BF16 => bf16::from_bits(bits as u16).into(),
            DType::F16 => f16::from_bits(bits as u16).into(),
            DType::F32 => f32::from_bits(bits as u32).into(),
            _ => f64::from_bits(bits),
        }
    }
}

/// Reads a little-endian element of up to 8 bytes.
fn bits(element: &[u8]) -> u64 {
    element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}
