//! Carries an [`ExtensionCall`] or a [`NativeCall`] from the host to the plugin.

use super::abi::{
    RankwiseBytes, RankwiseExtensionCall, RankwiseNativeCall, RankwiseReport, RankwiseStatus,
};
use super::data::{Handle, WithState, read_sized};
use super::report::{call_with_report, catch_and_report};
use crate::{ExtensionCall, NativeCall, Result, Stream};

/// The result points into the strings and arguments of `call`.
pub(super) fn export_extension_call(call: ExtensionCall<'_>) -> RankwiseExtensionCall {
    RankwiseExtensionCall {
        size: size_of::<RankwiseExtensionCall>(),
        extension: RankwiseBytes::borrowed(call.extension),
        name: RankwiseBytes::borrowed(call.name),
        arguments: RankwiseBytes::borrowed(call.arguments),
        local_arguments: RankwiseBytes::borrowed(call.local_arguments),
        is_uneven: call.is_uneven,
    }
}

/// # Safety
/// `raw` and all that it points to stay valid during `'a`.
pub(super) unsafe fn import_extension_call<'a>(
    raw: *const RankwiseExtensionCall,
) -> ExtensionCall<'a> {
    // SAFETY: the struct starts with its size, its fields are integers, raw pointers and a flag, and the caller
    // promises that those are valid.
    unsafe {
        let raw = read_sized(raw);
        ExtensionCall {
            extension: raw.extension.as_str(),
            name: raw.name.as_str(),
            arguments: raw.arguments.as_slice(),
            local_arguments: raw.local_arguments.as_slice(),
            is_uneven: raw.is_uneven,
        }
    }
}

pub(super) type ExportedNativeCall<'a> = WithState<RankwiseNativeCall, NativeCall<'a>>;

pub(super) fn export_native_call(call: NativeCall<'_>) -> ExportedNativeCall<'_> {
    WithState {
        table: RankwiseNativeCall { size: size_of::<RankwiseNativeCall>(), run },
        state: call,
    }
}

/// # Safety
/// `raw` comes from a live [`ExportedNativeCall`], and the plugin meets the conditions of
/// [`NativeCall::run`] on the thread that launched.
unsafe extern "C" fn run(
    raw: *const RankwiseNativeCall,
    handle: Handle,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: this function is only ever put in an `ExportedNativeCall`, so `raw` points to one (callback
    // rule). The plugin vouches for the handle, and the report is valid during this call (borrow rule).
    unsafe {
        let call = *ExportedNativeCall::state_of(raw);
        catch_and_report(report, || call.run(handle, Stream(stream)))
    }
}

/// # Safety
/// `raw` is the pointer that the host passed to the current launch, and the conditions of
/// [`NativeCall::run`] are met.
pub(super) unsafe fn run_native_call(
    raw: *const RankwiseNativeCall,
    handle: Handle,
    stream: Stream,
) -> Result<()> {
    // SAFETY: the caller promises that `raw` is valid, and `run` gets that same pointer (callback rule).
    call_with_report(|report| unsafe { ((*raw).run)(raw, handle, stream.0, report) })
}
