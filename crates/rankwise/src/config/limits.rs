//! The limits on what a user may ask for.

/// Far beyond any real job. It keeps a mistyped size from exhausting memory.
pub(crate) const MAX_RANKS: usize = 1 << 24;

/// The most ranks that `local` runs as threads.
pub(crate) const MAX_LOCAL_RANKS: usize = 1 << 16;

/// Each buffer of a batch is borrowed inside a callback of the one before, so the stack sets a limit.
pub(crate) const MAX_TRANSFERS: usize = 4096;

/// The same holds for coalesced calls, each of which may have two buffers.
pub const MAX_COALESCED_CALLS: usize = 1024;
