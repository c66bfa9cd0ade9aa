//! The host's side of the ABI: presents a table of C functions as a [`CommBackend`].

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, ptr};

use super::abi::{RankwiseBytes, RankwiseHost, RankwisePlugin, RankwiseSplit};
use super::data::Handle;
use super::deadline::export_deadline;
use super::device_import::ImportedDevice;
use super::dump::collect_dump;
use super::host::hosts_backends;
use super::info::import_info;
use super::init::{with_exported_init, with_exported_split};
use super::launch::with_exported_launch;
use super::memory::{NO_MEMORY, import_memory};
use super::report::call_with_report;
use super::table::{load_table, unusable_plugin};
use crate::{
    BackendInfo, CommBackend, Deadline, DeviceRuntime, Dump, Error, ErrorKind, Init, Launch,
    RegisteredMemory, Result, Split,
};

/// A backend in a shared library that [`export_backend!`](crate::export_backend) made, or that was
/// written against `rankwise_plugin.h`.
#[derive(Clone, Debug)]
pub struct Plugin {
    backend: Arc<OpenBackend>,
    info: BackendInfo,
}

/// A plugin's table, and the handle that its `open` returned. Every communicator and device of the
/// plugin holds a reference to this, so the backend is closed only after all of them are gone.
#[derive(Debug)]
struct OpenBackend {
    table: RankwisePlugin,
    handle: Handle,
}

// SAFETY: any thread may use a backend's handle, and close it (thread rule).
unsafe impl Send for OpenBackend {}
// SAFETY: calls on a backend may overlap (thread rule), and the fields never change.
unsafe impl Sync for OpenBackend {}

/// A communicator of a [`Plugin`].
pub struct PluginComm {
    backend: Arc<OpenBackend>,
    handle: Handle,
    size: usize,
    /// Locked during a split or a shrink, and set by a destroy. Those methods are safe to call, while
    /// a C plugin assumes that they never overlap or follow a destroy, so this side has to check.
    is_destroyed: Mutex<bool>,
}

// SAFETY: any thread may use a communicator's handle, and free it (thread rule).
unsafe impl Send for PluginComm {}
// SAFETY: the calls that must not overlap (thread rule) are guarded by `is_destroyed`, apart from
// `launch` and `alloc`, which are unsafe and leave that rule to their caller.
unsafe impl Sync for PluginComm {}

/// Calls a function of the table that can fail, adding the backend's handle before the given arguments
/// and a report after them. A function that the plugin lacks is unsupported. Use this only in the
/// trait method of the same name, and with the [`OpenBackend`] that made the communicator.
macro_rules! call_plugin {
    ($backend:expr, $name:ident($($arg:expr),*)) => {
        match $backend.table.$name {
            Some(function) => call_with_report(|report| {
                // SAFETY: the handles are live while their owners are borrowed (handle rule), and the
                // other pointers outlive the call (borrow rule). The function asks no more than the
                // trait method that this is used in (trait rule).
                unsafe { function($backend.handle, $($arg,)* report) }
            }),
            None => Err(Error::unsupported(stringify!($name))),
        }
    };
}

impl Plugin {
    /// Like [`load`](Self::load), with the table that the plugin is given.
    pub(crate) fn load_for(
        host: &'static RankwiseHost,
        path: &Path,
        library: Option<&OsStr>,
    ) -> Result<Self> {
        // The path is made absolute because the loader would search for a bare name. A leading `~` is
        // left in place, so that the error can point it out.
        let absolute = std::path::absolute(path).map_err(|cause| unusable_plugin(path, cause))?;
        let path = if path.starts_with("~") { path } else { &absolute };

        let backend = OpenBackend::open(load_table(path, host)?, library)
            .map_err(|error| error.context(format_args!("the plugin {}", path.display())))?;
        let mut info = backend.info().map_err(|reason| unusable_plugin(path, reason))?;
        if info.library.is_none() {
            info.library = Some(path.to_owned());
        }
        Ok(Self { backend: Arc::new(backend), info })
    }

