//! The facts about a group that never change.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering};

use rankwise_backend::{DeviceId, Error};

use crate::op::RankInfo;
use crate::store::GroupKeys;
use crate::util::hash;

/// A longer name is shortened in the names of its children, since names become keys of the store.
const MAX_PARENT_NAME_BYTES: usize = 200;

/// Identifies a group within this process. Between ranks, groups are identified by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GroupId(u64);

impl GroupId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A group's place in its job's tree of groups. The default is that of the root.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ancestry {
    /// The root first and the parent last. A group in between may be destroyed while this one lives.
    ancestors: Vec<GroupId>,
    /// For a direction of a link, the name of the group that made it. That group's failure may be
    /// the link's too, and the job's event log announces failures by name.
    pub fails_with: Option<String>,
}

#[derive(Debug)]
pub(crate) struct GroupInfo {
    pub id: GroupId,
    pub ancestry: Ancestry,
    /// The same on all members, and unique in the store.
    pub name: String,
    /// This rank in the group.
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: Vec<usize>,
    pub device: DeviceId,
    /// The backend's name, version and library, for dumps.
    pub backend: String,
}

impl GroupInfo {
    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn job_rank(&self) -> usize {
        self.members[self.rank]
    }

    pub fn rank_info(&self) -> RankInfo {
        RankInfo { rank: self.rank, size: self.size(), device: self.device }
    }

    pub fn keys(&self) -> GroupKeys<'_> {
        GroupKeys(&self.name)
    }

    /// Turns the ranks at fault in a backend's error from ranks of the group into ranks of the job.
    pub fn with_job_ranks(&self, error: Error) -> Error {
        let job_ranks: Vec<_> =
            error.ranks().iter().filter_map(|&rank| self.members.get(rank).copied()).collect();
        error.with_ranks(job_ranks)
    }

    /// The name of a group or link that derives from this group. It is the same on all ranks.
    pub fn name_of_child(&self, own_part: impl Display) -> String {
        if self.name.len() <= MAX_PARENT_NAME_BYTES {
            return format!("{}/{own_part}", self.name);
        }
        let root = self.name.split('/').next().unwrap_or_default();
        format!("{root}/...{:016x}/{own_part}", hash::of_text(&self.name))
    }

    /// The ancestry of a group that `split` or `subgroup` makes from this one.
    pub fn ancestry_of_child(&self) -> Ancestry {
        let mut ancestors = self.ancestry.ancestors.clone();
        ancestors.push(self.id);
        Ancestry { ancestors, fails_with: None }
    }

    /// The ancestry of a direction of one of this group's links.
    pub fn ancestry_of_link(&self) -> Ancestry {
        Ancestry { fails_with: Some(self.name.clone()), ..self.ancestry_of_child() }
    }

    /// The ancestry of the group that `shrink` makes. It takes this group's place in the tree, and so
    /// is not failed along with this group's descendants.
    pub fn ancestry_of_replacement(&self) -> Ancestry {
        self.ancestry.clone()
    }

    pub fn is_link(&self) -> bool {
        self.ancestry.fails_with.is_some()
    }

    pub fn is_descendant_of(&self, ancestor: GroupId) -> bool {
        self.ancestry.ancestors.contains(&ancestor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(ancestry: Ancestry) -> GroupInfo {
        GroupInfo {
            id: GroupId::new(),
            ancestry,
            name: "the same for all".into(),
            rank: 0,
            members: vec![0],
            device: DeviceId::HOST,
            backend: String::new(),
        }
    }

    #[test]
    fn descent_runs_through_children_and_links() {
        let root = group(Ancestry::default());
        let child = group(root.ancestry_of_child());
        let sibling = group(root.ancestry_of_child());
        let link = group(child.ancestry_of_link());
        assert!(link.is_descendant_of(child.id) && link.is_descendant_of(root.id));
        assert!(!link.is_descendant_of(sibling.id) && !root.is_descendant_of(root.id));
    }

    #[test]
    fn a_shrunk_group_descends_from_the_parent_of_the_group_that_it_replaces() {
        let root = group(Ancestry::default());
        let child = group(root.ancestry_of_child());
        let shrunk = group(child.ancestry_of_replacement());
        assert!(shrunk.is_descendant_of(root.id) && !shrunk.is_descendant_of(child.id));
    }
}
