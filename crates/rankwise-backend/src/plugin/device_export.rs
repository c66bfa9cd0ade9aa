//! Presents a [`DeviceRuntime`] as a `RankwiseDevice`.
//!
//! Devices cross the ABI in both directions. A plugin exports its own accelerator to the host, and
//! the host exports the group's device to the plugin when it makes a communicator.
//!
//! # Safety
//! The `extern "C"` functions here are only ever put in the table of an [`ExportedDevice`]. Each
//! requires that `context` is that table's, that the caller holds a reference to the device (handle
//! rule), and that the other arguments follow the borrow and trait rules.

#![allow(clippy::missing_safety_doc, reason = "the module states one contract for all")]

use std::ffi::c_void;
use std::mem::offset_of;
use std::sync::{Arc, Weak};

use super::abi::{RankwiseBytes, RankwiseDevice, RankwiseReport, RankwiseStatus};
use super::data::{Handle, slice_or_empty};
use super::report::{catch_and_log, catch_and_report};
use crate::{DType, DeviceRuntime, Event, RawBuffer, Result, Stream};

/// A runtime and its C table. The table's `context` points to this struct, and its `retain` and
/// `release` change the count of the `Arc` that holds it.
pub(super) struct ExportedDevice {
    pub raw: RankwiseDevice,
    runtime: Arc<dyn DeviceRuntime>,
    /// The text that `raw.uuid` points to.
    _uuid: String,
}

// SAFETY: the pointers in `raw` lead only to this struct, to a string that it owns and to a static
// one, and the runtime is `Send`.
unsafe impl Send for ExportedDevice {}
// SAFETY: nothing changes `raw` or the strings after construction, and the runtime is `Sync`.
unsafe impl Sync for ExportedDevice {}

impl ExportedDevice {
    pub fn new(runtime: Arc<dyn DeviceRuntime>) -> Result<Arc<Self>> {
        let id = runtime.id();
        let uuid = runtime.uuid()?;
        // `new_cyclic` gives the struct's address before the struct exists, for use as its context.
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let raw = RankwiseDevice {
                size: size_of::<RankwiseDevice>(),
                context: this.as_ptr().cast_mut().cast(),
                kind: RankwiseBytes::borrowed(id.kind()),
                ordinal: id.ordinal(),
                uuid: RankwiseBytes::borrowed(&uuid),
                retain: Some(retain),
                release: Some(release),
                bind: Some(bind),
                is_per_thread: Some(is_per_thread),
                is_capturing: Some(is_capturing),
                allocate: Some(allocate),
                free: Some(free),
                upload: Some(upload),
                download: Some(download),
                copy: Some(copy),
                create_stream: Some(create_stream),
                destroy_stream: Some(destroy_stream),
                create_event: Some(create_event),
                destroy_event: Some(destroy_event),
                record: Some(record),
                wait: Some(wait),
                is_done: Some(is_done),
            };
            Self { raw, runtime, _uuid: uuid }
        }))
    }

    /// Transfers this reference to the other side, which must `release` it.
    pub fn into_raw(self: Arc<Self>) -> *const RankwiseDevice {
        Arc::into_raw(self).wrapping_byte_add(offset_of!(Self, raw)).cast()
    }
}

unsafe fn runtime<'a>(context: Handle) -> &'a dyn DeviceRuntime {
    // SAFETY: `context` points to an `ExportedDevice`, which the other side's reference keeps alive
    // (handle rule).
    unsafe { &*(*context.cast::<ExportedDevice>()).runtime }
}

unsafe extern "C" fn retain(context: Handle) {
    // SAFETY: `context` is an `Arc`'s pointer, and the caller's reference keeps its count above 0.
    unsafe { Arc::increment_strong_count(context.cast::<ExportedDevice>()) }
}

unsafe extern "C" fn release(context: Handle) {
    // SAFETY: `context` is an `Arc`'s pointer, and the caller gives up one reference that it holds.
    catch_and_log(|| unsafe { Arc::decrement_strong_count(context.cast::<ExportedDevice>()) });
}

unsafe extern "C" fn bind(context: Handle, report: *mut RankwiseReport) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and the report is this call's (borrow rule).
    unsafe { catch_and_report(report, || runtime(context).bind()) }
}

