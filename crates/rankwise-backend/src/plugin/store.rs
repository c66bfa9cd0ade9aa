//! Carries a new communicator's [`KeyValue`] store from the host to the plugin.

use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use super::abi::{
    RankwiseBytes, RankwiseReport, RankwiseRetainedStore, RankwiseStatus, RankwiseStore,
};
use super::data::{WithState, read_newer_field};
use super::report::{call_with_report, catch_and_report};
use super::retained_store::{ImportedRetainedStore, export_retained_store};
use crate::init::cannot_retain;
use crate::{KeyValue, Result, RetainedStore};

pub(super) type ExportedStore<'a> = WithState<RankwiseStore, StoreState<'a>>;

pub(super) struct StoreState<'a> {
    store: &'a dyn KeyValue,
    /// The values that `wait` has returned. The ABI promises that they last as long as the store.
    returned_values: Mutex<Vec<Vec<u8>>>,
}

pub(super) fn export_store(store: &dyn KeyValue) -> ExportedStore<'_> {
    WithState {
        table: RankwiseStore { size: size_of::<RankwiseStore>(), set, wait, retain: Some(retain) },
        state: StoreState { store, returned_values: Mutex::default() },
    }
}

/// # Safety
/// `raw` comes from a live [`ExportedStore`], and the other arguments follow the borrow rule.
unsafe extern "C" fn set(
    raw: *const RankwiseStore,
    key: RankwiseBytes,
    value: RankwiseBytes,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: this function is only ever put in an `ExportedStore`, so `raw` points to one (callback
    // rule).
    let state = unsafe { &*ExportedStore::state_of(raw) };
    // SAFETY: the key, the value and the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || state.store.set(&key.to_string_lossy(), value.as_slice()))
    }
}

/// # Safety
/// `raw` comes from a live [`ExportedStore`], and the other arguments follow the borrow rule.
unsafe extern "C" fn wait(
    raw: *const RankwiseStore,
    key: RankwiseBytes,
    value_out: *mut RankwiseBytes,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: this function is only ever put in an `ExportedStore`, so `raw` points to one (callback
    // rule).
    let state = unsafe { &*ExportedStore::state_of(raw) };
    // SAFETY: the key, `value_out` and the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            let value = state.store.wait(&key.to_string_lossy())?;
            value_out.write(RankwiseBytes::borrowed(&value));
            // Moving the vector does not move the bytes that `value_out` now points to.
            state.returned_values.lock().unwrap_or_else(PoisonError::into_inner).push(value);
            Ok(())
        })
    }
}

/// The type of [`retain`].
type Retain = unsafe extern "C" fn(
    *const RankwiseStore,
    *mut *const RankwiseRetainedStore,
    *mut RankwiseReport,
) -> RankwiseStatus;

/// # Safety
/// `raw` comes from a live [`ExportedStore`], and the other arguments follow the borrow rule.
unsafe extern "C" fn retain(
    raw: *const RankwiseStore,
    retained_out: *mut *const RankwiseRetainedStore,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: this function is only ever put in an `ExportedStore`, so `raw` points to one (callback
    // rule).
    let state = unsafe { &*ExportedStore::state_of(raw) };
    // SAFETY: `retained_out` and the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            retained_out.write(export_retained_store(state.store.retain()?));
            Ok(())
        })
    }
}

/// The host's store, as the plugin sees it.
pub(super) struct ImportedStore(*const RankwiseStore);

// SAFETY: any thread may call a store's functions (thread rule).
unsafe impl Sync for ImportedStore {}

impl ImportedStore {
    /// # Safety
    /// `raw` is the host's pointer, and stays valid for as long as the result exists.
    pub unsafe fn new(raw: *const RankwiseStore) -> Self {
        Self(raw)
    }
}

impl KeyValue for ImportedStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        let key = RankwiseBytes::borrowed(key);
        let value = RankwiseBytes::borrowed(value);
        // SAFETY: the caller of `new` keeps the store valid, and `set` gets that same pointer
        // (callback rule). The key and the value outlive the call.
        call_with_report(|report| unsafe { ((*self.0).set)(self.0, key, value, report) })
    }

    fn wait(&self, key: &str) -> Result<Vec<u8>> {
        let key = RankwiseBytes::borrowed(key);
        let mut value = RankwiseBytes::borrowed("");
        // SAFETY: the caller of `new` keeps the store valid, and `wait` gets that same pointer
        // (callback rule). The key and `value` outlive the call.
        call_with_report(|report| unsafe { ((*self.0).wait)(self.0, key, &mut value, report) })?;
        // SAFETY: a value from `wait` lasts as long as the store.
        Ok(unsafe { value.as_slice() }.to_vec())
    }

    fn retain(&self) -> Result<Arc<dyn RetainedStore>> {
        // SAFETY: the caller of `new` keeps the store valid, and that is the type of the field.
        let retain: Option<Option<Retain>> =
            unsafe { read_newer_field(self.0, offset_of!(RankwiseStore, retain)) };
        let Some(Some(retain)) = retain else { return Err(cannot_retain()) };
        let mut retained = ptr::null();
        // SAFETY: `retain` gets the store's own pointer (callback rule), and `retained` outlives the call.
        call_with_report(|report| unsafe { retain(self.0, &mut retained, report) })?;
        // SAFETY: `retain` has succeeded, so this is a new handle that nothing else releases.
        Ok(Arc::new(unsafe { ImportedRetainedStore::new(retained) }))
    }
}