    /// In a plugin, has its host open the backend that `selection` names. Gives `None` in a program, and
    /// if the host is too old for that.
    pub(crate) fn open_in_host(selection: &OsStr) -> Result<Option<Self>> {
        let Some(table) = hosts_backends() else { return Ok(None) };
        let backend = OpenBackend::open(table, Some(selection))?;
        let info = backend.info().map_err(|reason| Error::new(ErrorKind::Backend, reason))?;
        Ok(Some(Self { backend: Arc::new(backend), info }))
    }
}

impl OpenBackend {
    fn open(table: RankwisePlugin, library: Option<&OsStr>) -> Result<Self> {
        let open = table.open.ok_or_else(|| Error::unsupported("open"))?;
        let library = RankwiseBytes::borrowed(library.unwrap_or_default().as_bytes());
        let mut handle = ptr::null_mut();
        // SAFETY: the library's name, `handle` and the report outlive the call (borrow rule).
        call_with_report(|report| unsafe { open(library, &mut handle, report) })?;
        Ok(Self { table, handle })
    }

    fn info(&self) -> Result<BackendInfo, &'static str> {
        let raw = match self.table.info {
            // SAFETY: the handle is this table's, and is open until `self` is dropped (handle rule).
            Some(info) => unsafe { info(self.handle) },
            None => ptr::null(),
        };
        // SAFETY: `raw` is null or comes from `info`, and the backend is still open.
        unsafe { import_info(raw) }
    }
}

impl PluginComm {
    /// Takes ownership of a handle that the plugin returned. Null gives `None`.
    fn from_handle(backend: &Arc<OpenBackend>, handle: Handle, size: usize) -> Option<Self> {
        if handle.is_null() {
            return None;
        }
        Some(Self { backend: Arc::clone(backend), handle, size, is_destroyed: Mutex::new(false) })
    }

    /// Locks `is_destroyed` without waiting. Fails if it is locked or set.
    fn lock_if_usable(&self) -> Result<MutexGuard<'_, bool>> {
        match self.is_destroyed.try_lock() {
            Ok(is_destroyed) if !*is_destroyed => Ok(is_destroyed),
            _ => Err(invalid_argument("the communicator is destroyed, or in use by another call")),
        }
    }

    /// Runs a split or a shrink. `call` calls the plugin with the C form of `split`, and a place for
    /// the child's handle.
    fn create_child(
        &self,
        split: &Split<'_>,
        call: impl FnOnce(*const RankwiseSplit, &mut Handle) -> Result<()>,
    ) -> Result<Option<Self>> {
        let _lock = self.lock_if_usable()?;
        let mut child_size = 0;
        if let Some(child) = &split.child {
            // A C plugin indexes its arrays with these ranks, and does not check them.
            child_size = child.init.size();
            let are_in_parent = child.parent_ranks.iter().all(|&rank| rank < self.size);
            if child.parent_ranks.len() != child_size || !are_in_parent {
                return Err(invalid_argument(
                    "parent_ranks must give each member of the child a rank of the parent",
                ));
            }
        }
        let mut handle = ptr::null_mut();
        with_exported_split(split, |raw| call(raw, &mut handle))?;
        Ok(Self::from_handle(&self.backend, handle, child_size))
    }
}

