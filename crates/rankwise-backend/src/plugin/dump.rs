//! Carries a [`Dump`] from the plugin to the host, one entry at a time.

use super::abi::{RankwiseBytes, RankwiseDump};
use super::data::WithState;
use crate::{Dump, Result};

type DumpCollector = WithState<RankwiseDump, Dump>;

/// Runs `call`, which gives the plugin a collector, and returns the entries that were put there.
pub(super) fn collect_dump(call: impl FnOnce(*mut RankwiseDump) -> Result<()>) -> Result<Dump> {
    let table = RankwiseDump { size: size_of::<RankwiseDump>(), put };
    let mut collector = DumpCollector { table, state: Dump::new() };
    call(collector.as_mut_ptr())?;
    Ok(collector.state)
}

/// # Safety
/// `raw` comes from a live [`DumpCollector`], and the key and the value follow the borrow rule.
unsafe extern "C" fn put(raw: *mut RankwiseDump, key: RankwiseBytes, value: RankwiseBytes) {
    // SAFETY: this function is only ever put in a `DumpCollector`, so `raw` points to one (callback
    // rule). The key and the value are valid during this call (borrow rule).
    unsafe {
        (*DumpCollector::state_of(raw)).insert(key.to_string_lossy(), value.to_string_lossy())
    };
}

/// Passes each entry of `dump` to the host's collector.
///
/// # Safety
/// `collector` is the pointer that the host passed to the current call.
pub(super) unsafe fn export_dump(dump: &Dump, collector: *mut RankwiseDump) {
    for (key, value) in dump {
        let key = RankwiseBytes::borrowed(key);
        let value = RankwiseBytes::borrowed(value);
        // SAFETY: the collector is valid during the current call (borrow rule), and `put` gets that
        // same pointer (callback rule). It copies both strings.
        unsafe { ((*collector).put)(collector, key, value) };
    }
}
