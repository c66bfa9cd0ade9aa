//! Tries to load one backend, and survives a library that crashes while it loads.

use std::ffi::{OsStr, OsString};
use std::process::Command;

use rankwise::{AnyBackend, BackendInfo, CommBackend, Error, ErrorKind, Result};
use rankwise_backend::PYTORCH_HINT;
use serde::Serialize;

/// The result of loading one backend. Exactly one of `loaded` and `error` is set.
#[derive(Serialize)]
pub struct Probe {
    /// The name or path that was loaded.
    pub selection: String,
    #[serde(flatten)]
    pub loaded: Option<LoadedBackend>,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct LoadedBackend {
    name: String,
    version: String,
    vendor: Option<String>,
    path: Option<String>,
    device_kind: String,
    ops: Vec<String>,
    hints: Vec<String>,
    capabilities: Vec<CapabilityReport>,
    extensions: Vec<ExtensionReport>,
    native_handle: Option<String>,
    /// The backend's line in the text report.
    #[serde(skip)]
    pub summary: String,
    /// The lines below it.
    #[serde(skip)]
    pub details: Vec<String>,
}

#[derive(Serialize)]
struct CapabilityReport {
    ops: Vec<String>,
    dtypes: Vec<String>,
    reductions: Vec<String>,
}

#[derive(Serialize)]
struct ExtensionReport {
    name: String,
    version: u32,
}

impl Probe {
    /// Loads `selection`, which is written as for `--backend`.
    pub fn run(selection: &OsStr) -> Self {
        let backend = load_in_child(selection).and_then(|()| AnyBackend::open(Some(selection)));
        let selection = selection.display().to_string();
        match backend {
            Ok(backend) => {
                Self { selection, loaded: Some(LoadedBackend::new(backend.info())), error: None }
            }
            Err(error) => Self { selection, loaded: None, error: Some(error.to_string()) },
        }
    }
}

impl LoadedBackend {
    fn new(info: BackendInfo) -> Self {
        let mut capabilities = Vec::new();
        for capability in info.capabilities() {
            capabilities.push(CapabilityReport {
                ops: names(&capability.ops),
                dtypes: names(&capability.dtypes),
                reductions: names(&capability.reductions),
            });
        }
        let mut extensions = Vec::new();
        for extension in &info.extensions {
            extensions
                .push(ExtensionReport { name: extension.name.clone(), version: extension.version });
        }
        Self {
            details: details(&info),
            hints: users_hints(&info),
            capabilities,
            extensions,
            summary: format!("{info}, for {} memory", info.device_kind),
            ops: info.ops().map(|op| op.to_string()).collect(),
            path: info.library.map(|path| path.display().to_string()),
            name: info.name,
            version: info.version,
            vendor: info.vendor,
            device_kind: info.device_kind,
            native_handle: info.native_handle,
        }
    }
}

fn names(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

/// The hint for joining a PyTorch job is the group's to set.
fn users_hints(info: &BackendInfo) -> Vec<String> {
    info.hints.iter().filter(|hint| *hint != PYTORCH_HINT).cloned().collect()
}

fn details(info: &BackendInfo) -> Vec<String> {
    let mut lines = Vec::new();
    let hints = users_hints(info);
    if !hints.is_empty() {
        lines.push(format!("hints: {}", hints.join(", ")));
    }
    for capability in info.capabilities() {
        lines.push(format!("implements: {capability}"));
    }
    for extension in &info.extensions {
        lines.push(format!("extension: {}, version {}", extension.name, extension.version));
    }
    if let Some(type_name) = &info.native_handle {
        lines.push(format!("native handle: {type_name}"));
    }
    lines
}

/// Loads the backend in a copy of this program, and fails if that copy crashes.
fn load_in_child(selection: &OsStr) -> Result<()> {
    let mut flag = OsString::from("--probe=");
    flag.push(selection);
    // A child that cannot be started says nothing about the backend.
    let Ok(output) = Command::new("/proc/self/exe").arg("doctor").arg(flag).output() else {
        return Ok(());
    };
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let message = format!("loading it ends the program ({})\n{stderr}", output.status);
    Err(Error::new(ErrorKind::Unavailable, message.trim()))
}