unsafe extern "C" fn is_per_thread(context: Handle, stream: Handle) -> bool {
    // SAFETY: the context is live (handle rule).
    catch_and_log(|| unsafe { runtime(context) }.is_per_thread(Stream(stream)))
}

unsafe extern "C" fn is_capturing(context: Handle, stream: Handle) -> bool {
    // SAFETY: the context is live (handle rule), and so is the stream (trait rule).
    catch_and_log(|| unsafe { runtime(context).is_capturing(Stream(stream)) })
}

unsafe extern "C" fn allocate(
    context: Handle,
    bytes: usize,
    stream: Handle,
    ptr_out: *mut *mut c_void,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and so is the stream (trait rule). `ptr_out` and the
    // report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            ptr_out.write(runtime(context).allocate(bytes, Stream(stream))?.cast());
            Ok(())
        })
    }
}

unsafe extern "C" fn free(
    context: Handle,
    ptr: *mut c_void,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and the report is this call's (borrow rule). `ptr` is
    // an allocation of this device, and the stream is live (trait rule).
    unsafe { catch_and_report(report, || runtime(context).free(ptr.cast(), Stream(stream))) }
}

unsafe extern "C" fn upload(
    context: Handle,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule). The host bytes and the report are valid during this
    // call (borrow rule), and `to` until the stream has finished with it (trait rule).
    unsafe {
        let from = slice_or_empty(from.cast(), bytes);
        catch_and_report(report, || runtime(context).upload(to.cast(), from, Stream(stream)))
    }
}

unsafe extern "C" fn download(
    context: Handle,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule). The host bytes and the report are valid during this
    // call (borrow rule), and `from` until the stream has finished with it (trait rule).
    unsafe {
        let to = RawBuffer::new(to.cast(), bytes, DType::U8).as_bytes_mut();
        catch_and_report(report, || runtime(context).download(to, from.cast(), Stream(stream)))
    }
}

unsafe extern "C" fn copy(
    context: Handle,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and the report is this call's (borrow rule). Both
    // ranges are valid until the stream has finished with them (trait rule).
    unsafe {
        catch_and_report(report, || {
            runtime(context).copy(to.cast(), from.cast(), bytes, Stream(stream))
        })
    }
}

unsafe extern "C" fn create_stream(
    context: Handle,
    stream_out: *mut Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule). `stream_out` and the report are valid during this
    // call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            stream_out.write(runtime(context).create_stream()?.0);
            Ok(())
        })
    }
}

unsafe extern "C" fn destroy_stream(context: Handle, stream: Handle) {
    // SAFETY: the context is live (handle rule), and the stream is a live one from `create_stream`
    // (trait rule).
    catch_and_log(|| unsafe { runtime(context).destroy_stream(Stream(stream)) });
}

unsafe extern "C" fn create_event(
    context: Handle,
    event_out: *mut Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule). `event_out` and the report are valid during this call
    // (borrow rule).
    unsafe {
        catch_and_report(report, || {
            event_out.write(runtime(context).create_event()?.0);
            Ok(())
        })
    }
}

unsafe extern "C" fn destroy_event(context: Handle, event: Handle) {
    // SAFETY: the context is live (handle rule), and the event is a live one from `create_event`
    // (trait rule).
    catch_and_log(|| unsafe { runtime(context).destroy_event(Event(event)) });
}

unsafe extern "C" fn record(
    context: Handle,
    event: Handle,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and so are the event and the stream (trait rule). The
    // report is this call's (borrow rule).
    unsafe { catch_and_report(report, || runtime(context).record(Event(event), Stream(stream))) }
}

/// The ABI puts the event first, as in `record`, while the trait puts the stream first.
unsafe extern "C" fn wait(
    context: Handle,
    event: Handle,
    stream: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and so are the event and the stream (trait rule). The
    // report is this call's (borrow rule).
    unsafe { catch_and_report(report, || runtime(context).wait(Stream(stream), Event(event))) }
}

unsafe extern "C" fn is_done(
    context: Handle,
    event: Handle,
    is_done_out: *mut bool,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the context is live (handle rule), and so is the event (trait rule). `is_done_out` and
    // the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            is_done_out.write(runtime(context).is_done(Event(event))?);
            Ok(())
        })
    }
}
