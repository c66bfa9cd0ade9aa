//! Carries a [`BackendInfo`] from the plugin to the host.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::abi::{RANKWISE_FLAG_COMPARES_CALLS, RankwiseBytes, RankwiseInfo};
use super::data::{read_sized, slice_or_empty};
use crate::{BackendInfo, OpKind};

/// A `RankwiseInfo`, with the heap memory that it points into.
pub(super) struct ExportedInfo {
    pub raw: RankwiseInfo,
    _info: BackendInfo,
    _hints: Vec<RankwiseBytes>,
}

impl ExportedInfo {
    pub fn new(info: BackendInfo) -> Self {
        let hints: Vec<_> = info.hints.iter().map(RankwiseBytes::borrowed).collect();
        let library = info.library.as_deref().map(|path| path.as_os_str().as_bytes());
        let raw = RankwiseInfo {
            size: size_of::<RankwiseInfo>(),
            name: RankwiseBytes::borrowed(&info.name),
            version: RankwiseBytes::borrowed(&info.version),
            vendor: RankwiseBytes::borrowed(info.vendor.as_deref().unwrap_or_default()),
            library: RankwiseBytes::borrowed(library.unwrap_or_default()),
            device_kind: RankwiseBytes::borrowed(&info.device_kind),
            ops: info.ops().map(OpKind::bit).sum(),
            hints: hints.as_ptr(),
            hint_count: hints.len(),
            flags: if info.compares_calls { RANKWISE_FLAG_COMPARES_CALLS } else { 0 },
        };
        Self { raw, _info: info, _hints: hints }
    }
}

/// Copies a plugin's info, or says what is wrong with it.
///
/// # Safety
/// `raw` is null, or is what the `info` function of a backend that is still open returned.
pub(super) unsafe fn import_info(raw: *const RankwiseInfo) -> Result<BackendInfo, &'static str> {
    if raw.is_null() {
        return Err("its info is null");
    }
    // SAFETY: the struct starts with its size, and its fields are integers and raw pointers.
    let raw = unsafe { read_sized(raw) };
    // SAFETY: this is called only on strings of the info, which last until the backend is closed.
    let bytes = |field: RankwiseBytes| unsafe { field.as_slice() };
    let text = |field: RankwiseBytes| String::from_utf8_lossy(bytes(field)).into_owned();

    if bytes(raw.name).is_empty() {
        return Err("its info has no name");
    }
    if bytes(raw.version).is_empty() {
        return Err("its info has no version");
    }
    // A newer plugin may set bits for operations that this host does not know. They are ignored.
    let ops = OpKind::ALL.iter().copied().filter(|op| raw.ops & op.bit() != 0);
    // SAFETY: the array has `hint_count` elements, and lasts until the backend is closed.
    let hints = unsafe { slice_or_empty(raw.hints, raw.hint_count) };
    let mut info = BackendInfo::new(text(raw.name), text(raw.version))
        .with_ops(ops)
        .with_hints(hints.iter().map(|&key| text(key)))
        .with_compares_calls(raw.flags & RANKWISE_FLAG_COMPARES_CALLS != 0);
    if !bytes(raw.vendor).is_empty() {
        info = info.with_vendor(text(raw.vendor));
    }
    if !bytes(raw.library).is_empty() {
        info = info.with_library(OsStr::from_bytes(bytes(raw.library)));
    }
    if !bytes(raw.device_kind).is_empty() {
        info = info.with_device_kind(text(raw.device_kind));
    }
    Ok(info)
}
