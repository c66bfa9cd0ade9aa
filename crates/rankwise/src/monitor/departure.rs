//! Leaving a group or the job in good order. The last rank to leave deletes the keys.

use std::collections::BTreeSet;
use std::time::Instant;

use rankwise_backend::Result;

use super::event_log::{EventLog, JobEvent};
use super::heartbeat::{Heartbeat, LatestHeartbeat};
use crate::config::timeouts::{STORE_HOST_LINGER, TEARDOWN_POLL_PERIOD};
use crate::dump::DepartureRecord;
use crate::job::JobState;
use crate::state::GroupState;
use crate::store::{self, GroupKeys, WireError};

pub(super) fn leave_group(group: &GroupState, heartbeat: &mut Heartbeat<'_>) -> Result<()> {
    let job = &*group.job;
    let info = &group.info;
    // A link connects on its worker thread, which may not get to tell the peer before the process exits.
    if group.lifecycle().is_on_standby() {
        let error = WireError::from(&group.closed_link_error());
        store::propose(job.monitors_store(), &info.keys().connect_error(), &error)?;
    }
    DepartureRecord::write(group)?;
    // The first group's keys serve the whole job, so `leave_job` deletes those.
    if info.name == job.info.name {
        return Ok(());
    }
    let store = job.monitors_store();
    let has_left = |rank| Ok(DepartureRecord::read(store, &info.name, rank)?.is_some());
    if store::count_rank(store, &info.keys().left_count(), info.size(), has_left)? {
        delete_group_keys(job, &info.name, info.size(), heartbeat)?;
    }
    Ok(())
}

/// Call this when the rank has left all of its groups.
pub(super) fn leave_job(
    job: &JobState,
    log: &mut EventLog<'_>,
    heartbeat: &mut Heartbeat<'_>,
) -> Result<()> {
    let hosts_store = job.info.rank == 0 && job.info.store_host.is_some();
    if hosts_store {
        announce_end_of_store(log)?;
    }
    heartbeat.mark_left()?;
    let left_count = GroupKeys(&job.info.name).left_count();
    let has_left = |rank| Ok(LatestHeartbeat::read(job, rank)?.has_left());
    if store::count_rank(job.monitors_store(), &left_count, job.info.size, has_left)? {
        EventLog::delete_all(job)?;
        for rank in 0..job.info.size {
            job.monitors_store().delete(&job.keys().heartbeat(rank))?;
        }
        return delete_group_keys(job, &job.info.name, job.info.size, heartbeat);
    }
    if hosts_store {
        wait_for_other_ranks(job, heartbeat)?;
    }
    Ok(())
}

fn delete_group_keys(
    job: &JobState,
    group: &str,
    size: usize,
    heartbeat: &mut Heartbeat<'_>,
) -> Result<()> {
    let mut keys = BTreeSet::from_iter(GroupKeys(group).all(size));
    for rank in 0..size {
        heartbeat.keep_alive()?;
        if let Some(record) = DepartureRecord::read(job.monitors_store(), group, rank)? {
            keys.extend(record.extra_keys);
        }
    }
    for key in keys {
        heartbeat.keep_alive()?;
        job.monitors_store().delete(&key)?;
    }
    // The count goes last, since a rank that hosts the store takes its deletion as leave to exit.
    job.monitors_store().delete(&GroupKeys(group).left_count())?;
    Ok(())
}

fn announce_end_of_store(log: &mut EventLog<'_>) -> Result<()> {
    // Other ranks' events may get ahead of this one, so it is appended until it is read back.
    loop {
        log.try_append(&JobEvent::StoreHostLeft)?;
        if log.read_next()?.is_some_and(|entry| matches!(entry.event, JobEvent::StoreHostLeft)) {
            return Ok(());
        }
    }
}

/// Keeps the store up, for a bounded time, until all other ranks have left or are lost.
fn wait_for_other_ranks(job: &JobState, heartbeat: &mut Heartbeat<'_>) -> Result<()> {
    let key = GroupKeys(&job.info.name).left_count();
    let lost_count = job.lost_count();
    let start = Instant::now();
    while start.elapsed() < job.poll_rate().scale(STORE_HOST_LINGER) {
        heartbeat.keep_alive()?;
        let Some(left_count) = store::read_count(job.monitors_store(), &key)? else { break };
        // If a rank is lost, the count never reaches the job's size, and nobody deletes it.
        if lost_count > 0 && left_count + lost_count >= job.info.size {
            break;
        }
        // The pause grows, so that a long wait makes few requests.
        std::thread::sleep(TEARDOWN_POLL_PERIOD + start.elapsed() / 50);
    }
    Ok(())
}
