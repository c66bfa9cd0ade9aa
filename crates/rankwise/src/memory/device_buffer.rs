//! Owned memory on any device.

use std::alloc::{self, Layout};
use std::sync::Arc;

use rankwise_backend::{DType, Element, Error, RawBuffer, Result, Scalar};

use super::host_slices::with_writable;
use super::use_tracker::UseTracker;
use super::{Buffer, BufferMut, Device, Memory, Registration};
use crate::util::error::invalid_argument;

/// Host memory is aligned to a cache line, so that vector loads do not straddle two.
const HOST_ALIGNMENT: usize = 64;

/// Elements on any [`Device`], for programs that run on every backend.
///
/// It is allocated, copied and freed in the order of its device's stream.
#[derive(Debug)]
pub struct DeviceBuffer {
    raw: RawBuffer,
    /// Its stream is the buffer's owner stream.
    device: Device,
    uses: UseTracker,
    /// Present if the memory is from a group's `alloc`.
    registration: Option<Arc<Registration>>,
}

// SAFETY: the raw pointer is to memory that this value alone owns, and any thread may free it.
unsafe impl Send for DeviceBuffer {}
// SAFETY: a shared reference only reads the memory, and `UseTracker` locks its own state.
unsafe impl Sync for DeviceBuffer {}

fn layout(dtype: DType, len: usize) -> Result<Layout> {
    let too_long = || invalid_argument(format!("{dtype}[{len}] is too long to allocate"));
    let bytes = len.checked_mul(dtype.size()).ok_or_else(too_long)?;
    Layout::from_size_align(bytes, HOST_ALIGNMENT).map_err(|_| too_long())
}

/// Like `vec![0; len]`, but running out of memory is an error and does not abort the process.
fn try_zeros<T: Scalar>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|cause| Error::system("allocate host memory", cause))?;
    values.resize(len, T::zeroed());
    Ok(values)
}

impl DeviceBuffer {
    /// `len` zeros of `dtype`.
    pub fn zeroed(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        let mut buffer = Self::scratch(device, dtype, len)?;
        if !device.is_host() {
            buffer.write_bytes(&try_zeros(buffer.raw.byte_len())?)?;
        }
        Ok(buffer)
    }

    /// A copy of `values`.
    pub fn from_slice<T: Scalar>(device: &Device, values: &[T]) -> Result<Self> {
        let mut buffer = Self::scratch(device, T::SCALAR_TYPE, values.len())?;
        buffer.write_bytes(bytemuck::cast_slice(values))?;
        Ok(buffer)
    }

    /// Memory that is zeroed on the host, and has any contents on a device.
    pub(crate) fn scratch(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        // SAFETY: this allocator initialises the memory.
        unsafe { Self::allocate(device, dtype, len, alloc::alloc_zeroed) }
    }

    /// # Safety
    /// `allocate_on_host` is a function of the global allocator. Unless it initialises the memory, the caller does.
    unsafe fn allocate(
        device: &Device,
        dtype: DType,
        len: usize,
        allocate_on_host: unsafe fn(Layout) -> *mut u8,
    ) -> Result<Self> {
        let layout = layout(dtype, len)?;
        let uses = UseTracker::new(device)?;
        let ptr = match device.runtime() {
            _ if len == 0 => RawBuffer::empty(dtype).ptr(),
            // SAFETY: the size must not be zero, and the first arm has taken that case. `device`
            // keeps the stream alive.
            Some(runtime) => unsafe { runtime.allocate(layout.size(), device.stream()) }?,
            // SAFETY: the size must not be zero, and the first arm has taken that case.
            None => unsafe { allocate_on_host(layout) },
        };
        if ptr.is_null() {
            let action = format!("allocate {} bytes", layout.size());
            return Err(Error::system(action, "out of memory"));
        }
        let buffer = Self {
            raw: RawBuffer::new(ptr, len, dtype),
            device: device.clone(),
            uses,
            registration: None,
        };
        // The allocation counts as the first use, which a use on another thread has to wait for.
        buffer.on_owner_stream(|| Ok(()))?;
        Ok(buffer)
    }

