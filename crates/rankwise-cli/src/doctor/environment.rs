//! Finds environment variables that are set wrongly.

use std::ffi::OsStr;

use rankwise::__private::{HINTS_VARIABLE, Hint, check_hint, check_settings, start_logging};
use rankwise::{AnyBackend, BackendInfo, CommBackend, Env};
use rankwise_backend::__private::{INSTALL_DIR, configured_plugin_folders};

/// The variables that rankwise reads, without their `RANKWISE_` prefix.
const KNOWN_VARIABLES: [&str; 11] = [
    "BACKEND",
    "HINTS",
    "PLUGIN_PATH",
    "INSTALL_DIR",
    "TIMEOUT",
    "HEARTBEAT_TIMEOUT",
    "STRICT",
    "CHECK_NAN",
    "DUMP_DIR",
    "LOG",
    "SECRET",
];

/// One message for each problem. `loaded` has the selection string of each backend that can be loaded.
pub fn problems(loaded: &[&str]) -> Vec<String> {
    let mut problems = Vec::new();
    if let Err(error) = Env::read() {
        problems.push(error.to_string());
    }
    if let Err(error) = start_logging().and_then(|()| check_settings()) {
        problems.push(error.to_string());
    }
    match Hint::from_env() {
        Ok(hints) => problems.extend(hint_problems(&hints, loaded)),
        Err(error) => problems.push(error.to_string()),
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

/// A program may use any of the backends, so a hint is wrong only if none that it is for knows it.
fn hint_problems(hints: &[Hint], loaded: &[&str]) -> Vec<String> {
    if hints.is_empty() {
        return Vec::new();
    }
    let open = |selection: &&str| AnyBackend::open(Some(OsStr::new(selection))).ok();
    let backends: Vec<BackendInfo> =
        loaded.iter().filter_map(open).map(|backend| backend.info()).collect();
    let mut problems = Vec::new();
    for hint in hints {
        let is_known = |backend| hint.is_for(backend) && check_hint(backend, &hint.name).is_ok();
        if !backends.iter().any(is_known) {
            problems.push(format!("{HINTS_VARIABLE} has {hint}, which no backend above takes"));
        }
    }
    problems
}
