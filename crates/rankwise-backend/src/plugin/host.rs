//! The host's table, through which a plugin logs and opens the host's other backends.

use std::sync::OnceLock;

use super::abi::{RankwiseHost, RankwisePlugin};
use super::data::read_sized;
use super::log::{forward_logs_to, is_logged, log};

/// In a plugin, the table for the backends of its host, if that offers one. Only the first host counts,
/// since a later one is a plugin that this one has loaded, or this one itself.
static HOSTS_BACKENDS: OnceLock<Option<RankwisePlugin>> = OnceLock::new();

/// The table to pass to every plugin's entry function.
pub(crate) const fn host_table(
    backends: extern "C" fn(bool) -> *const RankwisePlugin,
) -> RankwiseHost {
    RankwiseHost { size: size_of::<RankwiseHost>(), is_logged, log, backends: Some(backends) }
}

/// Has this plugin use the table that its entry function was given.
///
/// # Safety
/// `raw` is a host's table.
pub(super) unsafe fn adopt_host(raw: *const RankwiseHost) {
    // SAFETY: the table starts with its size. Every host has the two functions for logging, and the later
    // fields may be null.
    let host = unsafe { read_sized(raw) };
    forward_logs_to(host);
    // SAFETY: this gives a plugin's table, which starts with its size and whose entries may be null.
    let read_table =
        |backends: unsafe extern "C" fn(bool) -> _| unsafe { read_sized(backends(false)) };
    HOSTS_BACKENDS.get_or_init(|| host.backends.map(read_table));
}

/// It is `None` unless this code is in a plugin.
pub(super) fn hosts_backends() -> Option<RankwisePlugin> {
    HOSTS_BACKENDS.get().copied().flatten()
}
