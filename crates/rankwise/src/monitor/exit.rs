//! Closes a process's idle groups when it exits without dropping them, as with `process::exit`.
//! Otherwise its peers would report it as killed. It also sees to it that dumps are written by then.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use rankwise_backend::BackendInfo;
use rankwise_util::{ProcessLocal, log_thread};

use crate::config::timeouts::{DUMP_WRITE_TIMEOUT, LEAVE_TIMEOUT, LOG_FLUSH_TIMEOUT};
use crate::dump::{save_dumps_at_exit, wait_for_failure_dumps};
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
        wait_for_failure_dumps();
        log_thread::flush(LOG_FLUSH_TIMEOUT);
    });
}

/// Call this when a job has a folder for dumps. Only glibc tells a handler the status of an exit.
pub(super) fn dump_if_exit_fails() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        #[cfg(target_env = "gnu")]
        {
            unsafe extern "C" {
                fn on_exit(handler: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
            }
            // SAFETY: this is glibc's signature. The handler ignores `data`, and catches every panic.
            unsafe { on_exit(at_exit_with_status, std::ptr::null_mut()) };
        }
    });
}

#[cfg_attr(not(target_env = "gnu"), allow(dead_code, reason = "only glibc has `on_exit`"))]
extern "C" fn at_exit_with_status(status: c_int, _: *mut c_void) {
    if status != 0 {
        let _ = std::panic::catch_unwind(|| {
            let _ = thread::run_with_timeout("dump", DUMP_WRITE_TIMEOUT, save_dumps_at_exit);
            log_thread::flush(LOG_FLUSH_TIMEOUT);
        });
    }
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
