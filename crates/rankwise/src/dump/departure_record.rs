//! What a rank leaves in the store when it has destroyed or dropped a group.

use std::collections::BTreeSet;

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::Store;
use serde::{Deserialize, Serialize};

use super::RankReport;
use crate::state::GroupState;
use crate::store::{self, GroupKeys};
use crate::util::error::left_after;

/// It stands in for the rank in later diagnosis rounds, and tells peers not to wait for the rank.
#[derive(Serialize, Deserialize)]
pub(crate) struct DepartureRecord {
    pub report: RankReport,
    /// The keys of this rank that the last member to leave must delete too.
    pub extra_keys: BTreeSet<String>,
    /// A link outlives the group that made it, so the rank's links with these peers may still connect.
    pub linked_peers: BTreeSet<usize>,
}

impl DepartureRecord {
    pub fn write(group: &GroupState) -> Result<()> {
        let extra_keys = group.extra_keys.lock().clone();
        let linked_peers = group.linked_peers.lock().clone();
        let record = Self { report: RankReport::on_leaving(group), extra_keys, linked_peers };
        store::write(
            group.job.monitors_store(),
            &group.info.keys().departure_record(group.info.rank),
            &record,
        )
    }

    /// Returns `None` if `rank` of the group called `group` has not left it.
    pub fn read(store: &dyn Store, group: &str, rank: usize) -> Result<Option<Self>> {
        store::read(store, &GroupKeys(group).departure_record(rank))
    }

    /// The error for a peer that is waiting for this rank to join a subgroup or a link.
    pub fn into_error(self) -> Error {
        let dump = self.report.into_dump();
        let rank = dump.job_rank();
        let Some(reason) = dump.left_after.or(dump.root_cause) else {
            let message = format!("a rank left group {:?} without joining", dump.group);
            return Error::new(ErrorKind::PeerLost, message).with_ranks([rank]);
        };
        left_after(rank, &reason.to_error())
    }
}
