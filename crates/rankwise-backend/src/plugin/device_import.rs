//! Presents the other side's `RankwiseDevice` as a [`DeviceRuntime`].

use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, ptr};

use super::abi::RankwiseDevice;
use super::data::read_sized;
use super::report::call_with_report;
use crate::{DeviceId, DeviceRuntime, Error, ErrorKind, Event, Result, Stream};

/// One counted reference to a device of the other side. Dropping this releases it.
pub(super) struct ImportedDevice {
    /// A copy of the other side's table.
    raw: RankwiseDevice,
    id: DeviceId,
    /// Whatever must outlive the reference. For a plugin's own device, that is the open backend.
    _keep_alive: Box<dyn Send + Sync>,
}

// SAFETY: any thread may call a device's functions, `release` among them (thread rule).
unsafe impl Send for ImportedDevice {}
// SAFETY: calls to a device's functions may overlap (thread rule), and `raw` never changes.
unsafe impl Sync for ImportedDevice {}

impl ImportedDevice {
    /// Takes a new reference to a device that the other side has only lent. Null gives `None`.
    ///
    /// # Safety
    /// `raw` is null or points to a live device.
    pub unsafe fn retain(raw: *const RankwiseDevice) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: the struct starts with its size, and every field may be zero or null.
        let table = unsafe { read_sized(raw) };
        if let Some(retain) = table.retain {
            // SAFETY: the device is live, and this is its own context (handle rule).
            unsafe { retain(table.context) };
        }
        // SAFETY: the reference that was just taken passes to the result.
        unsafe { Self::from_raw(raw, Box::new(())) }
    }

    /// Takes over a reference that the other side has given to this one. Null gives `None`.
    ///
    /// # Safety
    /// `raw` is null, or points to a device to which the caller owns one reference.
    pub unsafe fn from_raw(
        raw: *const RankwiseDevice,
        keep_alive: Box<dyn Send + Sync>,
    ) -> Result<Option<Arc<dyn DeviceRuntime>>> {
        if raw.is_null() {
            return Ok(None);
        }
        // SAFETY: the struct starts with its size, and every field may be zero or null.
        let raw = unsafe { read_sized(raw) };
        // SAFETY: a device's strings are valid while a reference to it is held.
        let kind = unsafe { raw.kind.to_string_lossy() };
        let id = DeviceId::new(intern_kind(kind), raw.ordinal);
        // This comes before the check, so that the reference is released if the check fails.
        let device = Self { raw, id, _keep_alive: keep_alive };
        check_required_functions(&device.raw)?;
        Ok(Some(Arc::new(device)))
    }
}

fn check_required_functions(raw: &RankwiseDevice) -> Result<()> {
    let required = [
        ("allocate", raw.allocate.is_some()),
        ("free", raw.free.is_some()),
        ("upload", raw.upload.is_some()),
        ("download", raw.download.is_some()),
        ("copy", raw.copy.is_some()),
        ("create_stream", raw.create_stream.is_some()),
        ("destroy_stream", raw.destroy_stream.is_some()),
        ("create_event", raw.create_event.is_some()),
        ("destroy_event", raw.destroy_event.is_some()),
        ("record", raw.record.is_some()),
        ("wait", raw.wait.is_some()),
        ("is_done", raw.is_done.is_some()),
    ];
    for (name, is_present) in required {
        if !is_present {
            return Err(missing_function(name));
        }
    }
    Ok(())
}

fn missing_function(name: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the plugin's device has no `{name}` function"))
}

/// Makes the `&'static str` that a [`DeviceId`] needs. A process sees only a few kinds of device, so
/// leaking each name once is harmless.
fn intern_kind(kind: String) -> &'static str {
    static KINDS: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());
    let mut kinds = KINDS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = kinds.iter().find(|known| **known == kind) {
        return known;
    }
    let leaked: &'static str = kind.leak();
    kinds.push(leaked);
    leaked
}

