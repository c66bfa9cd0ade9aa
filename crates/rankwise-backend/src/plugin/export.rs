//! The plugin's side of the ABI: presents a [`CommBackend`] as a table of C functions.
//!
//! A backend's handle is a boxed [`ExportedBackend`], and a communicator's is a boxed `B::Comm`.
//!
//! # Safety
//! The `extern "C"` functions here are only ever put in the table of the backend `B`. Each requires
//! that its handles are live ones from that table (handle rule), and that the other arguments follow
//! the borrow, thread and trait rules.

#![allow(clippy::missing_safety_doc, reason = "the module states one contract for all")]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::Arc;

use super::abi::*;
use super::data::Handle;
use super::deadline::with_imported_deadline;
use super::device_export::ExportedDevice;
use super::dump::export_dump;
use super::host::adopt_host;
use super::info::ExportedInfo;
use super::init::{with_imported_init, with_imported_split};
use super::launch::with_imported_launch;
use super::memory::export_memory;
use super::report::{catch_and_log, catch_and_report};
use crate::{CommBackend, DeviceRuntime, Result};

/// Makes this crate a plugin that offers `$backend`.
///
/// Give the crate `crate-type = ["cdylib"]` and the name `rankwise-NAME`, and leave `panic` at
/// `"unwind"` so that a panic can become an error. A program can link only one crate that calls
/// this; so if yours is also meant to be linked, put the call behind a feature.
#[macro_export]
macro_rules! export_backend {
    ($backend:ty) => {
        const _: () = {
            #[unsafe(no_mangle)]
            unsafe extern "C" fn rankwise_plugin_v1(
                host: *const $crate::__private::RankwiseHost,
            ) -> &'static $crate::__private::RankwisePlugin {
                // SAFETY: only a host calls this, with its table.
                unsafe { $crate::__private::plugin_table::<$backend>(host) }
            }
        };
    };
}

/// The body of a plugin's entry function.
///
/// # Safety
/// `host` is a host's table.
#[doc(hidden)]
pub unsafe fn plugin_table<B: CommBackend>(host: *const RankwiseHost) -> &'static RankwisePlugin {
    // SAFETY: the caller promises a host's table.
    unsafe { adopt_host(host) };
    table_of::<B>()
}

pub(crate) fn table_of<B: CommBackend>() -> &'static RankwisePlugin {
    const {
        &RankwisePlugin {
            size: size_of::<RankwisePlugin>(),
            open: Some(open::<B>),
            info: Some(info::<B>),
            create: Some(create::<B>),
            launch: Some(launch::<B>),
            destroy: Some(destroy::<B>),
            abort: Some(abort::<B>),
            free: Some(free::<B>),
            close: Some(close::<B>),
            health: Some(health::<B>),
            dump: Some(dump::<B>),
            split: Some(split::<B>),
            shrink: Some(shrink::<B>),
            device: Some(device::<B>),
            is_recv_posted: Some(is_recv_posted::<B>),
            alloc: Some(alloc::<B>),
        }
    }
}

/// An open backend, with the C form of its info, which has to last until `close`.
struct ExportedBackend<B> {
    backend: B,
    info: ExportedInfo,
}

/// Moves `value` to the heap, where it stays until `free` or `close` is given the handle.
fn into_handle<T>(value: T) -> Handle {
    Box::into_raw(Box::new(value)).cast()
}

#[inline]
unsafe fn as_backend<'a, B>(handle: Handle) -> &'a B {
    // SAFETY: the handle came from `open::<B>`, and has not been closed (handle rule).
    unsafe { &(*handle.cast::<ExportedBackend<B>>()).backend }
}

#[inline]
unsafe fn as_comm<'a, B: CommBackend>(handle: Handle) -> &'a B::Comm {
    // SAFETY: the handle came from `create`, `split` or `shrink` of `B`, and has not been freed
    // (handle rule).
    unsafe { &*handle.cast() }
}

unsafe extern "C" fn open<B: CommBackend>(
    library: RankwiseBytes,
    backend_out: *mut Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: `library`, `backend_out` and the report are valid during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            let library = (library.len > 0).then(|| OsStr::from_bytes(library.as_slice()));
            let backend = B::open(library)?;
            let info = ExportedInfo::new(backend.info());
            backend_out.write(into_handle(ExportedBackend { backend, info }));
            Ok(())
        })
    }
}

unsafe extern "C" fn info<B: CommBackend>(backend: Handle) -> *const RankwiseInfo {
    // SAFETY: the handle came from `open::<B>`, and has not been closed (handle rule).
    unsafe { &raw const (*backend.cast::<ExportedBackend<B>>()).info.raw }
}

unsafe extern "C" fn create<B: CommBackend>(
    backend: Handle,
    init: *const RankwiseInit,
    comm_out: *mut Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the backend is live (handle rule). `init`, `comm_out` and the report are valid during
    // this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            with_imported_init(init, &mut |init| {
                let comm = as_backend::<B>(backend).create(init)?;
                comm_out.write(into_handle(comm));
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn launch<B: CommBackend>(
    backend: Handle,
    comm: Handle,
    launch: *const RankwiseLaunch,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule), and `launch` and the report are valid during this
    // call (borrow rule). The host meets the conditions of `CommBackend::launch` (trait rule).
    unsafe {
        catch_and_report(report, || {
            with_imported_launch(launch, |launch| {
                as_backend::<B>(backend).launch(as_comm::<B>(comm), launch)
            })
        })
    }
}

