//! Carries the arguments of `create`, `split` and `shrink` from the host to the plugin.
//!
//! Both the C structs and their Rust forms point into temporary values. So each function here builds
//! its result on the stack and passes it to a closure, in place of returning it.

use std::ptr;
use std::time::Duration;

use super::abi::{RANKWISE_INIT_LINK, RankwiseBytes, RankwiseHint, RankwiseInit, RankwiseSplit};
use super::data::{read_sized, slice_or_empty};
use super::deadline::{export_deadline, with_imported_deadline};
use super::device_export::ExportedDevice;
use super::device_import::ImportedDevice;
use super::store::{ImportedStore, export_store};
use crate::{Child, Init, Result, Split};

/// Runs `call` with the C form of `init`.
pub(super) fn with_exported_init(
    init: &Init<'_>,
    call: impl FnOnce(*const RankwiseInit) -> Result<()>,
) -> Result<()> {
    // A C plugin indexes its arrays with the rank, and does not check it.
    init.validate()?;
    let store = export_store(init.store);
    let deadline = export_deadline(init.deadline);
    let device = match init.device {
        Some(runtime) => Some(ExportedDevice::new(runtime.clone())?),
        None => None,
    };
    let mut hints = Vec::new();
    for (key, value) in init.hints {
        hints.push(RankwiseHint {
            key: RankwiseBytes::borrowed(key),
            value: RankwiseBytes::borrowed(value),
        });
    }
    let local_address = init.local_address.map(|address| address.to_string()).unwrap_or_default();
    call(&RankwiseInit {
        size: size_of::<RankwiseInit>(),
        name: RankwiseBytes::borrowed(init.name),
        rank: init.rank,
        members: init.members.as_ptr(),
        member_count: init.members.len(),
        device: device.as_ref().map_or(ptr::null(), |device| &device.raw),
        hints: hints.as_ptr(),
        hint_count: hints.len(),
        store: store.as_ptr(),
        deadline: deadline.as_ptr(),
        local_address: RankwiseBytes::borrowed(&local_address),
        flags: if init.is_link { RANKWISE_INIT_LINK } else { 0 },
        heartbeat_timeout_ns: init
            .heartbeat_timeout
            .map_or(0, |timeout| timeout.as_nanos().try_into().unwrap_or(u64::MAX)),
    })
}

/// Runs `work` with the Rust form of `raw`.
///
/// # Safety
/// The host passed `raw` to the current call, so the borrow rule covers every pointer in it.
pub(super) unsafe fn with_imported_init(
    raw: *const RankwiseInit,
    work: &mut dyn FnMut(&Init<'_>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the struct starts with its size, and its fields are integers and raw pointers.
    let raw = unsafe { read_sized(raw) };
    // SAFETY: the strings, the members, the hints, the store, the device and the deadline all stay valid
    // during the current call (borrow rule). Only the device outlives this function, and it is
    // retained.
    unsafe {
        let name = raw.name.to_string_lossy();
        let members = slice_or_empty(raw.members, raw.member_count);
        let store = ImportedStore::new(raw.store);
        let mut hints = Vec::new();
        for hint in slice_or_empty(raw.hints, raw.hint_count) {
            hints.push((hint.key.to_string_lossy(), hint.value.to_string_lossy()));
        }
        let device = ImportedDevice::retain(raw.device)?;
        with_imported_deadline(raw.deadline, |deadline| {
            let mut init = Init::new(&name, raw.rank, members, &store, deadline);
            init.device = device.as_ref();
            init.hints = &hints;
            init.local_address = raw.local_address.to_string_lossy().parse().ok();
            init.is_link = raw.flags & RANKWISE_INIT_LINK != 0;
            init.heartbeat_timeout = (raw.heartbeat_timeout_ns != 0)
                .then(|| Duration::from_nanos(raw.heartbeat_timeout_ns));
            work(&init)
        })
    }
}

/// Runs `call` with the C form of `split`.
pub(super) fn with_exported_split(
    split: &Split<'_>,
    call: impl FnOnce(*const RankwiseSplit) -> Result<()>,
) -> Result<()> {
    let deadline = export_deadline(split.deadline);
    let without_child = RankwiseSplit {
        size: size_of::<RankwiseSplit>(),
        child: ptr::null(),
        parent_ranks: ptr::null(),
        deadline: deadline.as_ptr(),
    };
    let Some(child) = &split.child else { return call(&without_child) };
    let parent_ranks = child.parent_ranks.as_ptr();
    with_exported_init(&child.init, |init| {
        call(&RankwiseSplit { child: init, parent_ranks, ..without_child })
    })
}

/// Runs `work` with the Rust form of `raw`.
///
/// # Safety
/// The host passed `raw` to the current call, so the borrow rule covers every pointer in it.
pub(super) unsafe fn with_imported_split(
    raw: *const RankwiseSplit,
    work: &mut dyn FnMut(&Split<'_>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the struct starts with its size, and its other fields are raw pointers.
    let raw = unsafe { read_sized(raw) };
    // SAFETY: the deadline and the child, if there is one, stay valid during the current call (borrow
    // rule). `parent_ranks` has one element for each member of the child.
    unsafe {
        with_imported_deadline(raw.deadline, |deadline| {
            if raw.child.is_null() {
                return work(&Split::new(None, deadline));
            }
            with_imported_init(raw.child, &mut |init| {
                let child = Child::new(*init, slice_or_empty(raw.parent_ranks, init.size()));
                work(&Split::new(Some(child), deadline))
            })
        })
    }
}
