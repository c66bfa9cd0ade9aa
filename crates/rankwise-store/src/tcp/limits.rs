//! The limits that keep clients from exhausting the server's memory.
//!
//! The limits on a single request are part of the parser, in `wire`.

use crate::timeouts::{STALL_CHECK_INTERVAL, STALLED_CLIENT_TIMEOUT};

/// What a server allows all its clients together. Only tests use other values than the default.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_connections: usize,
    /// How many of those may have yet to prove the secret.
    pub max_unproven: usize,
    /// The memory for all keys, values, queues and pending waits.
    pub max_stored_bytes: usize,
    /// The memory for all requests and replies that are in transit.
    pub max_buffered_bytes: usize,
    /// A client is dropped once more stall checks than this have found it stalled.
    pub max_stall_checks: u32,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        max_connections: 1 << 16,
        max_unproven: 1 << 10,
        max_stored_bytes: 1 << 30,
        max_buffered_bytes: 256 << 20,
        max_stall_checks: (STALLED_CLIENT_TIMEOUT.as_nanos() / STALL_CHECK_INTERVAL.as_nanos())
            as u32,
    };
}
