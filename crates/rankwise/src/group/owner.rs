//! What all handles of one group own together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rankwise_backend::{Error, Result};

use super::closer::{Closer, panic_error};
use super::link_state::{LinkKey, LinkState};
use crate::engine::OwnedComm;
use crate::monitor::MonitorGuard;
use crate::op::{Call, CallOptions};
use crate::state::{CallError, ErrorOrigin, GroupState};
use crate::util::sync::Mutex;

/// Only the application's handles hold this, and no background thread does. So its drop is the moment
/// at which the application has let go of the group.
pub(super) struct GroupOwner {
    state: Arc<GroupState>,
    /// Links close in the order of their keys, since closing one may wait for the peer to do the same.
    links: Mutex<BTreeMap<LinkKey, Arc<LinkState>>>,
    /// The rank lists for which a call of `subgroup` is under way.
    pub forming_subgroups: Mutex<BTreeSet<String>>,
    /// How many attempts this rank has made to shrink the group.
    pub shrink_attempts: AtomicU64,
    /// Whether the other ranks have shrunk the group without this one.
    pub is_excluded: AtomicBool,
    last_local_step: Mutex<LocalStep>,
    pub closer: Closer,
}

/// A step of the application that involves no communication. `rankwise-candle` numbers its identity operators so.
#[derive(Default)]
struct LocalStep {
    after_collective: u64,
    number: u64,
}

impl GroupOwner {
    pub fn new(
        comm: Arc<OwnedComm>,
        options: CallOptions,
        monitor_guard: Option<Arc<MonitorGuard>>,
    ) -> Self {
        Self {
            state: Arc::clone(&comm.state),
            links: Mutex::default(),
            forming_subgroups: Mutex::default(),
            shrink_attempts: AtomicU64::new(0),
            is_excluded: AtomicBool::new(false),
            last_local_step: Mutex::default(),
            closer: Closer::new(vec![comm], options, monitor_guard),
        }
    }

    pub fn next_local_step(&self, after_collective: u64) -> u64 {
        let mut last = self.last_local_step.lock();
        if last.after_collective != after_collective {
            *last = LocalStep { after_collective, number: 0 };
        }
        last.number += 1;
        last.number
    }

    /// The first call with a key makes the link with `connect`.
    pub fn link(
        &self,
        key: LinkKey,
        connect: impl FnOnce() -> Result<LinkState>,
    ) -> Result<Arc<LinkState>> {
        self.state.check_not_inherited()?;
        let mut links = self.links.lock();
        // This is checked under the lock, so a concurrent `fail` either is seen here or finds the link.
        if let Err(error) = self.state.check_not_ended() {
            drop(links);
            return Err(CallError::explain(error));
        }
        if let Some(link) = links.get(&key) {
            return Ok(Arc::clone(link));
        }
        let link = Arc::new(connect()?);
        links.insert(key, Arc::clone(&link));
        Ok(link)
    }

    fn links(&self) -> Vec<Arc<LinkState>> {
        self.links.lock().values().cloned().collect()
    }

    /// Whether no work is under way in the group, whose communicator is `comm`, or on its links.
    pub fn is_idle(&self, comm: &OwnedComm) -> bool {
        (comm.is_idle() || self.state.has_ended()) && self.links().iter().all(|link| link.is_idle())
    }

    /// Destroys the links and then the group, even if one fails. The group's own error goes first.
    pub fn destroy(&self, call: &Call<'_>) -> Result<()> {
        self.state.check_not_inherited()?;
        let link_results: Vec<_> = self.links().iter().map(|link| link.destroy(call)).collect();
        self.closer.destroy(call)?;
        link_results.into_iter().collect()
    }

    /// Fails the group and its links. It waits neither for the backend nor for the other ranks.
    pub fn fail(&self, root_cause: &Error) {
        // The other ranks hear of only one failure of the group, which its links may have outlived.
        if self.state.failure().is_some() {
            self.state.job.fail_links_of(&self.state.info.name, root_cause);
        }
        self.fail_on_this_rank(root_cause);
    }

    fn fail_on_this_rank(&self, root_cause: &Error) {
        self.state.set_error(root_cause, ErrorOrigin::Cause);
        for link in self.links() {
            link.fail(root_cause);
        }
    }
}

impl Drop for GroupOwner {
    fn drop(&mut self) {
        if self.closer.is_dropped_by_panic() {
            self.fail_on_this_rank(&panic_error(&self.state));
        }
        let links = std::mem::take(self.links.get_mut());
        self.closer.drop_first(Box::new(links));
    }
}
