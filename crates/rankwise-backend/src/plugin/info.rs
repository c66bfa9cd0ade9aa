//! Carries a [`BackendInfo`] from the plugin to the host.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::abi::{
    RANKWISE_FLAG_COMPARES_CALLS, RankwiseBytes, RankwiseCapability, RankwiseExtensionInfo,
    RankwiseInfo,
};
use super::data::{read_sized, slice_or_empty};
use crate::{BackendInfo, Capability, DType, ExtensionInfo, OpKind, ReduceOp};

/// A `RankwiseInfo`, with the heap memory that it points into.
pub(super) struct ExportedInfo {
    pub raw: RankwiseInfo,
    _info: BackendInfo,
    _hints: Vec<RankwiseBytes>,
    _capabilities: Vec<RankwiseCapability>,
    _extensions: Vec<RankwiseExtensionInfo>,
}

impl ExportedInfo {
    pub fn new(info: BackendInfo) -> Self {
        let hints: Vec<_> = info.hints.iter().map(RankwiseBytes::borrowed).collect();
        let capabilities: Vec<_> = info.capabilities().iter().map(export_capability).collect();
        let extensions: Vec<_> = info.extensions.iter().map(export_extension).collect();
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
            capabilities: capabilities.as_ptr(),
            wrapped_hash: info.wrapped_hash,
            capability_count: capabilities.len(),
            extensions: extensions.as_ptr(),
            extension_count: extensions.len(),
            native_handle: RankwiseBytes::borrowed(
                info.native_handle.as_deref().unwrap_or_default(),
            ),
        };
        Self {
            raw,
            _info: info,
            _hints: hints,
            _capabilities: capabilities,
            _extensions: extensions,
        }
    }
}

fn export_capability(capability: &Capability) -> RankwiseCapability {
    RankwiseCapability {
        ops: capability.ops.iter().map(|op| op.bit()).sum(),
        dtypes: capability.dtypes.iter().map(|&dtype| 1 << dtype as u32).sum(),
        reductions: capability.reductions.iter().map(|&reduction| 1 << reduction as u32).sum(),
    }
}

fn export_extension(extension: &ExtensionInfo) -> RankwiseExtensionInfo {
    RankwiseExtensionInfo {
        name: RankwiseBytes::borrowed(&extension.name),
        version: extension.version,
    }
}

/// The variants of an enum's `ALL` whose bits are set. A newer plugin may set bits that this host does not
/// know, and those are ignored.
fn variants_in<T: Copy>(all: &[T], bits: u64) -> Vec<T> {
    (0..all.len()).filter(|code| bits >> code & 1 != 0).map(|code| all[code]).collect()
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
    // SAFETY: the array has `hint_count` elements, and lasts until the backend is closed.
    let hints = unsafe { slice_or_empty(raw.hints, raw.hint_count) };
    let mut info = BackendInfo::new(text(raw.name), text(raw.version))
        .with_ops(variants_in(OpKind::ALL, raw.ops))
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
    if !bytes(raw.native_handle).is_empty() {
        info = info.with_native_handle(text(raw.native_handle));
    }
    // SAFETY: the array has `capability_count` elements, and lasts until the backend is closed.
    for capability in unsafe { slice_or_empty(raw.capabilities, raw.capability_count) } {
        info = info.with_capability(
            variants_in(OpKind::ALL, capability.ops),
            &variants_in(DType::ALL, capability.dtypes),
            &variants_in(ReduceOp::ALL, capability.reductions),
        );
    }
    // SAFETY: the array has `extension_count` elements, and lasts until the backend is closed.
    for extension in unsafe { slice_or_empty(raw.extensions, raw.extension_count) } {
        info = info.with_extension(text(extension.name), extension.version);
    }
    info.wrapped_hash = raw.wrapped_hash;
    Ok(info)
}
