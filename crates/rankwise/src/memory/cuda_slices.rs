//! cudarc's slices and views as buffers.

use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, sys,
};
use rankwise_backend::{DeviceId, Element, RawBuffer, Result, Stream};
use rankwise_cuda::KIND;

use super::{Buffer, BufferMut, Device, Memory};

#[inline]
fn memory<T: Element>(ptr: sys::CUdeviceptr, len: usize, owner: &CudaStream) -> Memory {
    let device = DeviceId::new(KIND, owner.context().ordinal());
    Memory::new(RawBuffer::new(ptr as *mut u8, len, T::DTYPE), device)
        .with_stream(Stream(owner.cu_stream().cast()))
}

/// The stream of `device`, if cudarc's event tracking orders a slice's uses between it and `owner`.
fn tracked_stream<'a>(device: &'a Device, owner: &CudaStream) -> Option<&'a CudaStream> {
    let is_tracked = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
    let stream = device.as_cuda_stream()?;
    if is_tracked(stream) && is_tracked(owner) { Some(stream) } else { None }
}

// cudarc is told that the slice's own stream uses it, and the group orders that stream around the
// operation. So the order holds with cudarc's event tracking on or off. The guard records cudarc's
// event when it drops, which has to be after `access` has queued the operation.
macro_rules! buffers {
    (read: $($read:ty),*; write: $($write:ty),*) => {
        $(
            // SAFETY: cudarc keeps the memory in place and frees it in the order of the slice's stream,
            // which `memory` names. `follow` returns true only if cudarc has recorded the use.
            unsafe impl<T: Element> Buffer for $read {
                #[inline]
                fn with_raw<R>(&self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
                    let stream = DeviceSlice::stream(self);
                    let (ptr, _guard) = self.device_ptr(stream);
                    access(memory::<T>(ptr, self.len(), stream))
                }

                fn follow(&self, device: &Device) -> Result<bool> {
                    let Some(stream) = tracked_stream(device, DeviceSlice::stream(self)) else {
                        return Ok(false);
                    };
                    // Dropping cudarc's guard records the read.
                    drop(self.device_ptr(stream));
                    Ok(true)
                }
            }
        )*
        $(
            // SAFETY: nothing else may read the memory during `access`, and `&mut self` ensures that.
            unsafe impl<T: Element> BufferMut for $write {
                #[inline]
                fn with_raw_mut<R>(&mut self, access: impl FnOnce(Memory) -> Result<R>) -> Result<R> {
                    let stream = Arc::clone(DeviceSlice::stream(self));
                    let len = self.len();
                    let (ptr, _guard) = self.device_ptr_mut(&stream);
                    access(memory::<T>(ptr, len, &stream))
                }

                fn follow_mut(&mut self, device: &Device) -> Result<bool> {
                    let Some(stream) = tracked_stream(device, DeviceSlice::stream(self)) else {
                        return Ok(false);
                    };
                    // Dropping cudarc's guard records the write.
                    drop(self.device_ptr_mut(stream));
                    Ok(true)
                }
            }
        )*
    };
}

buffers! {
    read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>;
    write: CudaSlice<T>, CudaViewMut<'_, T>
}