    /// Fails if no buffer could be that long.
    pub(crate) fn check_len(dtype: DType, len: usize) -> Result<()> {
        layout(dtype, len).map(drop)
    }

    /// Zeros in registered memory.
    ///
    /// # Safety
    /// `raw` is not empty, and lies within the memory of `registration`, which is on `device`. Nothing else uses
    /// that memory.
    pub(crate) unsafe fn registered(
        device: &Device,
        raw: RawBuffer,
        registration: Arc<Registration>,
    ) -> Result<Self> {
        let uses = UseTracker::new(device)?;
        let mut buffer =
            Self { raw, device: device.clone(), uses, registration: Some(registration) };
        if device.is_host() {
            // SAFETY: the caller promises host memory that nothing else uses.
            unsafe { raw.ptr().write_bytes(0, raw.byte_len()) };
        } else {
            buffer.write_bytes(&try_zeros(raw.byte_len())?)?;
        }
        Ok(buffer)
    }

    /// A copy of `source`, which must be on `device` too.
    pub(crate) fn copy_of(device: &Device, source: Memory) -> Result<Self> {
        device.with_ordered_access(source, |from| {
            // SAFETY: the copy below initialises all of it, or else it is dropped unread.
            let copy = unsafe { Self::allocate(device, from.dtype(), from.len(), alloc::alloc) }?;
            // SAFETY: both must be on the device, equally long and disjoint. `from` was checked to be
            // on it, and `copy` is a new allocation of that length.
            copy.on_owner_stream(|| unsafe { device.copy(copy.raw, from) })?;
            Ok(copy)
        })
    }

