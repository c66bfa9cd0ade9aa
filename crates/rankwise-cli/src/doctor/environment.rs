//! Finds environment variables that are set wrongly.

use rankwise::{Device, Env, ProcessGroup, Shm};
use rankwise_backend::__private::{INSTALL_DIR, configured_plugin_folders};

/// The variables that rankwise reads, without their `RANKWISE_` prefix.
const KNOWN_VARIABLES: [&str; 9] = [
    "BACKEND",
    "PLUGIN_PATH",
    "INSTALL_DIR",
    "TIMEOUT",
    "HEARTBEAT_TIMEOUT",
    "STRICT",
    "CHECK_NAN",
    "DUMP_DIR",
    "LOG",
];

/// One message for each problem.
pub fn problems() -> Vec<String> {
    let mut problems = Vec::new();
    // Building a group of one rank parses the settings exactly as a job would.
    let group = ProcessGroup::builder(Device::host()).build_with(Shm::default());
    if let Err(error) = Env::read() {
        problems.push(error.to_string());
    }
    if let Err(error) = group {
        problems.push(error.to_string());
    }

    for folder in configured_plugin_folders() {
        if folder.is_dir() {
            continue;
        }
        let is_install_dir = std::env::var_os(INSTALL_DIR).is_some_and(|value| value == folder);
        let variable = if is_install_dir { INSTALL_DIR } else { "RANKWISE_PLUGIN_PATH" };
        problems.push(format!("{variable} lists {}, which is not a folder", folder.display()));
    }

    for (name, _) in std::env::vars_os() {
        let name = name.display().to_string();
        if let Some(suffix) = name.strip_prefix("RANKWISE_")
            && !KNOWN_VARIABLES.contains(&suffix)
        {
            let known = KNOWN_VARIABLES.join(", ");
            problems.push(format!("{name} means nothing; RANKWISE_ goes before {known}"));
        }
    }
    problems
}
