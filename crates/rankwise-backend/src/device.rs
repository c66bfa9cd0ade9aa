//! What rankwise needs from an accelerator: an identity, memory, streams and events.

use std::ffi::c_void;
use std::fmt;

use crate::{RawBuffer, Result};

/// Which memory a buffer lives in: the host's, or that of one device of this process.
#[derive(Clone, Copy, Debug, Eq)]
pub struct DeviceId(
    /// The device's kind and ordinal, or `None` for the host.
    Option<(&'static str, usize)>,
);

// Every collective compares device ids. The two kinds nearly always have the same address, so
// comparing the pointers first saves comparing the text.
impl PartialEq for DeviceId {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self.0, other.0) {
            (Some((kind, ordinal)), Some((other_kind, other_ordinal))) => {
                ordinal == other_ordinal && (std::ptr::eq(kind, other_kind) || kind == other_kind)
            }
            (None, None) => true,
            _ => false,
        }
    }
}

impl std::hash::Hash for DeviceId {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl DeviceId {
    /// The host.
    pub const HOST: Self = Self(None);

    /// Device number `ordinal` of a `kind`, such as `"cuda"`.
    pub const fn new(kind: &'static str, ordinal: usize) -> Self {
        Self(Some((kind, ordinal)))
    }

    /// The family of hardware: `"host"`, `"cuda"` or a vendor's own word.
    pub fn kind(self) -> &'static str {
        self.0.map_or("host", |(kind, _)| kind)
    }

    /// The device's number among those of its kind; 0 for the host.
    pub fn ordinal(self) -> usize {
        self.0.map_or(0, |(_, ordinal)| ordinal)
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some((kind, ordinal)) => write!(f, "{kind}:{ordinal}"),
            None => f.write_str("host"),
        }
    }
}

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);

        // SAFETY: the pointer is an opaque id. Only a `DeviceRuntime` acts on it, and any thread may
        // call a runtime's methods.
        unsafe impl Send for $name {}
        // SAFETY: a shared reference only lets another thread copy the id, which `Send` allows.
        unsafe impl Sync for $name {}
    };
}

handle! {
    /// A device's handle for an ordered queue of work, such as a `CUstream`.
    Stream
}

handle! {
    /// A device's handle for a point in a stream, such as a `CUevent`.
    Event
}

impl Stream {
    /// A device's default stream, and the placeholder on the host.
    pub const DEFAULT: Self = Self(std::ptr::null_mut());
}

/// Memory, streams and events of one device. Any thread may call any method.
///
/// Streams and events behave as CUDA's do. A wait refers to the event's most recent record at the time
/// of the call, and destroying a handle lets the work that is already queued finish.
///
/// # Safety
/// rankwise uses events to decide when a buffer may be freed. So an implementation must run work in
/// stream order, and report an event as done only when the work before it is.
///
/// Callers of the unsafe methods must pass live handles of this device, and memory that stays valid
/// until the stream has finished with it.
#[allow(clippy::missing_safety_doc, reason = "one contract, stated above, covers every method")]
pub unsafe trait DeviceRuntime: fmt::Debug + Send + Sync + 'static {
    /// The device's name within this process.
    fn id(&self) -> DeviceId;

    /// A name for the physical device that is the same in every process, such as its UUID.
    fn uuid(&self) -> Result<String>;

    /// Makes this the calling thread's current device. The group does so before it calls a backend.
    fn bind(&self) -> Result<()> {
        Ok(())
    }

    /// Whether `stream` names a different stream on each thread, as `CU_STREAM_PER_THREAD` does.
    fn is_per_thread(&self, _stream: Stream) -> bool {
        false
    }

    /// Whether work in `stream` is now captured into a graph instead of being run.
    unsafe fn is_capturing(&self, _stream: Stream) -> bool {
        false
    }

    /// Allocates `bytes` (never 0), aligned for any element, for use in the order of `stream`.
    unsafe fn allocate(&self, bytes: usize, stream: Stream) -> Result<*mut u8>;

    /// Frees an allocation once the work now in `stream` is done.
    unsafe fn free(&self, ptr: *mut u8, stream: Stream) -> Result<()>;

    /// Queues a copy from the host, and returns when `from` is no longer needed.
    unsafe fn upload(&self, to: *mut u8, from: &[u8], stream: Stream) -> Result<()>;

    /// Copies to the host after the work now in `stream`, and returns when that is done.
    unsafe fn download(&self, to: &mut [u8], from: *const u8, stream: Stream) -> Result<()>;

    /// Queues a copy between disjoint places on the device.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, stream: Stream)
    -> Result<()>;

    /// Makes a stream that never synchronises implicitly with another. This does not wait for the
    /// device.
    fn create_stream(&self) -> Result<Stream>;

    /// Releases a stream from [`create_stream`](Self::create_stream).
    unsafe fn destroy_stream(&self, stream: Stream);

    /// Makes an event, which counts as done until it is recorded.
    fn create_event(&self) -> Result<Event>;

    /// Releases an event.
    unsafe fn destroy_event(&self, event: Event);

    /// Records `event` after the work now in `stream`, as `cuEventRecord` does.
    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()>;

    /// Makes later work in `stream` wait for `event`, without blocking the host.
    #[doc(alias = "stream_wait", alias = "cuStreamWaitEvent")]
    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()>;

    /// Whether the work before `event` is done. This must not disturb another thread's graph
    /// capture.
    #[doc(alias = "query", alias = "cuEventQuery")]
    unsafe fn is_done(&self, event: Event) -> Result<bool>;
}

/// Copies `from` to `to` in the order of `stream`, or at once if `device` is `None` for the host.
///
/// # Safety
/// Both are in that memory, equally long, and equal or disjoint. They stay valid until the copy is made.
/// `stream` is a live stream of the device.
pub unsafe fn copy(
    device: Option<&dyn DeviceRuntime>,
    to: RawBuffer,
    from: RawBuffer,
    stream: Stream,
) -> Result<()> {
    if to.is_empty() || to.ptr() == from.ptr() {
        return Ok(());
    }
    let Some(runtime) = device else {
        // SAFETY: the slices must be valid host memory and must not alias. The caller promises that
        // they are valid and equal or disjoint, and the equal case has returned above.
        unsafe { to.as_bytes_mut().copy_from_slice(from.as_bytes()) };
        return Ok(());
    };
    // SAFETY: the runtime needs disjoint memory that stays valid. The caller promises that it is valid
    // and equal or disjoint, and the equal case has returned above.
    unsafe { runtime.copy(to.ptr(), from.ptr(), to.byte_len(), stream) }
}
