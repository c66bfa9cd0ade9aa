//! Checks that the buffers of one launch do not overlap where that would be a data race.

use rankwise_backend::RawBuffer;

/// A buffer's addresses, and what an operation does with it.
#[derive(Clone, Copy)]
pub(super) struct Access {
    start: usize,
    end: usize,
    is_written: bool,
}

impl Access {
    #[inline]
    pub fn new(buffer: RawBuffer, is_written: bool) -> Self {
        Self { start: buffer.ptr().addr(), end: end_address(buffer), is_written }
    }
}

/// The address just past the last byte.
#[inline]
pub(super) fn end_address(buffer: RawBuffer) -> usize {
    buffer.ptr().addr().saturating_add(buffer.byte_len())
}

/// Whether a buffer that is written overlaps any other. It reorders `accesses`.
pub(super) fn is_written_memory_shared(accesses: &mut [Access]) -> bool {
    accesses.sort_unstable_by_key(|access| access.start);
    let mut end_of_any = 0;
    let mut end_of_written = 0;
    for &Access { start, end, is_written } in accesses.iter().filter(|one| one.start < one.end) {
        let earliest_start = if is_written { end_of_any } else { end_of_written };
        if start < earliest_start {
            return true;
        }
        end_of_any = end_of_any.max(end);
        if is_written {
            end_of_written = end;
        }
    }
    false
}
