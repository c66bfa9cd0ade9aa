//! Carries a [`RetainedStore`] from the host to the plugin, which keeps it until it releases it.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::abi::{RankwiseBytes, RankwiseReport, RankwiseRetainedStore, RankwiseStatus};
use super::data::WithState;
use super::report::{call_with_report, catch_and_log, catch_and_report};
use crate::{Result, RetainedStore};

type Exported = WithState<RankwiseRetainedStore, StoreState>;

struct StoreState {
    store: Arc<dyn RetainedStore>,
    /// The values that `wait` has returned, which must last until `release`. It is a set so that reading
    /// a key again and again takes no more memory.
    returned_values: Mutex<HashSet<Arc<[u8]>>>,
}

impl StoreState {
    fn keep(&self, value: &[u8]) -> RankwiseBytes {
        let mut values = self.returned_values.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = values.get(value).cloned().unwrap_or_else(|| value.into());
        let bytes = RankwiseBytes::borrowed(&*kept);
        values.insert(kept);
        bytes
    }
}

/// The result is freed by its own `release`.
pub(super) fn export_retained_store(store: Arc<dyn RetainedStore>) -> *const RankwiseRetainedStore {
    let table =
        RankwiseRetainedStore { size: size_of::<RankwiseRetainedStore>(), set, wait, release };
    let state = StoreState { store, returned_values: Mutex::default() };
    Box::into_raw(Box::new(Exported { table, state })).cast()
}

/// # Safety
/// `raw` comes from [`export_retained_store`], and the other arguments follow the borrow rule.
unsafe extern "C" fn set(
    raw: *const RankwiseRetainedStore,
    key: RankwiseBytes,
    value: RankwiseBytes,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: `raw` points to an `Exported` (callback rule) that has not been released (handle rule).
    let state = unsafe { &*Exported::state_of(raw) };
    // SAFETY: the key, the value and the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || state.store.set(&key.to_string_lossy(), value.as_slice()))
    }
}

/// # Safety
/// `raw` comes from [`export_retained_store`], and the other arguments follow the borrow rule.
unsafe extern "C" fn wait(
    raw: *const RankwiseRetainedStore,
    key: RankwiseBytes,
    timeout_ns: u64,
    value_out: *mut RankwiseBytes,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: `raw` points to an `Exported` (callback rule) that has not been released (handle rule).
    let state = unsafe { &*Exported::state_of(raw) };
    let timeout = Duration::from_nanos(timeout_ns);
    // SAFETY: the key, `value_out` and the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            value_out.write(match state.store.wait(&key.to_string_lossy(), timeout)? {
                Some(value) => state.keep(&value),
                None => RankwiseBytes::NULL,
            });
            Ok(())
        })
    }
}

/// # Safety
/// `raw` comes from [`export_retained_store`], and is not used again.
unsafe extern "C" fn release(raw: *const RankwiseRetainedStore) {
    // SAFETY: the pointer is that of a boxed `Exported`, and this is its last use (handle rule).
    catch_and_log(|| drop(unsafe { Box::from_raw(raw.cast::<Exported>().cast_mut()) }));
}

/// The host's retained store, as the plugin sees it.
#[derive(Debug)]
pub(super) struct ImportedRetainedStore(*const RankwiseRetainedStore);

// SAFETY: any thread may use and release a retained store (thread rule).
unsafe impl Send for ImportedRetainedStore {}
// SAFETY: calls on a retained store may overlap (thread rule).
unsafe impl Sync for ImportedRetainedStore {}

impl ImportedRetainedStore {
    /// # Safety
    /// `raw` is a handle from a store's `retain`, which nothing else releases.
    pub unsafe fn new(raw: *const RankwiseRetainedStore) -> Self {
        Self(raw)
    }
}

impl RetainedStore for ImportedRetainedStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let key = RankwiseBytes::borrowed(key);
        let value = RankwiseBytes::borrowed(value);
        // SAFETY: `self` owns the handle, and `set` gets that same pointer (callback rule). The key and
        // the value outlive the call.
        call_with_report(|report| unsafe { ((*self.0).set)(self.0, key, value, report) })
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let key = RankwiseBytes::borrowed(key);
        let timeout_ns = timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        let mut value = RankwiseBytes::borrowed("");
        // SAFETY: `self` owns the handle, and `wait` gets that same pointer (callback rule). The key and
        // `value` outlive the call.
        call_with_report(|report| unsafe {
            ((*self.0).wait)(self.0, key, timeout_ns, &mut value, report)
        })?;
        if value.ptr.is_null() {
            return Ok(None);
        }
        // SAFETY: a value from `wait` lasts until the handle is released.
        Ok(Some(unsafe { value.as_slice() }.to_vec()))
    }
}

impl Drop for ImportedRetainedStore {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, so no call on it is under way or follows (handle rule).
        unsafe { ((*self.0).release)(self.0) }
    }
}
