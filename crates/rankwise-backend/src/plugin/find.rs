//! Finds plugins by name. The plugin called `NAME` is the file `librankwise_NAME.so`.
//!
//! The search covers the folders in `RANKWISE_PLUGIN_PATH`, the folder of the running program, and
//! last the folder where `rankwise` itself is installed. Nothing here loads a file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

const FILE_PREFIX: &str = "librankwise_";
const FILE_SUFFIX: &str = ".so";

/// The environment variable that names the folder of the installed plugins. `rankwise run` sets it to
/// its own folder for the ranks that it starts.
pub const INSTALL_DIR: &str = "RANKWISE_INSTALL_DIR";

/// Every folder that is searched.
pub fn plugin_folders() -> Vec<PathBuf> {
    let mut folders = application_folders();
    if let Some(folder) = install_folder()
        && !folders.contains(&folder)
    {
        folders.push(folder);
    }
    folders
}

fn install_folder() -> Option<PathBuf> {
    env::var_os(INSTALL_DIR).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

/// The folders in `RANKWISE_PLUGIN_PATH`, and then that of the running program.
fn application_folders() -> Vec<PathBuf> {
    let plugin_path = env::var_os("RANKWISE_PLUGIN_PATH").unwrap_or_default();
    let mut folders = Vec::new();
    for mut folder in env::split_paths(&plugin_path) {
        if let Some(text) = folder.to_str() {
            folder = text.trim().into();
        }
        // An empty entry does not mean the working directory, as it would in PATH.
        if !folder.as_os_str().is_empty() {
            folders.push(folder);
        }
    }
    if let Some(folder) = program_folder() {
        folders.push(folder);
    }
    folders
}

/// The folder of the running program.
pub fn program_folder() -> Option<PathBuf> {
    env::current_exe().ok()?.parent().map(Path::to_owned)
}

/// The names of the plugins in the [`plugin_folders`], sorted. None is loaded.
pub fn installed_plugins() -> Vec<String> {
    let names: BTreeSet<_> =
        list_plugins(&plugin_folders()).into_iter().map(|plugin| plugin.name).collect();
    names.into_iter().collect()
}

/// The name that Cargo gives to the library of the crate `rankwise-NAME`.
pub(crate) fn plugin_file_name(name: &str) -> String {
    format!("{FILE_PREFIX}{}{FILE_SUFFIX}", name.to_ascii_lowercase().replace('-', "_"))
}

/// The distinct plugin files called `name`. `is_linked` says whether the program links a backend of
/// that name.
///
/// The install folder is searched only if the application has no such backend of its own. Otherwise
/// installing a plugin would make the name ambiguous, and break a program that worked before.
pub(crate) fn find_plugin_files(name: &str, is_linked: bool) -> Vec<PathBuf> {
    let files = distinct_files_named(name, &application_folders());
    if is_linked || !files.is_empty() {
        return files;
    }
    match install_folder() {
        Some(folder) => distinct_files_named(name, &[folder]),
        None => Vec::new(),
    }
}

struct PluginFile {
    /// The backend's name, as the file's name gives it.
    name: String,
    path: PathBuf,
}

/// Lists the plugins in `folders`, skipping any folder that cannot be read.
fn list_plugins(folders: &[PathBuf]) -> Vec<PluginFile> {
    let mut plugins = Vec::new();
    for folder in folders {
        let Ok(entries) = folder.read_dir() else { continue };
        for entry in entries.flatten() {
            let path = entry.path();
            if let Some(name) = backend_name(&path) {
                plugins.push(PluginFile { name, path });
            }
        }
    }
    plugins
}

/// The backend's name, if `path` is named like a plugin.
fn backend_name(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_str()?.strip_prefix(FILE_PREFIX)?.strip_suffix(FILE_SUFFIX)?;
    Some(name.replace('_', "-"))
}

/// The plugins called `name` in `folders`. Of several identical files, only the first is returned.
fn distinct_files_named(name: &str, folders: &[PathBuf]) -> Vec<PathBuf> {
    let wanted = plugin_file_name(name);
    let mut found = Vec::<PathBuf>::new();
    for plugin in list_plugins(folders) {
        if plugin_file_name(&plugin.name) != wanted {
            continue;
        }
        if !found.iter().any(|earlier| are_identical(&plugin.path, earlier)) {
            found.push(plugin.path);
        }
    }
    found
}

fn are_identical(a: &Path, b: &Path) -> bool {
    if a == b {
        return true;
    }
    // Reading anything else, such as a named pipe, could block.
    if !a.is_file() || !b.is_file() {
        return false;
    }
    match (fs::read(a), fs::read(b)) {
        (Ok(a_bytes), Ok(b_bytes)) => a_bytes == b_bytes,
        _ => false,
    }
}
