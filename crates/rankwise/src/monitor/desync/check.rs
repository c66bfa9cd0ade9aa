//! Runs the desync protocol over the store, and fails the group when it finds something.

use std::sync::Arc;
use std::time::Instant;

use rankwise_backend::{Error, ErrorKind, Result};

use super::protocol::{DesyncProtocol, Finding, PublishedHeads};
use crate::config::timeouts::MISMATCH_GRACE;
use crate::state::{ErrorOrigin, GroupInfo, GroupState};
use crate::store;

/// One rank's desync check of one group.
pub(in crate::monitor) struct DesyncCheck {
    protocol: DesyncProtocol,
    last_published: PublishedHeads,
    first_mismatch: Option<Mismatch>,
}

struct Mismatch {
    peer: usize,
    found: Instant,
}

impl DesyncCheck {
    pub fn new(group: &GroupInfo) -> Self {
        Self {
            protocol: DesyncProtocol::new(group.rank, group.size()),
            last_published: PublishedHeads::default(),
            first_mismatch: None,
        }
    }

    /// Runs in each tick of the monitor: reads a few peers' heads, compares them, and publishes this rank's.
    pub fn run(&mut self, group: &Arc<GroupState>) -> Result<()> {
        let store = group.job.monitors_store();
        let keys = group.info.keys();
        // This is read before the heads, since it tells the peers that those are final.
        let has_made_last_call = group.lifecycle().has_made_last_call();

        let own_heads = group.call_log.heads();
        for peer in self.protocol.peers_to_read(&own_heads) {
            if group.has_ended() {
                break;
            }
            let Some(theirs) = store::read(store, &keys.published_heads(peer))? else { continue };
            for finding in self.protocol.compare(&group.call_log, &own_heads, peer, &theirs) {
                self.act_on(finding, group, peer);
            }
        }
        self.fail_if_mismatched(group);

        let heads = self.protocol.finish_tick(&group.call_log, has_made_last_call);
        if heads != self.last_published {
            store::write(store, &keys.published_heads(group.info.rank), &heads)?;
            self.last_published = heads;
            group.desync_progress.set();
        }
        Ok(())
    }

    fn act_on(&mut self, finding: Finding, group: &Arc<GroupState>, peer: usize) {
        match finding {
            Finding::Mismatch => {
                self.first_mismatch.get_or_insert(Mismatch { peer, found: Instant::now() });
            }
            Finding::PeerLeftEarly => {
                let info = &group.info;
                let message =
                    format!("a rank left group {:?} without making the matching call", info.name);
                let error =
                    Error::new(ErrorKind::PeerLost, message).with_ranks([info.members[peer]]);
                group.set_error(&error, ErrorOrigin::Symptom);
            }
        }
    }

    /// The diagnosis round that follows replaces this error with a table of all ranks' calls.
    fn fail_if_mismatched(&self, group: &Arc<GroupState>) {
        let Some(Mismatch { peer, found }) = self.first_mismatch else { return };
        if found.elapsed() >= group.job.poll_rate().scale(MISMATCH_GRACE) {
            let info = &group.info;
            let message = format!("ranks disagree about a call in group {:?}", info.name);
            let error = Error::new(ErrorKind::Mismatch, message);
            group.set_error(
                &error.with_ranks([info.job_rank(), info.members[peer]]),
                ErrorOrigin::Symptom,
            );
        }
    }
}
