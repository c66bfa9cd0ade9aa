//! Identifies a process, so that a rank on the same machine can tell whether it has ended.

use std::{fmt, fs};

use procfs::process::{Stat, StatFlags};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    host: String,
    id: u32,
    /// The boot id and the namespaces. Ids and start times can be compared only within one scope.
    scope: Option<String>,
    /// The start time tells this process from a later one that gets its id.
    started: Option<u64>,
}

impl Process {
    pub fn current() -> Self {
        let id = std::process::id();
        Self {
            host: kernel_setting("hostname").unwrap_or_default(),
            id,
            scope: current_scope(),
            started: stat(id).map(|stat| stat.starttime),
        }
    }

    /// Whether the process has certainly ended. `observer` is the calling process.
    pub fn has_ended(&self, observer: &Self) -> bool {
        if !self.is_visible_to(observer) {
            return false;
        }
        let Some(stat) = stat(self.id) else {
            // /proc can be mounted so that it hides other users' processes, so ask the kernel too.
            let id = Pid::from_raw(self.id as i32);
            return id.is_some_and(|id| test_kill_process(id) == Err(Errno::SRCH));
        };
        // A killed process has this flag while it gives back its memory, which can take seconds.
        let is_exiting = stat.flags & StatFlags::PF_EXITING.bits() != 0;
        let is_replaced = self.started.is_some_and(|started| started != stat.starttime);
        matches!(stat.state, 'Z' | 'X') || is_exiting || is_replaced
    }

    /// Whether a debugger has stopped the process. `observer` is the calling process.
    pub fn is_held_by_debugger(&self, observer: &Self) -> bool {
        self.is_visible_to(observer) && stat(self.id).is_some_and(|stat| stat.state == 't')
    }

    fn is_visible_to(&self, observer: &Self) -> bool {
        self.scope.is_some() && self.scope == observer.scope && self.id != observer.id
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}", self.id, self.host)
    }
}

fn stat(id: u32) -> Option<Stat> {
    procfs::process::Process::new(id as i32).ok()?.stat().ok()
}

fn kernel_setting(name: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?;
    Some(text.trim().to_owned())
}

fn current_scope() -> Option<String> {
    // A /proc that was mounted for another PID namespace describes other processes.
    if fs::read_link("/proc/self").ok()?.to_str()? != std::process::id().to_string() {
        return None;
    }
    let boot_id = kernel_setting("random/boot_id")?;
    let pid_namespace = fs::read_link("/proc/self/ns/pid").ok();
    let time_namespace = fs::read_link("/proc/self/ns/time").ok();
    Some(format!("{boot_id} {pid_namespace:?} {time_namespace:?}"))
}
