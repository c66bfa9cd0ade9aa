//! Cutting a message into chunks that fit a lane.

use std::ops::Range;

use rankwise_backend::DType;

/// Consecutive ranges of `step` elements that cover `len`.
///
/// The last range may reach past `len`, where `RawBuffer::slice` cuts it off. There is always at least
/// one, so that even an empty operation makes a swap, which compares the ranks' calls.
#[inline]
pub fn chunk_ranges(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::successors(Some(0..step), move |last| {
        (last.end < len).then(|| last.end..last.end + step)
    })
}

/// How many elements fit in `bytes`. Element sizes are powers of two, so a shift replaces the division.
#[inline]
pub fn elements_in(bytes: usize, dtype: DType) -> usize {
    bytes >> dtype.size().trailing_zeros()
}
