//! The lists of groups that the monitor, dumps and the exit handler go through.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_util::ProcessLocal;

use super::GroupState;
use crate::job::JobState;

/// One for each job that this process is a rank of.
static REGISTRIES: ProcessLocal<Mutex<Vec<Weak<GroupRegistry>>>> = ProcessLocal::new();

/// The groups of one job that this rank's monitor looks after, oldest first.
///
/// It keeps a group's state after the application has dropped the group, until the monitor has told
/// the other ranks.
pub(crate) struct GroupRegistry {
    pub job: Arc<JobState>,
    groups: Mutex<Vec<Arc<GroupState>>>,
}

impl GroupRegistry {
    pub fn new(job: Arc<JobState>) -> Self {
        Self { job, groups: Mutex::default() }
    }

    /// Adds this registry to those that [`all`](Self::all) returns.
    pub fn publish(self: &Arc<Self>) {
        let mut registries = REGISTRIES.get().lock();
        registries.retain(|registry| registry.strong_count() > 0);
        registries.push(Arc::downgrade(self));
    }

    pub fn all() -> Vec<Arc<Self>> {
        REGISTRIES.get().lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// The groups of `job`, and those of any other job that this rank has built from the same store.
    /// A rank can be stuck in one of those while it is awaited in `job`.
    pub fn all_groups_of_rank(job: &JobState) -> Vec<Arc<GroupState>> {
        let mut groups = Vec::new();
        for registry in Self::all() {
            if registry.job.is_same_rank_as(job) {
                groups.extend(registry.groups());
            }
        }
        groups
    }

    pub fn add(&self, group: &Arc<GroupState>) {
        let mut groups = self.groups.lock();
        // A monitor that has stopped would never remove the group again.
        if !self.job.has_monitor_stopped() {
            groups.push(Arc::clone(group));
        }
        drop(groups);
        if let Some(error) = self.job.store_failure() {
            group.set_root_cause(error);
        }
        self.job.monitor_wakeup.set();
    }

    pub fn remove(&self, group: &GroupState) {
        self.groups.lock().retain(|other| other.info.id != group.info.id);
    }

    pub fn clear(&self) {
        self.groups.lock().clear();
    }

    pub fn groups(&self) -> Vec<Arc<GroupState>> {
        self.groups.lock().clone()
    }
}
