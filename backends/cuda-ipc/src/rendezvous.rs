//! Exchanges through the store, and the check that the ranks can share memory before any is allocated.

use std::fs;

use rankwise_backend::{DeviceRuntime, Error, ErrorKind, Init, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::driver::Gpu;
use crate::layout::Layout;

/// The driver's number of hardware queues. Streams beyond that number share a queue, and a wait in one
/// of them then stalls the other.
const MAX_CONNECTIONS_VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// The store key of a [`RankInfo`], and its name in an error message.
const RANK_INFO_KEY: &str = "card";

/// What each rank tells the others about itself.
#[derive(Serialize, Deserialize)]
struct RankInfo {
    /// Identifies the running kernel and the PID namespace in which `pid` is valid.
    machine_id: String,
    gpu_uuid: String,
    pid: u32,
    staging_bytes: usize,
}

/// An all-gather through the store: publishes `own` under `key`, and returns every rank's value.
pub fn all_gather<T: Serialize + DeserializeOwned>(
    init: &Init<'_>,
    key: &str,
    own: &T,
) -> Result<Vec<T>> {
    let garbled =
        |cause| Error::new(ErrorKind::Store, format!("a rank's {key} is garbled: {cause}"));
    let own_json = serde_json::to_vec(own).map_err(garbled)?;
    init.store.set(&format!("{key}/{}", init.rank), &own_json)?;

    let mut values = Vec::new();
    for rank in 0..init.size() {
        let json = init.store.wait(&format!("{key}/{rank}"))?;
        values.push(serde_json::from_slice(&json).map_err(garbled)?);
    }
    Ok(values)
}

/// Checks that all ranks have the same machine, GPU and staging size. Returns each rank's process ID.
pub fn check_ranks(init: &Init<'_>, gpu: &Gpu, layout: Layout) -> Result<Vec<u32>> {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let pid_namespace = fs::read_link("/proc/self/ns/pid").ok();
    let own = RankInfo {
        machine_id: format!("{boot_id}{pid_namespace:?}"),
        gpu_uuid: gpu.runtime.uuid()?,
        pid: std::process::id(),
        staging_bytes: layout.bytes,
    };
    let all = all_gather(init, RANK_INFO_KEY, &own)?;

    require_same_as_rank_zero(
        &all,
        |a, b| a.machine_id == b.machine_id,
        "cuda-ipc works within one machine and container, but its ranks are in several; use nccl",
    )?;
    require_same_as_rank_zero(
        &all,
        |a, b| a.gpu_uuid == b.gpu_uuid,
        "cuda-ipc is for ranks that share one GPU, but these are on several; use nccl",
    )?;
    require_same_as_rank_zero(
        &all,
        |a, b| a.staging_bytes == b.staging_bytes,
        &format!("the hint {} must be the same on all ranks", layout.hint()),
    )?;

    // Only the first rank of each process warns.
    let local_ranks: Vec<_> = (0..all.len()).filter(|&rank| all[rank].pid == own.pid).collect();
    let is_first_of_several = local_ranks.len() > 1 && local_ranks[0] == init.rank;
    if is_first_of_several && std::env::var_os(MAX_CONNECTIONS_VARIABLE).is_none() {
        tracing::warn!(
            "ranks that are threads can stall each other; set {MAX_CONNECTIONS_VARIABLE}=32"
        );
    }
    Ok(all.iter().map(|info| info.pid).collect())
}

/// Fails with `message`, and names the ranks that differ from rank 0, if there are any.
fn require_same_as_rank_zero(
    all: &[RankInfo],
    is_same: fn(&RankInfo, &RankInfo) -> bool,
    message: &str,
) -> Result<()> {
    let differing: Vec<_> = (0..all.len()).filter(|&rank| !is_same(&all[0], &all[rank])).collect();
    if differing.is_empty() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::InvalidConfig, message).with_ranks(differing))
}
