//! Lists this process's ancestors, which show which of several nested launchers is the innermost.

use std::collections::HashMap;

use procfs::process::Process;

/// A launcher is only a few levels up. This limit ends the walk if reused process ids form a cycle.
const MAX_ANCESTORS: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Ancestor {
    /// The executable's name, which the kernel cuts to 15 bytes.
    pub program: String,
    /// The process id and start time, which together are never reused on this machine.
    pub identity: String,
    /// The environment that the process started with. It is empty for another user's process.
    pub variables: HashMap<String, String>,
}

/// The ancestors, starting with the parent. Process 1 is left out: it adopts the orphans of every
/// job, so it does not identify one.
pub(super) fn ancestors() -> Vec<Ancestor> {
    let mut ancestors = Vec::new();
    let mut pid = std::os::unix::process::parent_id() as i32;
    while pid > 1 && ancestors.len() < MAX_ANCESTORS {
        let Ok(process) = Process::new(pid) else { break };
        let Ok(stat) = process.stat() else { break };
        ancestors.push(Ancestor {
            program: stat.comm,
            identity: format!("process {pid} of {}", stat.starttime),
            variables: initial_environment(&process),
        });
        pid = stat.ppid;
    }
    ancestors
}

/// The ancestors' process ids, starting with the parent. Process 1 is included, since in a container it is
/// often a rank.
pub(super) fn ancestor_ids() -> Vec<u32> {
    let mut ids = Vec::new();
    let mut id = std::os::unix::process::parent_id();
    while id > 0 && ids.len() < MAX_ANCESTORS {
        ids.push(id);
        let Ok(stat) = Process::new(id as i32).and_then(|process| process.stat()) else { break };
        id = stat.ppid as u32;
    }
    ids
}

/// Values are trimmed as `read_var` trims this process's own, so that the two can be compared.
fn initial_environment(process: &Process) -> HashMap<String, String> {
    let mut variables = HashMap::new();
    for (name, value) in process.environ().unwrap_or_default() {
        variables.insert(name.to_string_lossy().into(), value.to_string_lossy().trim().into());
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parent_comes_first() {
        let parent = std::os::unix::process::parent_id();
        if parent > 1 {
            assert!(ancestors()[0].identity.starts_with(&format!("process {parent} of ")));
        }
    }
}
