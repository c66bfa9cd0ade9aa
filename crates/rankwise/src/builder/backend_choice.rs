//! Picks a group's backend. It is the one that was asked for, and for a host group with none named it is
//! `shm` if the ranks can share memory, and otherwise `tcp`.

use rankwise_backend::{AnyBackend, BackendInfo, CommBackend, Result};
use rankwise_tcp::Tcp;

use crate::config::resolve_hints;
use crate::engine::BackendRequest;
use crate::rendezvous::Placement;

/// What this rank tells the others at the rendezvous, so that all choose alike.
pub(super) fn placement(request: &BackendRequest) -> Option<Placement> {
    if request.backend.info().name != "shm" {
        return None;
    }
    let is_backend_named = !request.backend.is_unnamed_default();
    Some(Placement { is_backend_named, memory_scope: rankwise_shm::memory_scope() })
}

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
        if request.backend.is_unnamed_default() {
            Self::tcp(request)?;
        }
        hints.retain(|(name, _)| info.hints.contains(name));
        Ok(Self { backend: request.backend.clone(), info, hints })
    }

    /// `needs_tcp` is called only if the answer matters.
    pub fn new(
        request: &BackendRequest,
        size: usize,
        needs_tcp: impl FnOnce() -> Result<bool>,
    ) -> Result<Self> {
        if request.backend.is_unnamed_default() && (size > rankwise_shm::MAX_RANKS || needs_tcp()?)
        {
            return Self::tcp(request);
        }
        Self::on_one_machine(request)
    }

    fn tcp(request: &BackendRequest) -> Result<Self> {
        let backend = AnyBackend::new(Tcp::open(None)?);
        let info = backend.info();
        Ok(Self { hints: resolve_hints(&info, &request.hints)?, backend, info })
    }
}
