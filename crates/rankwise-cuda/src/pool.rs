//! Access from one GPU to the stream-ordered memory pool of another.

use cudarc::driver::result::device;
use cudarc::driver::{DriverError, sys};

const HAS_POOLS: sys::CUdevice_attribute =
    sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;

/// Both arguments are ordinals. The driver must have been started.
pub fn grant_access(owner: usize, accessor: usize) -> Result<(), DriverError> {
    let owner_device = device::get(owner as i32)?;
    let accessor_device = device::get(accessor as i32)?;
    let mut can_reach = 0;
    // SAFETY: both devices are from the driver, which writes one int to a local variable.
    let has_pools = unsafe {
        sys::cuDeviceCanAccessPeer(&mut can_reach, accessor_device, owner_device).result()?;
        device::get_attribute(owner_device, HAS_POOLS)?
    };
    if can_reach == 0 || has_pools == 0 {
        return Ok(());
    }

    // cudarc declares `CUmemAccessDesc` differently for each CUDA, and the application picks the CUDA.
    #[repr(C)]
    struct AccessDesc {
        location_type: sys::CUmemLocationType,
        ordinal: i32,
        flags: sys::CUmemAccess_flags,
    }
    const _: () = assert!(size_of::<AccessDesc>() == size_of::<sys::CUmemAccessDesc>());
    let access = AccessDesc {
        location_type: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        ordinal: accessor as i32,
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    let mut pool = std::ptr::null_mut();
    // SAFETY: the driver writes one handle to `pool`, and reads one descriptor, which has its layout.
    unsafe {
        sys::cuDeviceGetMemPool(&mut pool, owner_device).result()?;
        sys::cuMemPoolSetAccess(pool, (&raw const access).cast(), 1).result()
    }
}
