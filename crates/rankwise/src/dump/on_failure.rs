//! Writes the dumps when a group has failed. The application gets its error meanwhile.
//!
//! One fault often fails many groups. Each starts a thread here, but the first writes the files of all,
//! and the others find theirs current.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_util::ProcessLocal;

use super::files::{WRITE_LOCK, all_groups_starting_with, is_file_current, write_groups};
use crate::config::timeouts::{DUMP_DELAY_LIMIT, DUMP_WRITE_TIMEOUT, TEARDOWN_POLL_PERIOD};
use crate::state::{GroupRegistry, GroupState};
use crate::util::{log, thread};

/// Each of those threads holds a clone, so the reference count says how many there are.
static WRITERS: ProcessLocal<Arc<()>> = ProcessLocal::new();

/// Returns at once, since the caller may be the monitor or the watchdog.
pub(crate) fn start_failure_dumps(failed: &Arc<GroupState>) {
    let Some(folder) = failed.job.settings.dump_dir.clone() else {
        return failed.finish_dumps();
    };
    // They are listed now, since the application may drop them as soon as it has its error.
    let groups = all_groups_starting_with(failed);
    let writer = Arc::clone(WRITERS.get());
    let spawned = thread::spawn("dump", move || {
        write_dumps(&folder, &groups);
        let failed = &groups[0];
        failed.finish_dumps();
        failed.job.monitor_wakeup.set();
        drop(writer);
    });
    if spawned.is_err() {
        failed.finish_dumps();
    }
}

/// Waits a bounded time for the dumps that this process is writing.
pub(crate) fn wait_for_failure_dumps() {
    // The application can get its error and exit before the thread for its dumps has been started.
    poll_for(DUMP_WRITE_TIMEOUT, || !are_dumps_due() && Arc::strong_count(WRITERS.get()) == 1);
}

fn are_dumps_due() -> bool {
    let mut groups = GroupRegistry::all().into_iter().flat_map(|registry| registry.groups());
    groups.any(|group| group.lifecycle().needs_dumps())
}

/// The first of `groups` is the one that has failed.
fn write_dumps(folder: &Path, groups: &[Arc<GroupState>]) {
    let failed = &groups[0];
    let _writing = WRITE_LOCK.get().lock();
    if is_file_current(failed) {
        return;
    }
    poll_for(DUMP_DELAY_LIMIT, || !groups.iter().any(|group| awaits_root_cause(group)));
    let changed: Vec<_> = groups.iter().filter(|group| !is_file_current(group)).cloned().collect();
    if let Err(error) = write_groups(folder, &changed, groups) {
        log::warn(failed.info.job_rank(), error);
    }
}

fn awaits_root_cause(group: &GroupState) -> bool {
    let lifecycle = group.lifecycle();
    let has_lost_member = || group.job.check_none_lost(&group.info.members).is_err();
    lifecycle.needs_diagnosis() || (!lifecycle.has_ended() && has_lost_member())
}

fn poll_for(timeout: Duration, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() && start.elapsed() < timeout {
        std::thread::sleep(TEARDOWN_POLL_PERIOD);
    }
}