fn invalid_argument(message: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn null_communicator() -> Error {
    Error::new(ErrorKind::Backend, "the plugin reported success, but gave a null communicator")
}

// Safe code can pass one plugin's communicator to another `Plugin`. So a call on a communicator goes
// through that communicator's own backend, and never through `self`.
impl CommBackend for Plugin {
    type Comm = PluginComm;

    /// Loads the plugin whose path is `path`; see [`load`](Self::load).
    fn open(path: Option<&OsStr>) -> Result<Self> {
        match path {
            Some(path) => Self::load(Path::new(path), None),
            None => Err(Error::new(ErrorKind::InvalidConfig, "name the plugin's file")),
        }
    }

    fn info(&self) -> BackendInfo {
        self.info.clone()
    }

    fn device(&self, ordinal: usize) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        if self.backend.table.device.is_none() {
            return Ok(None);
        }
        let mut device = ptr::null();
        call_plugin!(self.backend, device(ordinal, &mut device))?;
        // SAFETY: the plugin's `device` gives null, or a device with one reference for the host.
        unsafe { ImportedDevice::from_raw(device, Box::new(Arc::clone(&self.backend))) }
    }

    fn create(&self, init: &Init<'_>) -> Result<PluginComm> {
        let mut handle = ptr::null_mut();
        with_exported_init(init, |raw| call_plugin!(self.backend, create(raw, &mut handle)))?;
        PluginComm::from_handle(&self.backend, handle, init.size()).ok_or_else(null_communicator)
    }

    fn split(&self, parent: &PluginComm, split: &Split<'_>) -> Result<Option<PluginComm>> {
        parent.create_child(split, |raw, child_out| {
            call_plugin!(parent.backend, split(parent.handle, raw, child_out))
        })
    }

    fn shrink(&self, parent: &PluginComm, split: &Split<'_>) -> Result<PluginComm> {
        let child = parent.create_child(split, |raw, child_out| {
            call_plugin!(parent.backend, shrink(parent.handle, raw, child_out))
        })?;
        child.ok_or_else(null_communicator)
    }

    fn destroy(&self, comm: &PluginComm) -> Result<()> {
        *comm.lock_if_usable()? = true;
        call_plugin!(comm.backend, destroy(comm.handle))
    }

    fn abort(&self, comm: &PluginComm) {
        if let Some(abort) = comm.backend.table.abort {
            // SAFETY: `comm` keeps both handles live (handle rule), and `abort` may overlap any other
            // call (thread rule).
            unsafe { abort(comm.backend.handle, comm.handle) }
        }
    }

    fn dump(&self, comm: &PluginComm) -> Result<Dump> {
        collect_dump(|collector| call_plugin!(comm.backend, dump(comm.handle, collector)))
    }

    fn health(&self, comm: &PluginComm) -> Result<()> {
        if comm.backend.table.health.is_none() {
            return Ok(());
        }
        call_plugin!(comm.backend, health(comm.handle))
    }

    fn is_recv_posted(&self, comm: &PluginComm, peer: usize) -> Option<bool> {
        let ask = comm.backend.table.is_recv_posted.filter(|_| peer < comm.size)?;
        let mut is_posted = false;
        // SAFETY: `comm` keeps both handles live (handle rule), this call may overlap any other (thread rule),
        // and the plugin gets only a rank that it has.
        let can_tell = unsafe { ask(comm.backend.handle, comm.handle, peer, &mut is_posted) };
        can_tell.then_some(is_posted)
    }

    unsafe fn alloc(
        &self,
        comm: &PluginComm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        if comm.backend.table.alloc.is_none() {
            return Ok(None);
        }
        let deadline = export_deadline(deadline);
        let mut memory = NO_MEMORY;
        call_plugin!(comm.backend, alloc(comm.handle, bytes, deadline.as_ptr(), &mut memory))?;
        // SAFETY: the plugin's `alloc` has just written this, and the `Arc` keeps its backend open.
        Ok(unsafe { import_memory(memory, Box::new(Arc::clone(&comm.backend))) })
    }

    #[inline]
    unsafe fn launch(&self, comm: &PluginComm, launch: &Launch<'_>) -> Result<()> {
        with_exported_launch(launch, |raw| call_plugin!(comm.backend, launch(comm.handle, raw)))
    }
}

impl Drop for PluginComm {
    fn drop(&mut self) {
        if let Some(free) = self.backend.table.free {
            // SAFETY: `self` owns the handle, so no call on it is under way or follows (handle rule).
            unsafe { free(self.backend.handle, self.handle) }
        }
    }
}

impl Drop for OpenBackend {
    fn drop(&mut self) {
        if let Some(close) = self.table.close {
            // SAFETY: every communicator and device holds a reference to `self`, so all of them are
            // gone and this is the last call on the backend (handle rule).
            unsafe { close(self.handle) }
        }
    }
}

impl fmt::Debug for PluginComm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PluginComm").field(&self.handle).finish()
    }
}
