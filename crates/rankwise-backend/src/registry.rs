//! Opens the backend that a selection string names, whether it is linked in or a plugin.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use crate::erased::ErasedBackend;
use crate::opening::Opening;
use crate::plugin::abi::RankwiseHost;
use crate::plugin::{find_plugin_file, installed_plugins, plugin_file_name, plugin_folders};
use crate::selection::{BACKEND_VARIABLE, Selection, selected_backend};
use crate::{CommBackend, Error, ErrorKind, Plugin, Result};

pub(crate) const DEFAULT_BACKEND: &str = "shm";

/// Lets programs that link this crate select a backend by name.
///
/// Rust links only the crates that a program mentions, so the program needs at least
/// `use the_crate as _;`.
#[macro_export]
macro_rules! register_backend {
    ($name:expr, $backend:ty) => {
        $crate::__private::inventory::submit! {
            $crate::__private::Registration::new::<$backend>($name)
        }
    };
}

/// One use of [`register_backend!`]. The `inventory` crate collects these from every linked crate
/// before `main` starts.
#[doc(hidden)]
#[derive(Debug)]
pub struct Registration {
    name: &'static str,
    open: fn(Option<&OsStr>) -> Result<Arc<dyn ErasedBackend>>,
    gives_way: bool,
}

impl Registration {
    pub const fn new<B: CommBackend>(name: &'static str) -> Self {
        Self { name, open: open_erased::<B>, gives_way: false }
    }

    /// Lets any other backend of the same name go first. It is for one that rankwise has begun to link
    /// when others may have taken its name.
    #[must_use]
    pub const fn giving_way(self) -> Self {
        Self { gives_way: true, ..self }
    }
}

inventory::collect!(Registration);

fn open_erased<B: CommBackend>(library: Option<&OsStr>) -> Result<Arc<dyn ErasedBackend>> {
    Ok(Arc::new(B::open(library)?))
}

/// The names of the backends that are linked into this program, sorted.
pub fn linked_backends() -> Vec<&'static str> {
    let mut names: Vec<_> = inventory::iter::<Registration>().map(|entry| entry.name).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// Opens the backend that `RANKWISE_BACKEND` selects, or else the default.
pub(crate) fn open_default(host: &'static RankwiseHost) -> Result<Arc<dyn ErasedBackend>> {
    match selected_backend() {
        Some(selection) => open(&selection, host).map_err(|error| error.context(BACKEND_VARIABLE)),
        None => open(DEFAULT_BACKEND.as_ref(), host),
    }
}

/// Opens the backend that `text` selects. A linked backend's name must match no other. A plugin is given
/// the table `host`.
pub(crate) fn open(text: &OsStr, host: &'static RankwiseHost) -> Result<Arc<dyn ErasedBackend>> {
    let selection = Selection::parse(text)?;
    let _opening = Opening::begin(text)?;
    let load = |file: &Path| Plugin::load_for(host, file, selection.library);
    if selection.is_path() {
        return Ok(Arc::new(load(selection.backend.as_ref())?));
    }
    let name = selection.backend.to_string_lossy();
    let mut linked: Vec<_> =
        inventory::iter::<Registration>().filter(|entry| is_same_name(entry.name, &name)).collect();
    if linked.iter().any(|entry| entry.gives_way)
        && (linked.len() > 1 || find_plugin_file(&name, false).is_some())
    {
        linked.retain(|entry| !entry.gives_way);
    }
    // A plugin has a registry of its own, without the backends that its program links.
    if linked.is_empty()
        && let Some(backend) = Plugin::open_in_host(text)?
    {
        return Ok(Arc::new(backend));
    }
    let plugin_file = find_plugin_file(&name, !linked.is_empty());
    match (linked.as_slice(), plugin_file.as_deref()) {
        ([registration], None) => (registration.open)(selection.library),
        ([], Some(file)) => Ok(Arc::new(check_name(load(file)?, &name, file)?)),
        ([], None) => Err(not_found(&name)),
        _ => Err(ambiguous(&name, linked.len(), plugin_file.as_deref())),
    }
}

/// Checks that the plugin that was found under `name` calls itself the same.
fn check_name(plugin: Plugin, name: &str, file: &Path) -> Result<Plugin> {
    let actual = plugin.info().name;
    if !is_same_name(&actual, name) {
        let message = format!(
            "{} holds the backend {actual:?}, not {name:?}; rename it to {}, or change the name \
             in its info",
            file.display(),
            plugin_file_name(&actual)
        );
        return Err(Error::new(ErrorKind::InvalidConfig, message));
    }
    Ok(plugin)
}

/// Compares two backend names, ignoring case and treating `-` and `_` as equal.
fn is_same_name(a: &str, b: &str) -> bool {
    plugin_file_name(a) == plugin_file_name(b)
}

fn ambiguous(name: &str, linked_count: usize, plugin_file: Option<&Path>) -> Error {
    let mut candidates = vec!["one linked into this program".to_owned(); linked_count];
    candidates.extend(plugin_file.map(|file| file.display().to_string()));
    let message = format!(
        "several backends are named {name:?}: {}; remove all but one, or give a plugin's path",
        candidates.join(" and ")
    );
    Error::new(ErrorKind::InvalidConfig, message)
}

fn not_found(name: &str) -> Error {
    let mut known: Vec<_> = linked_backends().into_iter().map(String::from).collect();
    known.extend(installed_plugins());
    Error::new(ErrorKind::Unavailable, unknown_name_message(name, &known))
}

fn unknown_name_message(name: &str, known: &[String]) -> String {
    let advice = advice_for_unknown(name);
    // A layer in a program of version 0.1.0 sees no linked backend, so there may be none to offer.
    if known.is_empty() {
        return format!("no backend is named {name:?}; {advice}");
    }
    format!("no backend is named {name:?}; choose from {}, or {advice}", known.join(", "))
}

/// Guesses what the user meant by `name`, and says how to get it.
fn advice_for_unknown(name: &str) -> String {
    if name.contains(".so") {
        return format!("write ./{name} for a file in the working directory");
    }
    if is_same_name(name, "gloo") {
        return "in Gloo's place name none, which gives shm on one machine and tcp on several"
            .into();
    }
    let is_ours = ["ncclx", "cuda-ipc", "mpi"].iter().any(|ours| is_same_name(ours, name));
    let build = if is_ours { "run `just install-plugins` in a clone of rankwise, or " } else { "" };
    let folders: Vec<_> =
        plugin_folders().iter().map(|folder| folder.display().to_string()).collect();
    format!(
        "{build}add the folder of {} to RANKWISE_PLUGIN_PATH (it is not in {})",
        plugin_file_name(name),
        folders.join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_choice_is_offered_where_no_backend_is_known() {
        let message = unknown_name_message("shm", &[]);
        assert!(message.starts_with("no backend is named \"shm\"; add the folder"), "{message}");
    }
}
