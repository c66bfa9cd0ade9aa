//! Closes a process's idle groups when it exits without dropping them, as with `process::exit`.
//! Otherwise its peers would report it as killed.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_backend::BackendInfo;
use rankwise_util::{ProcessLocal, log_thread};

use crate::config::timeouts::{LEAVE_TIMEOUT, LOG_FLUSH_TIMEOUT};
use crate::state::GroupRegistry;
use crate::util::thread;

/// The backends, each with its library, after which the handler has been registered.
static REGISTERED_AFTER: ProcessLocal<Mutex<BTreeSet<String>>> = ProcessLocal::new();

/// Call this when `backend` has made a communicator.
///
/// Exit handlers run in reverse order of registration. So ours is registered again after each library,
/// such as each build of NCCL, and runs before the handlers with which that library shuts down.
pub(crate) fn close_groups_at_exit(backend: &BackendInfo) {
    if REGISTERED_AFTER.get().lock().insert(backend.to_string()) {
        // SAFETY: a handler must be a C function without arguments that does not unwind, and `at_exit`
        // catches every panic.
        unsafe { libc::atexit(at_exit) };
    }
}

extern "C" fn at_exit() {
    let _ = std::panic::catch_unwind(|| {
        let mut jobs = GroupRegistry::all();
        jobs.retain(|registry| !registry.job.has_monitor_stopped());
        let timeouts = jobs.iter().map(|registry| registry.job.poll_rate().scale(LEAVE_TIMEOUT));
        if let Some(timeout) = timeouts.max() {
            let _ = thread::run_with_timeout("exit", timeout, move || leave_jobs(jobs));
        }
        log_thread::flush(LOG_FLUSH_TIMEOUT);
    });
}

fn leave_jobs(mut jobs: Vec<Arc<GroupRegistry>>) {
    // A rank with work under way does not leave its job, so its peers rightly count it as lost.
    jobs.retain(|registry| destroy_groups(registry));
    for registry in &jobs {
        registry.job.start_leaving();
    }
    for registry in &jobs {
        registry.job.wait_until_left();
    }
}

/// Returns false if a group has work under way.
fn destroy_groups(registry: &GroupRegistry) -> bool {
    // The newest go first, which closes each derived group before its parent.
    for group in registry.groups().iter().rev() {
        if let Some(control) = group.control.upgrade()
            && !control.close_at_exit()
        {
            return false;
        }
    }
    true
}
