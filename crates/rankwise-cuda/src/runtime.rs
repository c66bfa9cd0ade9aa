//! [`DeviceRuntime`] for CUDA, as calls of the driver API.
//!
//! Streams and events are raw driver handles and not cudarc's types, because cudarc's first
//! `new_stream` synchronises the whole context and switches on its event tracking for the application.

use cudarc::driver::{result, sys};
use rankwise_backend::{DeviceId, DeviceRuntime, Event, Result, Stream};

use crate::{Cuda, KIND, failed};

/// `CU_STREAM_PER_THREAD`. The smaller handles, 0 and 1, both name the legacy default stream, and any
/// larger one is a stream that was created.
const STREAM_PER_THREAD: usize = 2;
/// Whether the GPU can read any host memory directly, as on Grace Hopper.
const SHARES_PAGE_TABLES: sys::CUdevice_attribute =
    sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;

impl Cuda {
    /// Makes a driver call with this context current. `action` goes into its [error](failed).
    #[inline]
    pub fn call(&self, action: &str, call: impl FnOnce() -> sys::CUresult) -> Result<()> {
        self.bind()?;
        call().result().map_err(failed(action))
    }

    /// Whether an asynchronous copy reads `memory` only when its stream reaches it. If not, the driver
    /// copies `memory` to a staging buffer before the call returns.
    fn is_read_in_place(&self, memory: &[u8]) -> Result<bool> {
        let shares_page_tables = self.context.attribute(SHARES_PAGE_TABLES);
        if shares_page_tables.map_err(failed("describe the GPU"))? == 1 {
            return Ok(true);
        }
        // Pinned and managed memory have a memory type, and pageable memory has none. The other calls
        // that tell them apart fail for pageable memory, which compute-sanitizer would report.
        let mut attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        let mut memory_type = 0_u32;
        let mut value = (&raw mut memory_type).cast();
        // SAFETY: the driver only looks the address up and does not read it. It writes one unsigned
        // int through `value`, which points to `memory_type`.
        self.call("look up an address", || unsafe {
            sys::cuPointerGetAttributes(1, &mut attribute, &mut value, memory.as_ptr() as _)
        })?;
        Ok(memory_type != 0)
    }
}

// SAFETY: the trait requires the stream order and the events of CUDA, and each method is the driver
// call of the same meaning. `is_done` returns true only if `cuEventQuery` succeeds.
unsafe impl DeviceRuntime for Cuda {
    fn id(&self) -> DeviceId {
        DeviceId::new(KIND, self.context.ordinal())
    }

