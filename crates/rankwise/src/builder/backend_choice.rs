//! Picks a group's backend. It is the one that was asked for, and for a host group with none named it is
//! `shm` if the ranks can share memory, and otherwise `tcp`.

use rankwise_backend::{AnyBackend, BackendInfo, CommBackend, Result};
use rankwise_tcp::Tcp;

use crate::config::resolve_hints;
use crate::engine::BackendRequest;

/// The backend of a group, with all its hints.
pub(super) struct ChosenBackend {
    pub backend: AnyBackend,
    pub info: BackendInfo,
    pub hints: Vec<(String, String)>,
}

impl ChosenBackend {
    /// The choice for ranks that can share memory. It also checks the hints.
    pub fn on_one_machine(request: &BackendRequest) -> Result<Self> {
        let info = request.backend.info();
        // A program must work with the same hints wherever its ranks run.
        let mut with_all_hints = info.clone();
        if request.backend.is_unnamed_default() {
            with_all_hints = with_all_hints.with_hints(Tcp::open(None)?.info().hints);
        }
        let mut hints = resolve_hints(&with_all_hints, &request.hints)?;
        hints.retain(|(name, _)| info.hints.contains(name));
        Ok(Self { backend: request.backend.clone(), info, hints })
    }

    /// `can_share_memory` is called only if the answer matters.
    pub fn new(
        request: &BackendRequest,
        size: usize,
        can_share_memory: impl FnOnce() -> Result<bool>,
    ) -> Result<Self> {
        if !request.backend.is_unnamed_default()
            || (size <= rankwise_shm::MAX_RANKS && can_share_memory()?)
        {
            return Self::on_one_machine(request);
        }
        let backend = AnyBackend::new(Tcp::open(None)?);
        let info = backend.info();
        Ok(Self { hints: resolve_hints(&info, &request.hints)?, backend, info })
    }
}
