//! Untyped views of the memory that an operation works on.

use std::ops::Range;

use crate::DType;

/// A run of elements in host or device memory.
///
/// It owns and borrows nothing. The function that passes it says whether it may be read or written,
/// and for how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawBuffer {
    ptr: *mut u8,
    len: usize,
    dtype: DType,
}

impl RawBuffer {
    /// Describes `len` elements of `dtype` at `ptr`.
    #[inline]
    pub const fn new(ptr: *mut u8, len: usize, dtype: DType) -> Self {
        Self { ptr, len, dtype }
    }

    /// A buffer of no elements, at an aligned address that is not null.
    #[inline]
    pub const fn empty(dtype: DType) -> Self {
        Self::new(std::ptr::dangling_mut::<u64>().cast(), 0, dtype)
    }

    /// The address of the first element.
    #[inline]
    pub const fn ptr(self) -> *mut u8 {
        self.ptr
    }

    /// The number of elements.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The type of the elements.
    #[inline]
    pub const fn dtype(self) -> DType {
        self.dtype
    }

    /// The size in bytes.
    #[inline]
    pub const fn byte_len(self) -> usize {
        self.len * self.dtype.size()
    }

    /// The elements in `range`, cut off at the buffer's end.
    #[inline]
    #[must_use]
    pub fn slice(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len);
        let start = range.start.min(end);
        Self::new(self.ptr.wrapping_add(start * self.dtype.size()), end - start, self.dtype)
    }

    /// The same memory as elements of `u8`.
    #[inline]
    pub(crate) fn retyped_as_bytes(self) -> Self {
        Self::new(self.ptr, self.byte_len(), DType::U8)
    }

    /// The buffer's bytes.
    ///
    /// # Safety
    /// The buffer must be readable host memory that nothing writes during `'a`.
    #[inline]
    pub unsafe fn as_bytes<'a>(self) -> &'a [u8] {
        if self.is_empty() {
            return &[];
        }
        // SAFETY: the caller promises that these bytes are readable and unchanged during `'a`.
        unsafe { std::slice::from_raw_parts(self.ptr, self.byte_len()) }
    }

    /// The buffer's bytes, for writing.
    ///
    /// # Safety
    /// The buffer must be writable host memory that nothing else touches during `'a`.
    #[inline]
    pub unsafe fn as_bytes_mut<'a>(self) -> &'a mut [u8] {
        if self.is_empty() {
            return &mut [];
        }
        // SAFETY: the caller promises that these bytes are writable and used by nothing else during
        // `'a`.
        unsafe { std::slice::from_raw_parts_mut(self.ptr, self.byte_len()) }
    }
}

/// How a buffer is divided among the ranks. The parts lie back to back, in rank order.
#[doc(alias = "counts", alias = "split_sizes")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Parts<'a> {
    /// Each rank has this many elements.
    Even(usize),
    /// Rank `r` has `counts[r]` elements. A rank past the end of the list has none.
    Uneven(&'a [usize]),
}

impl Parts<'_> {
    /// The number of elements that `rank` has.
    #[inline]
    pub fn count(self, rank: usize) -> usize {
        match self {
            Self::Even(count) => count,
            Self::Uneven(counts) => counts.get(rank).copied().unwrap_or(0),
        }
    }

    /// The part of `buffer` that belongs to `rank`.
    #[inline]
    pub fn of(self, buffer: RawBuffer, rank: usize) -> RawBuffer {
        let start = match self {
            Self::Even(count) => count * rank,
            Self::Uneven(counts) => counts.iter().take(rank).sum(),
        };
        buffer.slice(start..start + self.count(rank))
    }

    /// The parts of `buffer` for ranks `0..size`.
    #[inline]
    pub fn split(self, buffer: RawBuffer, size: usize) -> impl Iterator<Item = RawBuffer> {
        let mut end = 0;
        (0..size).map(move |rank| {
            let start = end;
            end += self.count(rank);
            buffer.slice(start..end)
        })
    }

    /// The largest count of any rank.
    #[inline]
    pub fn longest(self) -> usize {
        match self {
            Self::Even(count) => count,
            Self::Uneven(counts) => counts.iter().copied().max().unwrap_or(0),
        }
    }
}
