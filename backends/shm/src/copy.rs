//! Copies between the caller's buffers and the segment, with a loop that suits the buffer's size.

use rankwise_backend::RawBuffer;

/// A buffer of at least this size is assumed to be in main memory and not in a cache.
const UNCACHED_BYTES: usize = 8 << 20;

/// How an operation copies out of, or into, one of the caller's buffers.
#[derive(Clone, Copy, Debug)]
pub enum Copier {
    /// `memcpy`.
    Plain,
    /// Reads four places at once, which keeps more of the hardware prefetchers busy.
    Interleaved,
    /// Uses non-temporal stores, which do not first fetch the cache lines that they overwrite.
    Streaming,
}

impl Copier {
    /// The copier for reading pieces of `input`.
    #[inline]
    pub fn for_input(input: RawBuffer) -> Self {
        if input.byte_len() < UNCACHED_BYTES || is_amd() { Self::Plain } else { Self::Interleaved }
    }

    /// The copier for writing pieces of `output`.
    #[inline]
    pub fn for_output(output: RawBuffer) -> Self {
        if output.byte_len() < UNCACHED_BYTES { Self::Plain } else { Self::Streaming }
    }

    /// Copies `bytes`. It does nothing if `to` equals `from`, as in an in-place operation.
    ///
    /// # Safety
    /// Unless `bytes` is 0, both sides are valid for that many bytes, and are equal or disjoint.
    #[inline]
    pub unsafe fn copy(self, to: *mut u8, from: *const u8, bytes: usize) {
        if bytes == 0 || std::ptr::eq(to, from) {
            return;
        }
        // SAFETY: both sides are valid for `bytes`, and since they are not equal they are disjoint.
        // The AVX loops run only where AVX has been detected.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Interleaved if is_x86_feature_detected!("avx") => {
                    avx::copy_interleaved(to, from, bytes)
                }
                #[cfg(target_arch = "x86_64")]
                Self::Streaming if is_x86_feature_detected!("avx") => {
                    avx::copy_streaming(to, from, bytes)
                }
                _ => to.copy_from_nonoverlapping(from, bytes),
            }
        }
    }

    /// Fills all of `to` with the bytes at `from`.
    ///
    /// # Safety
    /// Unless `to` is empty, it is writable, `from` is readable for as many bytes, and the two are
    /// equal or disjoint.
    #[inline]
    pub unsafe fn fill(self, to: RawBuffer, from: *const u8) {
        // SAFETY: both sides are valid for `to.byte_len()` bytes, and are equal or disjoint.
        unsafe { self.copy(to.ptr(), from, to.byte_len()) }
    }
}

/// On Zen 5, the interleaved loop takes up to four times as long as `memcpy`. Only AMD's processors have SSE4a.
fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The two copy loops for x86-64.
#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::{
        _mm_sfence, _mm256_loadu_si256, _mm256_storeu_si256, _mm256_stream_si256,
    };

    const LINE_BYTES: usize = 64;
    const VECTOR_BYTES: usize = 32;

    /// Splits the range into quarters, and copies one cache line of each in turn.
    ///
    /// # Safety
    /// Both sides are valid for `bytes` and disjoint, and the processor has AVX.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy_interleaved(to: *mut u8, from: *const u8, bytes: usize) {
        let quarter = bytes / (4 * LINE_BYTES) * LINE_BYTES;
        // SAFETY: the four quarters and the tail make up exactly the `bytes` that are valid on both
        // sides. These loads and stores need no alignment.
        unsafe {
            for line in (0..quarter).step_by(LINE_BYTES) {
                // Each of the four cache lines is two vectors.
                for at in (0..8).map(|index| line + index / 2 * quarter + index % 2 * VECTOR_BYTES)
                {
                    _mm256_storeu_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
                }
                // Without this, the compiler turns the loop into four consecutive copies.
                std::hint::black_box(());
            }
            to.add(4 * quarter)
                .copy_from_nonoverlapping(from.add(4 * quarter), bytes - 4 * quarter);
        }
    }

    /// Writes the whole cache lines of `to` with non-temporal stores, and both ends with `memcpy`.
    ///
    /// # Safety
    /// Both sides are valid for `bytes` and disjoint, and the processor has AVX.
    #[target_feature(enable = "avx")]
    pub unsafe fn copy_streaming(to: *mut u8, from: *const u8, bytes: usize) {
        let start = to.align_offset(LINE_BYTES).min(bytes);
        let end = start + (bytes - start) / LINE_BYTES * LINE_BYTES;
        // SAFETY: the three pieces make up exactly the `bytes` that are valid on both sides.
        // Non-temporal stores need an aligned target, which `start..end` is, and a fence before any
        // later access, which follows the loop.
        unsafe {
            to.copy_from_nonoverlapping(from, start);
            for at in (start..end).step_by(VECTOR_BYTES) {
                _mm256_stream_si256(to.add(at).cast(), _mm256_loadu_si256(from.add(at).cast()));
            }
            _mm_sfence();
            to.add(end).copy_from_nonoverlapping(from.add(end), bytes - end);
        }
    }
}
