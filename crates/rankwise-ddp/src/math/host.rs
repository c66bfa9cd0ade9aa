//! The kernels on the host.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use rankwise::{DType, RawBuffer, bf16, f16};

use super::kernel::{KernelCall, MatmulShape, Strides, noise};

/// A row with a smaller norm than this counts as zero. `kernels.cu` has the same value.
const MIN_NORM: f32 = 1e-18;

/// # Safety
/// All the buffers are host memory that nothing else touches meanwhile, except to read a source. They
/// have the types, the lengths and the lack of overlap that [`KernelCall`] describes.
pub(super) unsafe fn run(to: RawBuffer, call: KernelCall) {
    // SAFETY: `to` is host memory that nothing else touches, and no source that is read overlaps it.
    let target = unsafe { to.as_bytes_mut() };
    // SAFETY: a source is host memory that nothing writes meanwhile. The only one that may overlap `to`
    // is that of a blend with `add` at 0, which the arms below never read.
    let read = |source: RawBuffer| unsafe { source.as_bytes() };
    match call {
        KernelCall::Blend { keep: 0.0, add: 0.0, .. } => target.fill(0),
        KernelCall::Blend { keep, add: 0.0, .. } => scale(cast_slice_mut(target), keep),
        KernelCall::Blend { keep, add, from } => {
            blend(cast_slice_mut(target), keep, add, cast_slice(read(from)))
        }
        KernelCall::ZeroNonFinite => zero_non_finite(cast_slice_mut(target)),
        KernelCall::Narrow { from } => narrow(target, to.dtype(), cast_slice(read(from))),
        KernelCall::Widen { from, adds: false } => {
            widen(cast_slice_mut(target), read(from), from.dtype())
        }
        KernelCall::Widen { from, adds: true } => {
            add_widened(cast_slice_mut(target), read(from), from.dtype())
        }
        KernelCall::Matmul { left, right, shape } => {
            matmul(cast_slice_mut(target), cast_slice(read(left)), cast_slice(read(right)), shape)
        }
        KernelCall::Orthonormalize { row_len } => orthonormalize(cast_slice_mut(target), row_len),
    }
}

fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// `to = keep * to + add * from`.
fn blend(to: &mut [f32], keep: f32, add: f32, from: &[f32]) {
    if keep == 0.0 {
        for (to, from) in to.iter_mut().zip(from) {
            *to = add * from;
        }
    } else {
        for (to, from) in to.iter_mut().zip(from) {
            *to = keep * *to + add * from;
        }
    }
}

fn zero_non_finite(values: &mut [f32]) {
    for value in values {
        // The store is unconditional, so that the loop can be vectorised.
        *value = if value.is_finite() { *value } else { 0.0 };
    }
}

/// `dtype` is `f16` or `bf16`.
fn narrow(to: &mut [u8], dtype: DType, from: &[f32]) {
    match dtype {
        DType::F16 => cast_slice_mut::<_, f16>(to).convert_from_f32_slice(from),
        _ => cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(from),
    }
}

/// `dtype` is `f16` or `bf16`.
fn widen(to: &mut [f32], from: &[u8], dtype: DType) {
    match dtype {
        DType::F16 => cast_slice::<_, f16>(from).convert_to_f32_slice(to),
        _ => cast_slice::<_, bf16>(from).convert_to_f32_slice(to),
    }
}

/// It converts a piece at a time, since `half` vectorises only the conversion of slices.
fn add_widened(to: &mut [f32], from: &[u8], dtype: DType) {
    const PIECE_LEN: usize = 1024;
    let mut piece = [0.0; PIECE_LEN];
    for (to, from) in to.chunks_mut(PIECE_LEN).zip(from.chunks(PIECE_LEN * size_of::<f16>())) {
        let piece = &mut piece[..to.len()];
        widen(piece, from, dtype);
        blend(to, 1.0, 1.0, piece);
    }
}

/// The dot product. It keeps several partial sums, which the compiler can hold in vector registers.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 8;
    let (a_chunks, a_rest) = a.as_chunks::<LANES>();
    let (b_chunks, b_rest) = b.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    let rest_products = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    sums.into_iter().chain(rest_products).sum()
}

/// Computes one row of the result at a time, and always reads `right` in the order of its memory.
fn matmul(to: &mut [f32], left: &[f32], right: &[f32], shape: MatmulShape) {
    let mut left_row = vec![0.0; shape.inner];
    for (row, to_row) in to.chunks_exact_mut(shape.columns).enumerate() {
        for (column, value) in left_row.iter_mut().enumerate() {
            *value = left[row * shape.left.row + column * shape.left.column];
        }
        if shape.right == Strides::row_major(shape.columns) {
            to_row.fill(0.0);
            for (&weight, right_row) in left_row.iter().zip(right.chunks_exact(shape.columns)) {
                blend(to_row, 1.0, weight, right_row);
            }
        } else {
            for (value, right_column) in to_row.iter_mut().zip(right.chunks_exact(shape.inner)) {
                *value = dot(&left_row, right_column);
            }
        }
    }
}

fn orthonormalize(matrix: &mut [f32], row_len: usize) {
    for row_index in 0..matrix.len() / row_len {
        let start = row_index * row_len;
        let (earlier_rows, rest) = matrix.split_at_mut(start);
        let row = &mut rest[..row_len];
        // The second pass removes the rounding errors of the first, or orthonormalises its noise.
        for is_last_pass in [false, true] {
            for earlier_row in earlier_rows.chunks_exact(row_len) {
                let projection = dot(row, earlier_row);
                blend(row, 1.0, -projection, earlier_row);
            }
            let norm = dot(row, row).sqrt();
            if norm < MIN_NORM {
                for (column, value) in row.iter_mut().enumerate() {
                    *value = if is_last_pass { 0.0 } else { noise(start + column) };
                }
            } else {
                for value in row.iter_mut() {
                    *value /= norm;
                }
            }
        }
    }
}
