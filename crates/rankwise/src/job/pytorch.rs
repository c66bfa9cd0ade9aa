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
        let per_root = read_var("TORCH_NCCL_RANKS_PER_ROOT")?.and_then(|text| text.parse().ok());
        if size > per_root.unwrap_or(DEFAULT_RANKS_PER_ROOT) {
            return Err(invalid_config(format!(
                "to join a PyTorch job this large, set TORCH_NCCL_RANKS_PER_ROOT={size} on all ranks"
            )));
        }
        Ok(())
    }

    /// The full name that PyTorch gives to a key of its default group's CUDA backend.
    pub fn backend_key(name: &str) -> String {
        format!("default_pg/0//cuda//{name}")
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
        connect()?;
        self.0.set(&key, b"1")
    }
}
