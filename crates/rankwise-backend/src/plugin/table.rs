//! Loads a plugin's file, and gets its table of functions.

use std::fmt;
use std::path::Path;

use libloading::Library;

use super::abi::{RankwiseHost, RankwisePlugin};
use super::data::read_sized;
use crate::{Error, ErrorKind, Result, open_library};

/// The major version of the ABI that this host implements.
const ABI_VERSION: u32 = 1;
/// If a file has no entry function for our version, we look for versions up to this one, so that the
/// error can say which version the file is for.
const MAX_PROBED_VERSION: u32 = 99;

/// The type of `rankwise_plugin_v1`.
type EntryFunction = unsafe extern "C" fn(*const RankwiseHost) -> *const RankwisePlugin;

/// Loads the plugin at `path`, and copies its table. The required functions are all present.
pub(super) fn load_table(path: &Path, host: &'static RankwiseHost) -> Result<RankwisePlugin> {
    // SAFETY: the user named this file as a plugin, and so trusts its initialisers.
    let library = unsafe { open_library(path) }?;
    let Some(entry) = find_entry(&library, ABI_VERSION) else {
        return Err(unusable_plugin(path, explain_missing_entry(&library, path)));
    };
    // SAFETY: version 1 of the ABI gives the entry this signature, and the host's table is static, as
    // it requires.
    let raw_table = unsafe { entry(host) };
    if raw_table.is_null() {
        return Err(unusable_plugin(path, "its entry function returned null"));
    }
    // SAFETY: the table starts with its size, and each of its other fields may be null.
    let table = unsafe { read_sized(raw_table) };
    let required = [
        ("open", table.open.is_some()),
        ("info", table.info.is_some()),
        ("create", table.create.is_some()),
        ("launch", table.launch.is_some()),
        ("destroy", table.destroy.is_some()),
        ("abort", table.abort.is_some()),
        ("free", table.free.is_some()),
    ];
    for (name, is_present) in required {
        if !is_present {
            let reason = format!("its table's `{name}` is null or beyond its size");
            return Err(unusable_plugin(path, reason));
        }
    }
    Ok(table)
}

/// Looks up the entry function of `version`. Only that of [`ABI_VERSION`] may be called.
fn find_entry(library: &Library, version: u32) -> Option<EntryFunction> {
    // SAFETY: the type is right for our own version, and no other version's entry is called. The
    // pointer stays valid because the library is never unloaded.
    let symbol = unsafe { library.get::<EntryFunction>(format!("rankwise_plugin_v{version}")) };
    symbol.ok().map(|symbol| *symbol)
}

fn explain_missing_entry(library: &Library, path: &Path) -> String {
    match (0..=MAX_PROBED_VERSION).find(|&version| find_entry(library, version).is_some()) {
        Some(version) => format!(
            "it is a plugin for version {version} of the ABI, and this program speaks version \
             {ABI_VERSION}; get a build of it for that"
        ),
        None => format!(
            "it is not a rankwise plugin (it has no rankwise_plugin_v{ABI_VERSION}, which \
             export_backend! writes); if it is a build of NCCL, write nccl:{}",
            path.display()
        ),
    }
}

pub(super) fn unusable_plugin(path: &Path, reason: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot use {}: {reason}", path.display()))
}
