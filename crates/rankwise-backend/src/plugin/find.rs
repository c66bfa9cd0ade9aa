//! Finds plugins by name. The plugin called `NAME` is the file `librankwise_NAME.so`, or that with a
//! version after it, as in `librankwise_NAME.so.1`. Nothing here loads a file.
//!
//! The first plugin of a name wins, in this order:
//!
//! 1. Files without a version in the application's folders: those in `RANKWISE_PLUGIN_PATH`, and then
//!    that of the running program. These alone can make the name of a linked backend ambiguous.
//! 2. Files without a version in the install folder.
//! 3. Files with a version in all those folders.
//! 4. Files of either kind in the standard folders, which are `lib/rankwise` under each active prefix.
//!
//! Steps 3 and 4 come last so that installing a package never changes the backend of a program that
//! already finds one.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

const FILE_PREFIX: &str = "librankwise_";
const FILE_SUFFIX: &str = ".so";

/// The folder under a prefix into which packages install plugins.
const STANDARD_FOLDER: &str = "lib/rankwise";

/// The environment variable that names the folder of the installed plugins. `rankwise run` sets it to
/// its own folder for the ranks that it starts.
pub const INSTALL_DIR: &str = "RANKWISE_INSTALL_DIR";

/// Every folder that is searched.
pub fn plugin_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for folder in configured_plugin_folders().into_iter().chain(standard_folders()) {
        if !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}

/// The folders that the user has named, and the program's own. Unlike a standard folder, each should
/// exist.
pub fn configured_plugin_folders() -> Vec<PathBuf> {
    let mut folders = application_folders();
    if let Some(folder) = folder_from_env(INSTALL_DIR)
        && !folders.contains(&folder)
    {
        folders.push(folder);
    }
    folders
}

fn folder_from_env(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|folder| !folder.is_empty()).map(PathBuf::from)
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

fn standard_folders() -> Vec<PathBuf> {
    let mut prefixes = Vec::new();
    prefixes.extend(folder_from_env("VIRTUAL_ENV"));
    prefixes.extend(folder_from_env("CONDA_PREFIX"));
    for folder in [program_folder(), folder_from_env(INSTALL_DIR)].into_iter().flatten() {
        // Only a `bin` folder has a prefix. The parent of any other may be anyone's, as `/tmp` is.
        if folder.ends_with("bin") {
            prefixes.extend(folder.parent().map(Path::to_owned));
        }
    }
    prefixes.into_iter().map(|prefix| prefix.join(STANDARD_FOLDER)).collect()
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

/// The plugin file that `name` selects. `is_linked` says whether the program links a backend of that
/// name, and a file then makes the name ambiguous.
///
/// An installed plugin never does that, since installing it would break a program that worked before.
pub(crate) fn find_plugin_file(name: &str, is_linked: bool) -> Option<PathBuf> {
    if !is_linked {
        return plugin_files_named(name).into_iter().next();
    }
    let plugins = list_plugins_named(name, &application_folders());
    plugins.into_iter().find(|plugin| plugin.version.is_empty()).map(|plugin| plugin.path)
}

/// All plugin files called `name`, in the order of the search. Of several identical files, only the
/// first is returned.
pub fn distinct_plugin_files(name: &str) -> Vec<PathBuf> {
    let mut found = Vec::<PathBuf>::new();
    for path in plugin_files_named(name) {
        if !found.iter().any(|earlier| are_identical(&path, earlier)) {
            found.push(path);
        }
    }
    found
}

fn plugin_files_named(name: &str) -> Vec<PathBuf> {
    let mut plugins = list_plugins_named(name, &configured_plugin_folders());
    // The sort is stable, so each kind of file stays in the order of its folders.
    plugins.sort_by_key(|plugin| !plugin.version.is_empty());
    plugins.extend(list_plugins_named(name, &standard_folders()));
    plugins.into_iter().map(|plugin| plugin.path).collect()
}

struct PluginFile {
    /// The backend's name, as the file's name gives it.
    name: String,
    /// The numbers after `.so`, if any.
    version: Vec<u64>,
    path: PathBuf,
}

impl PluginFile {
    /// Returns `None` unless `path` is named like a plugin.
    fn parse(path: PathBuf) -> Option<Self> {
        let file_name = path.file_name()?.to_str()?;
        let (name, rest) = file_name.strip_prefix(FILE_PREFIX)?.rsplit_once(FILE_SUFFIX)?;
        let mut version = Vec::new();
        if !rest.is_empty() {
            for number in rest.strip_prefix('.')?.split('.') {
                version.push(number.parse().ok()?);
            }
        }
        Some(Self { name: name.replace('_', "-"), version, path })
    }

    /// Orders the files of one folder: `.so`, and then the newest version. `.so.2` comes before
    /// `.so.2.1`, because it is the link by which a package chooses among those.
    fn preference(&self) -> impl Ord + use<> {
        let major = self.version.first().copied().map(Reverse);
        (major, self.version.len() > 1, Reverse(self.version.clone()), self.path.clone())
    }
}

/// Lists the plugins in `folders`, skipping any folder that cannot be read.
fn list_plugins(folders: &[PathBuf]) -> Vec<PluginFile> {
    let mut plugins = Vec::new();
    for folder in folders {
        let Ok(entries) = folder.read_dir() else { continue };
        let mut in_folder: Vec<_> =
            entries.flatten().filter_map(|entry| PluginFile::parse(entry.path())).collect();
        in_folder.sort_by_key(PluginFile::preference);
        plugins.extend(in_folder);
    }
    plugins
}

fn list_plugins_named(name: &str, folders: &[PathBuf]) -> Vec<PluginFile> {
    let wanted = plugin_file_name(name);
    let mut plugins = list_plugins(folders);
    plugins.retain(|plugin| plugin_file_name(&plugin.name) == wanted);
    plugins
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
