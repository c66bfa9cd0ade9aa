//! Finds the plugin files that their name does not select.

use rankwise_backend::__private::{distinct_plugin_files, installed_plugins, linked_backends};
use serde::Serialize;

/// A plugin file that only its path selects. A copy of the selected file does not count.
#[derive(Serialize)]
pub struct ShadowedFile {
    pub path: String,
    /// What comes first: a path, or a linked backend.
    pub by: String,
}

pub fn shadowed_files() -> Vec<ShadowedFile> {
    let mut shadowed = Vec::new();
    let mut seen = Vec::new();
    for name in linked_backends().into_iter().map(String::from).chain(installed_plugins()) {
        let mut files = distinct_plugin_files(&name);
        // Names that differ only in their case have the same files.
        if files.is_empty() || seen.contains(&files[0]) {
            continue;
        }
        seen.push(files[0].clone());
        let by = if linked_backends().contains(&&*name) {
            format!("the linked backend {name}")
        } else {
            files.remove(0).display().to_string()
        };
        for file in files {
            shadowed.push(ShadowedFile { path: file.display().to_string(), by: by.clone() });
        }
    }
    shadowed
}
