//! Checks that the buffers of one launch do not overlap where that would be a data race.

use rankwise_backend::RawBuffer;

/// A buffer, and what an operation does with it.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub buffer: RawBuffer,
    pub is_written: bool,
}

/// The address just past the last byte.
#[inline]
pub(super) fn end_address(buffer: RawBuffer) -> usize {
    buffer.ptr().addr().saturating_add(buffer.byte_len())
}

/// Whether a buffer that is written overlaps any other. It reorders `accesses`.
pub(super) fn is_written_memory_shared(accesses: &mut [Access]) -> bool {
    accesses.sort_unstable_by_key(|access| access.buffer.ptr());
    let mut end_of_any = 0;
    let mut end_of_written = 0;
    for &Access { buffer, is_written } in accesses.iter().filter(|one| !one.buffer.is_empty()) {
        let earliest_start = if is_written { end_of_any } else { end_of_written };
        if buffer.ptr().addr() < earliest_start {
            return true;
        }
        end_of_any = end_of_any.max(end_address(buffer));
        if is_written {
            end_of_written = end_address(buffer);
        }
    }
    false
}