    fn uuid(&self) -> Result<String> {
        let uuid = result::device::get_uuid(self.context.cu_device());
        let bytes = uuid.map_err(failed("identify the GPU"))?.bytes;
        Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    // cudarc's `bind_to_thread` would consume an error that cudarc has saved for the application.
    fn bind(&self) -> Result<()> {
        let context = self.context.cu_ctx();
        if result::ctx::get_current() == Ok(Some(context)) {
            return Ok(());
        }
        // A link may connect, and so allocate, while the application captures a graph on another thread.
        // In any other mode that would end the capture.
        if rankwise_util::thread::is_background_thread() {
            let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the driver only exchanges a local variable with this thread's capture mode.
            unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
        }
        // SAFETY: `self` holds a reference to the context, so the handle is live.
        unsafe { result::ctx::set_current(context) }.map_err(failed("select the GPU"))
    }

    fn is_per_thread(&self, stream: Stream) -> bool {
        stream.0.addr() == STREAM_PER_THREAD
    }

    unsafe fn is_capturing(&self, stream: Stream) -> bool {
        // The legacy default stream cannot capture, and asking it would end another stream's capture.
        if stream.0.addr() < STREAM_PER_THREAD {
            return false;
        }
        if self.is_per_thread(stream) {
            // This handle refers to a stream of whichever context is current.
            let Ok(()) = self.bind() else { return false };
        }
        // SAFETY: the caller passes a live stream of this GPU.
        let status = unsafe { result::stream::is_capturing(stream.0.cast()) };
        status
            .is_ok_and(|status| status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    unsafe fn allocate(&self, bytes: usize, stream: Stream) -> Result<*mut u8> {
        let mut ptr = 0;
        // SAFETY: the caller passes a live stream of this GPU, and the driver writes one address to
        // `ptr`.
        self.call("allocate memory", || unsafe {
            if self.context.has_async_alloc() {
                sys::cuMemAllocAsync(&mut ptr, bytes, stream.0.cast())
            } else {
                sys::cuMemAlloc_v2(&mut ptr, bytes)
            }
        })?;
        Ok(ptr as *mut u8)
    }

    unsafe fn free(&self, ptr: *mut u8, stream: Stream) -> Result<()> {
        // SAFETY: the caller passes a live stream, and an allocation that only the work now in that
        // stream still uses. `cuMemFreeAsync` frees it after that work, and `cuMemFree` waits for
        // the whole GPU.
        self.call("free memory", || unsafe {
            if self.context.has_async_alloc() {
                sys::cuMemFreeAsync(ptr as _, stream.0.cast())
            } else {
                sys::cuMemFree_v2(ptr as _)
            }
        })
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8], stream: Stream) -> Result<()> {
        let must_wait = self.is_read_in_place(from)?;
        // SAFETY: the caller passes a live stream, and a `to` that lasts until the copy is done.
        // The driver either stages `from` before it returns, or the copy is waited for below.
        self.call("copy to the GPU", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to as _, from.as_ptr().cast(), from.len(), stream.0.cast())
        })?;
        if must_wait {
            // SAFETY: the caller passes a live stream of this GPU.
            self.call("copy to the GPU", || unsafe { sys::cuStreamSynchronize(stream.0.cast()) })?;
        }
        Ok(())
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8, stream: Stream) -> Result<()> {
        // SAFETY: the caller passes a live stream of this GPU.
        let synchronize = || unsafe { sys::cuStreamSynchronize(stream.0.cast()) };
        // The stream is drained first, because a copy to pageable memory blocks other threads' driver
        // calls for as long as it waits.
        self.call("finish a stream", synchronize)?;
        // SAFETY: the caller passes a live stream, and a `from` that lasts until the copy is done.
        // `to` outlives the copy, which is waited for below.
        self.call("copy from the GPU", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from as _, to.len(), stream.0.cast())
        })?;
        self.call("copy from the GPU", synchronize)
    }

    unsafe fn copy(
        &self,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller passes a live stream, and two disjoint places on this GPU that last
        // until the copy is done.
        self.call("copy on the GPU", || unsafe {
            sys::cuMemcpyDtoDAsync_v2(to as _, from as _, bytes, stream.0.cast())
        })
    }

    fn create_stream(&self) -> Result<Stream> {
        self.bind()?;
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking);
        Ok(Stream(stream.map_err(failed("make a stream"))?.cast()))
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        // SAFETY: the caller passes a live stream from `create_stream`. The driver lets its queued
        // work finish.
        let _ = self.call("free a stream", || unsafe { sys::cuStreamDestroy_v2(stream.0.cast()) });
    }

    fn create_event(&self) -> Result<Event> {
        self.bind()?;
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
        Ok(Event(event.map_err(failed("make an event"))?.cast()))
    }

    unsafe fn destroy_event(&self, event: Event) {
        // SAFETY: the caller passes a live event from `create_event`. The driver lets the waits
        // that are queued for it finish.
        let _ = self.call("free an event", || unsafe { sys::cuEventDestroy_v2(event.0.cast()) });
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the caller passes a live event and a live stream of this GPU.
        let record = || unsafe { sys::cuEventRecord(event.0.cast(), stream.0.cast()) };
        // A created stream knows its context, so this fast path saves the call that binds it. The
        // default streams need the context bound, and any failure is retried that way too.
        if stream.0.addr() > STREAM_PER_THREAD {
            let status = record();
            if status == sys::CUresult::CUDA_SUCCESS {
                return Ok(());
            }
        }
        self.call("record an event", record)
    }

    unsafe fn wait(&self, stream: Stream, event: Event) -> Result<()> {
        // SAFETY: the caller passes a live stream and a live event of this GPU.
        self.call("order two streams", || unsafe {
            sys::cuStreamWaitEvent(stream.0.cast(), event.0.cast(), 0)
        })
    }

    unsafe fn is_done(&self, event: Event) -> Result<bool> {
        self.bind()?;
        // In any other mode, the query would end a graph capture that is under way on any thread.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the caller passes a live event of this GPU. The second exchange restores this
        // thread's capture mode.
        let status = unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            let status = sys::cuEventQuery(event.0.cast());
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            status
        };
        match status {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => code.result().map(|()| true).map_err(failed("finish its work")),
        }
    }
}
