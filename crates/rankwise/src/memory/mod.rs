//! Devices, streams, events and buffers.
//!
//! A buffer on a device has an *owner stream*, on which its owner writes, reads and frees it. Work
//! on any other stream must be ordered with that one through events.

mod access;
mod buffer;
#[cfg(feature = "cuda")]
mod cuda_slices;
mod device;
mod device_buffer;
mod event;
mod host_slices;
mod registration;
mod use_tracker;

pub use self::buffer::{Buffer, BufferMut, Memory, RawSlice};
pub use self::device::Device;
pub use self::device_buffer::DeviceBuffer;
pub(crate) use self::event::Event;
pub(crate) use self::registration::Registration;
