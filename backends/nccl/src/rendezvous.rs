//! Shares NCCL's unique id through the store, after checking that each rank has a GPU of its own.
//!
//! 1. Each rank publishes its machine's and its GPU's identity under `gpu/RANK`.
//! 2. Rank 0 reads them all, and fails if two are equal. NCCL would find that too, but its error names
//!    neither the ranks nor a remedy.
//! 3. Rank 0 publishes whether the ranks may use a network, and the others wait for that.
//! 4. Rank 0 publishes the unique id, and the others wait for it.
//!
//! In a PyTorch job only the last step happens, since PyTorch's ranks do not publish their GPUs.

use std::collections::{HashMap, HashSet};
use std::{env, fs};

use nccl_sys::{ncclResult_t, ncclUniqueId};
use rankwise_backend::{DeviceRuntime, Error, ErrorKind, Init, Result};

use crate::hints::joins_pytorch;
use crate::library::Library;
use crate::settings::switch;

/// The key of the unique id. PyTorch numbers a group's communicators from 0, and uses that as the key.
const UNIQUE_ID_KEY: &str = "0";
const UNIQUE_ID_BYTES: usize = size_of::<ncclUniqueId>();

/// The key of [`Rendezvous::may_use_network`].
const NETWORK_KEY: &str = "network";
/// It separates the machine from the GPU in the value of a [`gpu_key`].
const SEPARATOR: u8 = 0;

fn gpu_key(rank: usize) -> String {
    format!("gpu/{rank}")
}

/// What all ranks know after they have met.
pub struct Rendezvous {
    pub id: ncclUniqueId,
    /// False if the ranks are on one machine, where NCCL usually connects them through memory.
    pub may_use_network: bool,
}

pub fn meet(library: &Library, device: &dyn DeviceRuntime, init: &Init<'_>) -> Result<Rendezvous> {
    let may_use_network = if joins_pytorch(init) { true } else { compare_gpus(device, init)? };
    let id =
        if init.rank == 0 { publish_unique_id(library, init) } else { wait_for_unique_id(init) }?;
    Ok(Rendezvous { id, may_use_network })
}

/// Returns whether the ranks may use a network.
fn compare_gpus(device: &dyn DeviceRuntime, init: &Init<'_>) -> Result<bool> {
    init.store.set(&gpu_key(init.rank), &gpu_identity(device, init.rank)?)?;
    if init.rank != 0 {
        return Ok(init.store.wait(NETWORK_KEY)? != b"false");
    }
    let mut gpus = Vec::new();
    for rank in 0..init.size() {
        gpus.push(init.store.wait(&gpu_key(rank))?);
    }
    check_gpus_are_distinct(&gpus)?;
    let machines: HashSet<_> =
        gpus.iter().map(|gpu| gpu.split(|&byte| byte == SEPARATOR).next()).collect();
    let may_use_network = machines.len() > 1 || switch("NCCL_SHM_DISABLE") == Some(true);
    init.store.set(NETWORK_KEY, may_use_network.to_string().as_bytes())?;
    Ok(may_use_network)
}

fn publish_unique_id(library: &Library, init: &Init<'_>) -> Result<ncclUniqueId> {
    let mut id = ncclUniqueId { internal: [0; UNIQUE_ID_BYTES] };
    // SAFETY: `ncclGetUniqueId` only writes to the id, which is valid.
    library.check("ncclGetUniqueId", unsafe { library.api.ncclGetUniqueId(&mut id) })?;
    init.store.set(UNIQUE_ID_KEY, &id.internal.map(|byte| byte as u8))?;
    Ok(id)
}

fn wait_for_unique_id(init: &Init<'_>) -> Result<ncclUniqueId> {
    let value = init.store.wait(UNIQUE_ID_KEY)?;
    let Ok(bytes) = <[u8; UNIQUE_ID_BYTES]>::try_from(value) else {
        let message = "the store holds something else in place of NCCL's id";
        return Err(Error::new(ErrorKind::Store, message));
    };
    Ok(ncclUniqueId { internal: bytes.map(|byte| byte as _) })
}

/// Adds the likely causes to an init's error in a PyTorch job. PyTorch's ranks publish neither their GPU
/// nor their NCCL version, so only NCCL can find a conflict, and its status does not say which.
pub fn explain_init_failure(
    backend: &str,
    library: &Library,
    init: &Init<'_>,
    error: Error,
) -> Error {
    let conflict_codes = [ncclResult_t::ncclInvalidUsage, ncclResult_t::ncclInternalError];
    let is_conflict = conflict_codes.iter().any(|code| error.vendor_code() == Some(code.0.into()));
    if !is_conflict || !joins_pytorch(init) {
        return error;
    }
    error.context(format_args!(
        "each rank needs a GPU of its own, and the same NCCL. This rank has {library:?}; if \
         PyTorch's is another, name that one with RANKWISE_BACKEND={backend}:/path/libnccl.so.2"
    ))
}

/// A value that is equal on two ranks exactly when NCCL would report "Duplicate GPU detected".
fn gpu_identity(device: &dyn DeviceRuntime, rank: usize) -> Result<Vec<u8>> {
    // This variable turns NCCL's check off, so every rank counts as having another GPU.
    let may_share = switch("NCCL_MULTI_RANK_GPU_ENABLE") == Some(true);
    let gpu = if may_share { rank.to_string() } else { device.uuid()? };
    Ok([host_identity().as_bytes(), gpu.as_bytes()].join(&SEPARATOR))
}

/// What NCCL hashes to tell machines apart: `NCCL_HOSTID`, or else the host name and the boot id.
fn host_identity() -> String {
    if let Ok(host_id) = env::var("NCCL_HOSTID") {
        return host_id;
    }
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    host_name + &boot_id
}

fn check_gpus_are_distinct(gpus: &[Vec<u8>]) -> Result<()> {
    let mut ranks_by_gpu = HashMap::<&[u8], Vec<usize>>::new();
    for (rank, gpu) in gpus.iter().enumerate() {
        ranks_by_gpu.entry(gpu).or_default().push(rank);
    }
    let sharing: Vec<_> =
        ranks_by_gpu.into_values().filter(|ranks| ranks.len() > 1).flatten().collect();
    if sharing.is_empty() {
        return Ok(());
    }
    let message = "NCCL needs a GPU for each rank, but some share one; set LOCAL_RANK and pick it \
                   with Device::cuda_for_rank, start fewer ranks, use the cuda-ipc backend, or run them as \
                   processes with --share-gpu on `rankwise run`, `bench` or `check`";
    Err(Error::new(ErrorKind::InvalidConfig, message).with_ranks(sharing))
}
