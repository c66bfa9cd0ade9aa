//! Which algorithm a composed collective takes, and the length of its pieces.
//!
//! Every choice depends only on what all ranks agree about. Ranks that disagree may choose differently, and
//! a backend that compares transfers should then fail and not hang. So in every algorithm without a root, a
//! rank begins by sending to the next rank and receiving from the one before, whatever else it does. Every
//! broadcast begins with the same tree.

use std::ops::Range;

use crate::DType;

/// Below this many ranks, logarithmic rounds save no message.
const MIN_RANKS_FOR_ROUNDS: usize = 4;
/// A rank receives all operands whole while they total no more than this, which halves the rounds.
const MAX_WHOLE_OPERANDS_BYTES: usize = 32 << 10;
/// An all-gather in rounds sends no more bytes than a direct one, but copies its output once more.
const MAX_GATHER_IN_ROUNDS_BYTES: usize = 256 << 10;
/// An all-to-all in rounds forwards a part several times, which must cost less than a message.
const MAX_FORWARDED_PART_BYTES: usize = 2 << 10;
/// What a rank sends to one peer in one round. It stays in the cache until it is reduced or passed on.
const PIECE_BYTES: usize = 256 << 10;
/// The most scratch memory that one algorithm takes on the host. At most three are nested.
const MAX_SCRATCH_BYTES: usize = 4 << 20;
/// A launch on a device costs more than one on the host, so its pieces are longer.
const DEVICE_PIECE_BYTES: usize = 16 << 20;

/// Whether to reduce whole operands of `bytes` each, and not a part on each rank.
pub(super) fn reduces_whole_operands(size: usize, bytes: usize) -> bool {
    // Two ranks send the same bytes either way.
    size <= 2 || bytes <= MAX_WHOLE_OPERANDS_BYTES / (size - 1)
}

/// Whether an all-gather whose output has `bytes` takes logarithmic rounds.
pub(super) fn gathers_in_rounds(size: usize, bytes: usize) -> bool {
    size >= MIN_RANKS_FOR_ROUNDS && bytes <= MAX_GATHER_IN_ROUNDS_BYTES
}

/// Whether an all-to-all of parts of `part_bytes` takes logarithmic rounds.
pub(super) fn exchanges_in_rounds(size: usize, part_bytes: usize) -> bool {
    size >= MIN_RANKS_FOR_ROUNDS
        && part_bytes <= MAX_FORWARDED_PART_BYTES.min(MAX_SCRATCH_BYTES / 2 / size)
}

/// Whether a chain passes on `pieces` sooner than a tree passes on the whole buffer.
pub(super) fn broadcasts_in_a_chain(size: usize, pieces: usize) -> bool {
    let tree_depth = size.next_power_of_two().ilog2() as usize;
    size > 2 && pieces + size - 2 < pieces.saturating_mul(tree_depth)
}

/// The elements in one piece of a broadcast.
pub(super) fn chain_piece_len(dtype: DType, is_on_device: bool) -> usize {
    if is_on_device { device_piece_len(dtype) } else { PIECE_BYTES / dtype.size() }
}

pub(super) fn device_piece_len(dtype: DType) -> usize {
    DEVICE_PIECE_BYTES / dtype.size()
}

/// The elements that a rank takes from each of `size` ranks in one round of a reduction.
pub(super) fn piece_len(size: usize, dtype: DType) -> usize {
    (PIECE_BYTES.min(MAX_SCRATCH_BYTES / size) / dtype.size()).max(1)
}

/// Divides `0..len` into ranges of `piece_len`, and a shorter last one. An empty buffer has one piece, so
/// that its ranks still meet.
pub(super) fn pieces(len: usize, piece_len: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(piece_len).map(move |start| start..len.min(start + piece_len))
}

/// The distances 1, 2, 4 and so on, of the rounds in which `size` ranks all hear from each other.
pub(super) fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}