/// Calls a function of the table that can fail, adding the context before the given arguments and a
/// report after them. Use it only in the trait method of the same name.
macro_rules! call_device {
    ($self:ident.$name:ident($($arg:expr),*)) => {{
        let function = $self.raw.$name.ok_or_else(|| missing_function(stringify!($name)))?;
        // SAFETY: our reference keeps the context live (handle rule). The function has the conditions
        // of the trait method that this is used in, whose caller meets them (trait rule).
        call_with_report(|report| unsafe { function($self.raw.context, $($arg,)* report) })
    }};
}

// SAFETY: each method forwards to the other side's function of the same name, which must keep stream
// order and report events as this trait requires (trait rule).
unsafe impl DeviceRuntime for ImportedDevice {
    fn id(&self) -> DeviceId {
        self.id
    }

    fn uuid(&self) -> Result<String> {
        // SAFETY: a device's strings are valid while a reference to it is held, and `self` holds one.
        Ok(unsafe { self.raw.uuid.to_string_lossy() })
    }

    fn bind(&self) -> Result<()> {
        if self.raw.bind.is_none() {
            return Ok(());
        }
        call_device!(self.bind())
    }

    fn is_per_thread(&self, stream: Stream) -> bool {
        let Some(is_per_thread) = self.raw.is_per_thread else { return false };
        // SAFETY: our reference keeps the context live (handle rule). The trait's method is safe, so
        // the function must accept any stream (trait rule).
        unsafe { is_per_thread(self.raw.context, stream.0) }
    }

    unsafe fn is_capturing(&self, stream: Stream) -> bool {
        let Some(is_capturing) = self.raw.is_capturing else { return false };
        // SAFETY: our reference keeps the context live (handle rule), and the caller passes a live
        // stream.
        unsafe { is_capturing(self.raw.context, stream.0) }
    }

    unsafe fn allocate(&self, bytes: usize, stream: Stream) -> Result<*mut u8> {
        let mut ptr = ptr::null_mut();
        call_device!(self.allocate(bytes, stream.0, &mut ptr))?;
        Ok(ptr.cast())
    }

    unsafe fn free(&self, ptr: *mut u8, stream: Stream) -> Result<()> {
        call_device!(self.free(ptr.cast(), stream.0))
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8], stream: Stream) -> Result<()> {
        call_device!(self.upload(to.cast(), from.as_ptr().cast(), from.len(), stream.0))
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8, stream: Stream) -> Result<()> {
        let bytes = to.len();
        call_device!(self.download(to.as_mut_ptr().cast(), from.cast(), bytes, stream.0))
    }

    unsafe fn copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        call_device!(self.copy(to.cast(), from.cast(), bytes, stream.0))
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut stream = ptr::null_mut();
        call_device!(self.create_stream(&mut stream))?;
        Ok(Stream(stream))
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        if let Some(destroy_stream) = self.raw.destroy_stream {
            // SAFETY: our reference keeps the context live (handle rule), and the caller passes a live
            // stream of this device.
            unsafe { destroy_stream(self.raw.context, stream.0) }
        }
    }

    fn create_event(&self) -> Result<Event> {
        let mut event = ptr::null_mut();
        call_device!(self.create_event(&mut event))?;
        Ok(Event(event))
    }

    unsafe fn destroy_event(&self, event: Event) {
        if let Some(destroy_event) = self.raw.destroy_event {
            // SAFETY: our reference keeps the context live (handle rule), and the caller passes a live
            // event of this device.
            unsafe { destroy_event(self.raw.context, event.0) }
        }
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        call_device!(self.record(event.0, stream.0))
    }

    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        call_device!(self.wait(event.0, stream.0))
    }

    unsafe fn is_done(&self, event: Event) -> Result<bool> {
        let mut is_done = false;
        call_device!(self.is_done(event.0, &mut is_done))?;
        Ok(is_done)
    }
}

impl Drop for ImportedDevice {
    fn drop(&mut self) {
        if let Some(release) = self.raw.release {
            // SAFETY: `self` owns one reference, and makes no call after this (handle rule).
            unsafe { release(self.raw.context) }
        }
    }
}

impl fmt::Debug for ImportedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ImportedDevice({})", self.id)
    }
}
