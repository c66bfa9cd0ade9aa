//! Has the members of a new group agree on whether all of them have connected.
//!
//! The group may fail just after it has connected. Without this step, some ranks would then return it, and
//! others would make another attempt. The first rank to meet an error proposes that, and the last to connect
//! proposes success. The first proposal stands.

use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{Deadline, Result};

use crate::config::timeouts::SHRINK_POLL_PERIOD;
use crate::state::{CallError, GroupState};
use crate::store::{self, ConnectionKeys, WireError};

type Outcome = Result<(), WireError>;

/// Takes this rank's result of connecting `group`, and returns the one that all members agree on.
pub(crate) fn agree_on_connection(
    group: &Arc<GroupState>,
    connected: Result<()>,
    timeout: Option<Duration>,
) -> Result<()> {
    let keys = ConnectionKeys(&group.info.name);
    group.delete_with_group_even_if_lost(keys.written_by(group.info.rank).into())?;
    let outcome = match connected {
        Ok(()) => wait_for_other_members(group, keys, timeout)?,
        Err(error) => propose(group, keys, Err(error))?,
    };
    outcome.map_err(|error| error.to_error())
}

fn wait_for_other_members(
    group: &Arc<GroupState>,
    keys: ConnectionKeys<'_>,
    timeout: Option<Duration>,
) -> Result<Outcome> {
    let deadline = Deadline::new(timeout);
    let store = group.job.store();
    store::write(store, &keys.connected(group.info.rank), &())?;
    let has_connected = |rank| Ok(store.get(&keys.connected(rank))?.is_some());
    let is_last = store::count_rank(store, &keys.count(), group.info.size(), has_connected)?;
    let period = group.job.poll_rate().scale(SHRINK_POLL_PERIOD);
    loop {
        let status =
            group.check_not_ended().map_err(CallError::explain).and_then(|()| deadline.check());
        if status.is_err() || is_last {
            return propose(group, keys, status);
        }
        if let Some(outcome) = store::wait(store, &keys.result(), period)? {
            return Ok(outcome);
        }
    }
}

fn propose(group: &GroupState, keys: ConnectionKeys<'_>, result: Result<()>) -> Result<Outcome> {
    let outcome = result.map_err(|error| WireError::from(&error));
    store::propose(group.job.store(), &keys.result(), &outcome)
}
