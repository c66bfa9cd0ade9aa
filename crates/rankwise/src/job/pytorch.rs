//! Being one rank of the default group of a PyTorch job.
//!
//! The Python ranks take part in neither our rendezvous nor our monitoring. All that is shared with
//! them is the key under which the backend finds NCCL's unique id.

use std::sync::Arc;

use rankwise_backend::{BackendInfo, Error, ErrorKind, PYTORCH_HINT, Result};
use rankwise_store::__private::read_var;
use rankwise_store::Store;

use crate::config::Settings;
use crate::util::error::invalid_config;

/// In a larger job, PyTorch by default makes its communicator from several unique ids.
const DEFAULT_RANKS_PER_ROOT: usize = 128;

/// The store of a PyTorch job.
#[derive(Debug)]
pub(crate) struct PyTorchStore(pub Arc<dyn Store>);

impl PyTorchStore {
    /// PyTorch does not publish its version, so a release that cannot be joined just never seems to come.
    pub const ADVICE_ON_WAITING: &str = "PyTorch connects at its first collective; the default NCCL \
        backend of PyTorch 2.16, and torchcomms, cannot be joined";

    /// Fails if this backend and these settings cannot join a PyTorch job of `size` ranks.
    pub fn check_can_join(backend: &BackendInfo, settings: &Settings, size: usize) -> Result<()> {
        if !backend.hints.iter().any(|hint| hint == PYTORCH_HINT) {
            let message = format!("{} cannot join a PyTorch job; use nccl, on a GPU", backend.name);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if settings.strict {
            return Err(invalid_config(
                "strict mode (RANKWISE_STRICT) cannot see the calls of Python ranks; turn it off",
            ));
        }
        if read_var("TORCH_DISTRIBUTED_USE_TORCHCOMMS")?.as_deref() == Some("1") {
            return Err(invalid_config(
                "a job that uses torchcomms cannot be joined; unset TORCH_DISTRIBUTED_USE_TORCHCOMMS on \
                 all ranks",
            ));
        }
        let per_root = read_var("TORCH_NCCL_RANKS_PER_ROOT")?.and_then(|text| text.parse().ok());
        if size > per_root.unwrap_or(DEFAULT_RANKS_PER_ROOT) {
            return Err(invalid_config(format!(
                "to join a PyTorch job this large, set TORCH_NCCL_RANKS_PER_ROOT={size} on all ranks"
            )));
        }
        Ok(())
    }

    /// The full names that PyTorch may give to a key of its default group's CUDA backend.
    pub fn backend_keys(name: &str) -> Result<Vec<String>> {
        let mut keys = vec![format!("default_pg/0//cuda//{name}")];
        // Under torchrun, PyTorch 2.4 and 2.5 put a prefix before every key.
        if let Some(restarts) = read_var("TORCHELASTIC_RESTART_COUNT")? {
            keys.push(format!("/worker/attempt_{restarts}/{}", keys[0]));
        }
        Ok(keys)
    }

    /// Runs `connect`, unless `rank` has connected before. The store would then still hold the unique
    /// id of a communicator that is gone.
    pub fn connect_once(&self, rank: usize, connect: impl FnOnce() -> Result<()>) -> Result<()> {
        let key = format!("rankwise-joined/{rank}");
        if self.0.get(&key)?.is_some() {
            return Err(invalid_config(format!(
                "rank {rank} has joined this PyTorch job before, and its group forms only once; \
                 start the whole job again, with a new store"
            )));
        }
        connect().map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.context(Self::ADVICE_ON_WAITING),
            _ => error,
        })?;
        self.0.set(&key, b"1")
    }
}
