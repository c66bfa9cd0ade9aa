//! The timeouts on which the core and the backends must agree.
//!
//! Each crate keeps its other timeouts in a `timeouts` module of its own, and asserts there how they
//! relate to these.

use std::time::Duration;

/// The longest that one of our backends blocks while its communicator is dropped. The core waits a
/// little longer than this before it leaves the dropping thread behind.
pub const COMM_DROP_TIMEOUT: Duration = Duration::from_secs(3);
