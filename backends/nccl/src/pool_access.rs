//! Lets ranks that are threads of one process reach each other's buffers.
//!
//! Before NCCL 2.23, such ranks write straight into each other's buffers. NCCL enables peer access for
//! that, which does not cover the stream-ordered pool from which cudarc and rankwise allocate.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use rankwise_backend::{DeviceRuntime, Result};
use rankwise_cuda::Cuda;
use rankwise_util::ProcessLocal;

use crate::library::{Library, Version};
use crate::settings::switch;

/// The GPUs on which this process has made a communicator that needs the access.
static GPUS_IN_USE: ProcessLocal<Mutex<BTreeSet<usize>>> = ProcessLocal::new();

/// Gives this GPU and those of the process's other ranks access to each other's pools.
///
/// Call it before the init. Of two ranks, the later one grants both directions, and neither's init can
/// finish before that.
pub fn share_pools(library: &Library, device: &dyn DeviceRuntime) -> Result<()> {
    let id = device.id();
    if library.version >= Version::NO_DIRECT_WRITES
        || id.kind() != rankwise_cuda::KIND
        || switch("NCCL_P2P_DIRECT_DISABLE") == Some(true)
    {
        return Ok(());
    }
    let own = id.ordinal();
    let mut in_use = GPUS_IN_USE.get().lock();
    // A variant's device need not be one of the driver's.
    let is_known = |gpu| Cuda::count().is_ok_and(|count| gpu < count);
    if in_use.contains(&own) || !is_known(own) {
        return Ok(());
    }
    for &other in in_use.iter() {
        let granted =
            Cuda::grant_pool_access(own, other).and_then(|()| Cuda::grant_pool_access(other, own));
        granted.map_err(|error| {
            error.context(format_args!(
                "{library:?} needs GPUs {other} and {own} to reach each other's memory; set \
                 NCCL_P2P_DIRECT_DISABLE=1, or use NCCL 2.23 or newer"
            ))
        })?;
    }
    in_use.insert(own);
    Ok(())
}