    #[inline]
    fn on_owner_stream<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.uses.use_on_owner(&self.device, work)
    }

    /// Passes the memory to `queue`, which queues work on the stream of `device`, such as a kernel in
    /// a continuation. That work comes after the buffer's earlier uses and before its later ones, and
    /// holds up no other stream meanwhile.
    ///
    /// Only a caller that has the buffer to itself may write through the pointer.
    pub fn use_on<R>(
        &self,
        device: &Device,
        queue: impl FnOnce(RawBuffer) -> Result<R>,
    ) -> Result<R> {
        let raw = *self.memory().check(device.id())?;
        if device.stream() == self.device.stream() {
            return self.on_owner_stream(|| queue(raw));
        }
        if device.is_capturing() {
            self.uses.check_idle_for_capture()?;
            return queue(raw);
        }
        self.uses.begin_foreign_use(&self.device, device)?;
        let result = queue(raw);
        // The use is recorded even after an error, since some work may have been queued.
        self.follow(device)?;
        result
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.raw.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.raw.is_empty()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.raw.dtype()
    }

    /// Replaces all the contents.
    pub fn write_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let given = bytes.len();
        let size = self.raw.byte_len();
        if given != size {
            return Err(invalid_argument(format!("{given} bytes cannot fill a buffer of {size}")));
        }
        self.on_owner_stream(|| match self.device.runtime() {
            _ if size == 0 => Ok(()),
            // SAFETY: the target must hold `bytes` and outlive the copy. It has that length, and is
            // freed only in the order of this stream.
            Some(runtime) => unsafe { runtime.upload(self.raw.ptr(), bytes, self.device.stream()) },
            None => {
                // SAFETY: this is initialised host memory, and `&mut self` excludes other access.
                unsafe { self.raw.as_bytes_mut() }.copy_from_slice(bytes);
                Ok(())
            }
        })
    }

    /// Copies the contents to the host, once the work in the device's stream is done.
    ///
    /// `T` is the element type, or `u8` for the bytes of any type. A stream reports success even if
    /// its operation was aborted, so [`check`](crate::ProcessGroup::check) the group afterwards.
    pub fn to_vec<T: Scalar>(&self) -> Result<Vec<T>> {
        self.check_readable_as(T::SCALAR_TYPE)?;
        let mut values = try_zeros::<T>(self.raw.byte_len() / size_of::<T>())?;
        // SAFETY: `with_writable` lends the memory of `values`, and allows any bytes in it.
        with_writable(&mut values, |raw| self.read_bytes(unsafe { raw.as_bytes_mut() }))?;
        Ok(values)
    }

    /// The elements of a buffer on the host. `T` is the element type, or `u8` for the bytes of any type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.check_viewable_as(T::DTYPE)?;
        // SAFETY: this is initialised host memory, and `&self` excludes writers.
        Ok(bytemuck::try_cast_slice(unsafe { self.raw.as_bytes() }).unwrap_or_default())
    }

    /// Like [`as_slice`](Self::as_slice), for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.check_viewable_as(T::DTYPE)?;
        // SAFETY: this is initialised host memory, and `&mut self` excludes other access.
        Ok(bytemuck::try_cast_slice_mut(unsafe { self.raw.as_bytes_mut() }).unwrap_or_default())
    }

    /// After this check, a cast of the bytes can fail only for an empty buffer, whose slice is unaligned.
    fn check_viewable_as(&self, dtype: DType) -> Result<()> {
        if !self.device.is_host() {
            let device = self.device.id();
            let message = format!("the buffer is in {device} memory; copy it with to_vec");
            return Err(invalid_argument(message));
        }
        self.check_readable_as(dtype)
    }

    fn check_readable_as(&self, dtype: DType) -> Result<()> {
        if dtype != self.dtype() && dtype != DType::U8 {
            return Err(invalid_argument(format!(
                "the buffer holds {}, not {dtype}",
                self.dtype()
            )));
        }
        Ok(())
    }

    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        let bytes = &mut bytes[..self.raw.byte_len()];
        self.on_owner_stream(|| match self.device.runtime() {
            _ if bytes.is_empty() => Ok(()),
            // SAFETY: the source must be as long as `bytes`, which was cut to its length above. It is
            // borrowed until the download returns.
            Some(runtime) => unsafe {
                runtime.download(bytes, self.raw.ptr(), self.device.stream())
            },
            None => {
                // SAFETY: this is initialised host memory, and `&self` excludes writers.
                bytes.copy_from_slice(unsafe { self.raw.as_bytes() });
                Ok(())
            }
        })
    }

    #[inline]
    fn lend<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        if let Some(registration) = &self.registration {
            registration.check_not_exposed()?;
        }
        self.on_owner_stream(|| access(self.memory()))
    }

    #[inline]
    fn memory(&self) -> Memory {
        Memory::new(self.raw, self.device.id()).with_stream(self.device.stream())
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.is_empty() || self.uses.has_unrecorded_use() {
            return;
        }
        if let Some(registration) = &self.registration {
            // If this fails, the memory is leaked.
            let _ = self.on_owner_stream(|| registration.record_last_use());
        } else if let Some(runtime) = self.device.runtime() {
            // SAFETY: the memory must be this runtime's, and no later work may use it. `allocate`
            // got it there, and the owner stream first waits for its uses on other streams.
            let free = || unsafe { runtime.free(self.raw.ptr(), self.device.stream()) };
            // If the stream cannot be made to wait, the memory is leaked.
            let _ = self.on_owner_stream(free);
        } else if let Ok(layout) = layout(self.dtype(), self.len()) {
            // SAFETY: `allocate` got the memory from the global allocator, with this same layout.
            unsafe { alloc::dealloc(self.raw.ptr(), layout) }
        }
    }
}

// SAFETY: the memory stays in place, and is freed in the order of the stream that `memory` names.
// `follow` returns true only after it has recorded an event that later uses and the drop wait for.
unsafe impl Buffer for DeviceBuffer {
    #[inline]
    fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.lend(access)
    }

    fn follow(&self, device: &Device) -> Result<bool> {
        if device.is_host() || device.id() != self.device.id() || device.is_capturing() {
            return Ok(false);
        }
        self.uses.record_foreign_use(device)?;
        Ok(true)
    }
}

// SAFETY: nothing else may read the memory during `access`, and `&mut self` ensures that.
unsafe impl BufferMut for DeviceBuffer {
    #[inline]
    fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
        self.lend(access)
    }

    fn follow_mut(&mut self, device: &Device) -> Result<bool> {
        self.follow(device)
    }
}
