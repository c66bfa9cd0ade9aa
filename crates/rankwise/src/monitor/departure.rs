//! Leaving a group or the job in good order. The last rank to leave deletes the keys.
//!
//! Nobody waits for a lost rank. So one that is still running does not record that it leaves, since
//! nobody might delete that record.

use std::collections::BTreeSet;
use std::time::Instant;

use rankwise_backend::Result;

use super::event_log::{EventLog, JobEvent};
use super::heartbeat::{Heartbeat, LatestHeartbeat};
use crate::config::timeouts::{STORE_HOST_LINGER, TEARDOWN_POLL_PERIOD};
use crate::dump::DepartureRecord;
use crate::job::{JobInfo, JobState};
use crate::state::{GroupRegistry, GroupState};
use crate::store::{self, GroupKeys, WireError};

pub(super) fn leave_group(group: &GroupState, heartbeat: &mut Heartbeat<'_>) -> Result<()> {
    let job = &*group.job;
    let info = &group.info;
    if job.is_lost(job.info.rank) {
        return Ok(());
    }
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
    if count_departure(job, &info.name, &info.members, has_left, heartbeat)? {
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
    if !job.is_lost(job.info.rank) {
        heartbeat.mark_left()?;
        let JobInfo { name, ranks, .. } = &job.info;
        let has_left =
            |position: usize| Ok(LatestHeartbeat::read(job, ranks[position])?.has_left());
        if count_departure(job, name, ranks, has_left, heartbeat)? {
            return delete_job_keys(job, heartbeat);
        }
    }
    if hosts_store && !is_in_another_generation(job) {
        wait_for_other_ranks(job, heartbeat)?;
    }
    Ok(())
}

/// Counts this rank as having left `group`, and returns whether all its other members have left or are lost.
/// `has_left` takes a rank of the group.
fn count_departure(
    job: &JobState,
    group: &str,
    members: &[usize],
    has_left: impl Fn(usize) -> Result<bool>,
    heartbeat: &mut Heartbeat<'_>,
) -> Result<bool> {
    let store = job.monitors_store();
    let key = GroupKeys(group).left_count();
    if store::count_rank(store, &key, members.len(), &has_left)? {
        return Ok(true);
    }
    let lost_count = members.iter().filter(|&&member| job.is_lost(member)).count();
    if lost_count == 0 || store::read_count(store, &key)?.unwrap_or(0) + lost_count < members.len()
    {
        return Ok(false);
    }
    // A rank that was lost after it had left is in both counts.
    for (rank, &member) in members.iter().enumerate() {
        heartbeat.keep_alive()?;
        if !job.is_lost(member) && !has_left(rank)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn delete_job_keys(job: &JobState, heartbeat: &mut Heartbeat<'_>) -> Result<()> {
    let store = job.monitors_store();
    // This goes first, since it tells a frozen rank that the event log is no longer whole.
    store.delete(&GroupKeys(&job.info.name).rendezvous_result())?;
    EventLog::delete_all(job)?;
    for &rank in &job.info.ranks {
        store.delete(&job.keys().heartbeat(rank))?;
    }
    delete_group_keys(job, &job.info.name, job.info.size(), heartbeat)
}

/// The keys that a lost `rank` of `group` has listed in the store, and those of the lists.
fn listed_keys(job: &JobState, group: &str, rank: usize) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for number in 0.. {
        let list_key = GroupKeys(group).key_list(rank, number);
        let Some(list) = store::read::<Vec<String>>(job.monitors_store(), &list_key)? else {
            break;
        };
        keys.extend(list);
        keys.push(list_key);
    }
    Ok(keys)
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
        match DepartureRecord::read(job.monitors_store(), group, rank)? {
            Some(record) => keys.extend(record.extra_keys),
            None => keys.extend(listed_keys(job, group, rank)?),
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

/// If so, this process does not exit yet, and keeps the store up when it leaves that one.
fn is_in_another_generation(job: &JobState) -> bool {
    GroupRegistry::all().iter().any(|other| {
        other.job.info.origin.id == job.info.origin.id
            && other.job.info.rank == job.info.rank
            && !other.job.is_leaving()
    })
}

/// Keeps the store up, for a bounded time, until all other ranks have left or are lost.
fn wait_for_other_ranks(job: &JobState, heartbeat: &mut Heartbeat<'_>) -> Result<()> {
    let key = GroupKeys(&job.info.name).left_count();
    let lost_count = job.lost_count();
    let start = Instant::now();
    while start.elapsed() < job.poll_rate().scale(STORE_HOST_LINGER) {
        heartbeat.keep_alive()?;
        let Some(left_count) = store::read_count(job.monitors_store(), &key)? else { break };
        // The last rank to leave may not have known of a loss, and then has deleted nothing.
        if lost_count > 0 && left_count + lost_count >= job.info.size() {
            break;
        }
        // The pause grows, so that a long wait makes few requests.
        std::thread::sleep(TEARDOWN_POLL_PERIOD + start.elapsed() / 50);
    }
    Ok(())
}