unsafe extern "C" fn is_recv_posted<B: CommBackend>(
    backend: Handle,
    comm: Handle,
    peer: usize,
    is_posted_out: *mut bool,
) -> bool {
    // SAFETY: both handles are live (handle rule), and `is_posted_out` is valid during this call (borrow rule).
    catch_and_log(|| unsafe {
        let answer = as_backend::<B>(backend).is_recv_posted(as_comm::<B>(comm), peer);
        is_posted_out.write(answer == Some(true));
        answer.is_some()
    })
}

unsafe extern "C" fn alloc<B: CommBackend>(
    backend: Handle,
    comm: Handle,
    bytes: usize,
    deadline: *const RankwiseDeadline,
    memory_out: *mut RankwiseRegisteredMemory,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule), and the other pointers are valid during this call (borrow
    // rule). The host meets the conditions of `CommBackend::alloc` (trait rule).
    unsafe {
        catch_and_report(report, || {
            with_imported_deadline(deadline, |deadline| {
                let memory = as_backend::<B>(backend).alloc(as_comm::<B>(comm), bytes, deadline)?;
                if let Some(memory) = memory {
                    export_memory(memory, &mut *memory_out);
                }
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn destroy<B: CommBackend>(
    backend: Handle,
    comm: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule), and the report is this call's (borrow rule).
    unsafe { catch_and_report(report, || as_backend::<B>(backend).destroy(as_comm::<B>(comm))) }
}

unsafe extern "C" fn abort<B: CommBackend>(backend: Handle, comm: Handle) {
    // SAFETY: both handles are live, since the host calls this only before `free` (handle rule).
    catch_and_log(|| unsafe { as_backend::<B>(backend).abort(as_comm::<B>(comm)) });
}

unsafe extern "C" fn free<B: CommBackend>(_backend: Handle, comm: Handle) {
    // SAFETY: the handle is a boxed `B::Comm`, and this is the host's last use of it (handle rule).
    catch_and_log(|| drop(unsafe { Box::from_raw(comm.cast::<B::Comm>()) }));
}

unsafe extern "C" fn close<B: CommBackend>(backend: Handle) {
    // SAFETY: the handle is the box from `open::<B>`, and this is the host's last use of it (handle
    // rule).
    catch_and_log(|| drop(unsafe { Box::from_raw(backend.cast::<ExportedBackend<B>>()) }));
}

unsafe extern "C" fn health<B: CommBackend>(
    backend: Handle,
    comm: Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule), and the report is this call's (borrow rule).
    unsafe { catch_and_report(report, || as_backend::<B>(backend).health(as_comm::<B>(comm))) }
}

unsafe extern "C" fn dump<B: CommBackend>(
    backend: Handle,
    comm: Handle,
    collector: *mut RankwiseDump,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule). The collector and the report are valid during this
    // call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            let dump = as_backend::<B>(backend).dump(as_comm::<B>(comm))?;
            export_dump(&dump, collector);
            Ok(())
        })
    }
}

unsafe extern "C" fn split<B: CommBackend>(
    backend: Handle,
    parent: Handle,
    split: *const RankwiseSplit,
    child_out: *mut Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule). `split`, `child_out` and the report are valid
    // during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            with_imported_split(split, &mut |split| {
                let child = as_backend::<B>(backend).split(as_comm::<B>(parent), split)?;
                child_out.write(child.map_or(ptr::null_mut(), into_handle));
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn shrink<B: CommBackend>(
    backend: Handle,
    parent: Handle,
    split: *const RankwiseSplit,
    child_out: *mut Handle,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: both handles are live (handle rule). `split`, `child_out` and the report are valid
    // during this call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            with_imported_split(split, &mut |split| {
                let child = as_backend::<B>(backend).shrink(as_comm::<B>(parent), split)?;
                child_out.write(into_handle(child));
                Ok(())
            })
        })
    }
}

unsafe extern "C" fn device<B: CommBackend>(
    backend: Handle,
    ordinal: usize,
    device_out: *mut *const RankwiseDevice,
    report: *mut RankwiseReport,
) -> RankwiseStatus {
    // SAFETY: the backend is live (handle rule). `device_out` and the report are valid during this
    // call (borrow rule).
    unsafe {
        catch_and_report(report, || {
            let runtime = as_backend::<B>(backend).device(ordinal)?;
            device_out.write(export_device_or_null(runtime)?);
            Ok(())
        })
    }
}

fn export_device_or_null(runtime: Option<Arc<dyn DeviceRuntime>>) -> Result<*const RankwiseDevice> {
    match runtime {
        Some(runtime) => Ok(ExportedDevice::new(runtime)?.into_raw()),
        None => Ok(ptr::null()),
    }
}
