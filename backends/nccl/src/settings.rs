//! Reads NCCL's own settings, and refuses those under which a group could not keep its promises.

use std::path::PathBuf;
use std::{env, fs};

use rankwise_backend::{Error, ErrorKind, Init, Result};

use crate::library::{Library, Version};

/// The value that NCCL will find for `name`: in the environment, or else in its configuration files.
fn setting(name: &str) -> Option<String> {
    if let Ok(value) = env::var(name) {
        return Some(value.trim().to_owned());
    }
    let users_file = match env::var_os("NCCL_CONF_FILE") {
        Some(path) => Some(PathBuf::from(path)),
        None => env::home_dir().map(|home| home.join(".nccl.conf")),
    };
    for file in users_file.into_iter().chain(["/etc/nccl.conf".into()]) {
        for line in fs::read_to_string(file).unwrap_or_default().lines() {
            if let Some((key, value)) = line.split_once('=')
                && key == name
            {
                return Some(value.trim().to_owned());
            }
        }
    }
    None
}

/// Whether a setting that is a number is on or off, or `None` if it is not set.
pub fn switch(name: &str) -> Option<bool> {
    let number: i64 = setting(name)?.parse().ok()?;
    Some(number != 0)
}

pub fn check_settings(library: &Library, init: &Init<'_>) -> Result<()> {
    if library.is_ncclx()
        && let Some(scope) = setting("NCCL_COMM_ABORT_SCOPE")
        && (scope == "none" || scope == "job")
    {
        let effect = if scope == "none" { "does nothing" } else { "exits the process" };
        let message = format!(
            "with NCCL_COMM_ABORT_SCOPE={scope}, NCCLX's abort {effect}, so a failure could not be \
             reported; unset it, or set it to comm"
        );
        return Err(Error::new(ErrorKind::InvalidConfig, message));
    }
    // The variable overrides the config's field, so a link cannot opt out.
    if init.is_link
        && library.version >= Version::IMPLICIT_LAUNCH_ORDER
        && switch("NCCL_LAUNCH_ORDER_IMPLICIT") == Some(true)
    {
        let message = "a link launches from a thread of its own, which is fatal in NCCL with \
                       NCCL_LAUNCH_ORDER_IMPLICIT=1; unset it, since groups have a launch order \
                       without it, or use the group's send, recv and batch";
        return Err(Error::new(ErrorKind::InvalidConfig, message));
    }
    Ok(())
}
