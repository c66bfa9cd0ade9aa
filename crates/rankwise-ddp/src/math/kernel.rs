//! What each kernel computes. `host.rs` and `kernels.cu` both implement all of them.

use rankwise::RawBuffer;

/// A kernel with its arguments, apart from the buffer `to` that it writes.
///
/// All buffers hold `f32` unless the variant says otherwise, and none that is read overlaps `to`.
#[derive(Clone, Copy)]
pub(super) enum KernelCall {
    /// `to = keep * to + add * from`, where `from` is as long as `to`. A term whose factor is 0 is not
    /// read, so a NaN in it does not reach the result.
    Blend { keep: f32, add: f32, from: RawBuffer },
    /// Replaces infinities and NaNs with 0.
    ZeroNonFinite,
    /// `to = from`, where `to` holds `f16` or `bf16` and is as long as `from`.
    Narrow { from: RawBuffer },
    /// `to = from`, or `to += from` if `adds` is set, where `from` holds `f16` or `bf16` and is as long as `to`.
    Widen { from: RawBuffer, adds: bool },
    /// `to = left × right`, with the sizes in `shape`.
    Matmul { left: RawBuffer, right: RawBuffer, shape: MatmulShape },
    /// Makes the rows of `to` orthonormal, with two passes of Gram-Schmidt. A row that comes out as zero
    /// is replaced with [`noise`], since power iteration would otherwise keep it at zero forever.
    Orthonormalize { row_len: usize },
}

/// The product of a `rows` by `inner` matrix and an `inner` by `columns` one. The result is row-major.
///
/// Its layout is that of `Product` in `kernels.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MatmulShape {
    pub(super) rows: usize,
    pub(super) inner: usize,
    pub(super) columns: usize,
    pub(super) left: Strides,
    pub(super) right: Strides,
}

/// The distances, in elements, from an entry of a matrix to the next row and to the next column.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Strides {
    pub row: usize,
    pub column: usize,
}

impl Strides {
    pub fn row_major(columns: usize) -> Self {
        Self { row: columns, column: 1 }
    }

    fn column_major(rows: usize) -> Self {
        Self { row: 1, column: rows }
    }
}

impl MatmulShape {
    /// The shape for two row-major operands.
    pub fn new(rows: usize, inner: usize, columns: usize) -> Self {
        let left = Strides::row_major(inner);
        let right = Strides::row_major(columns);
        Self { rows, inner, columns, left, right }
    }

    /// Says that the left buffer holds the transpose of the left operand.
    pub fn with_left_transposed(self) -> Self {
        Self { left: Strides::column_major(self.rows), ..self }
    }

    /// Says that the right buffer holds the transpose of the right operand.
    pub fn with_right_transposed(self) -> Self {
        Self { right: Strides::column_major(self.inner), ..self }
    }
}

/// A pseudo-random number between -1 and 1, which is the same on all ranks and devices.
pub(crate) fn noise(index: usize) -> f32 {
    let hash = (index as u32).wrapping_add(1).wrapping_mul(0x9e37_79b9);
    let hash = (hash ^ (hash >> 15)).wrapping_mul(0x85eb_ca6b);
    // An `f32` holds the upper 24 bits exactly.
    (hash >> 8) as f32 / (1 << 23) as f32 - 1.0
}
