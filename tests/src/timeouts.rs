//! The limit on every test's running time.

use std::time::Duration;

/// Far longer than any test should take, so that only a hang reaches it.
pub const DEADLINE: Duration = Duration::from_secs(240);
