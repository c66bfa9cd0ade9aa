//! `rankwise doctor`.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::process::{Command, Output};

use rankwise::{
    AnyBackend, BackendInfo, CommBackend, Device, Env, Error, ErrorKind, ProcessGroup, Result, Shm,
};
use rankwise_backend::__private::{
    INSTALL_DIR, installed_plugins, linked_backends, plugin_folders, selected_backend,
};
use serde::Serialize;

const VARIABLES: [&str; 9] = [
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

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also load this backend, and exit with 1 if that fails
    #[arg(long, value_name = "B")]
    backend: Option<OsString>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Only load this backend, in a process that may crash.
    #[arg(long, hide = true)]
    probe: Option<OsString>,
}

pub fn main(args: &Args) -> Result<bool> {
    if let Some(selection) = &args.probe {
        drop(AnyBackend::open(Some(selection)));
        return Ok(true);
    }
    // First, so that it is loaded as it would be in a job.
    let requested = args.backend.as_deref().map(Finding::of_selection);
    let by_name = |name: &str| Finding::of_selection(name.as_ref());
    let report = Report {
        from_variable: selected_backend().as_deref().map(Finding::of_selection),
        backends: linked_backends().into_iter().map(by_name).collect(),
        plugins: installed_plugins().iter().map(|name| by_name(name)).collect(),
        plugin_folders: plugin_folders().iter().map(|path| path.display().to_string()).collect(),
        nccl: nccl_libraries(),
        cuda: cuda()
            .unwrap_or_else(|error| Cuda { error: Some(error.to_string()), ..Cuda::default() }),
        environment: environment(),
        requested,
    };
    if args.json { crate::say(serde_json::json!(report)) } else { crate::say(&report) }?;
    let failure = report.requested.and_then(|finding| finding.error);
    failure.iter().for_each(crate::complain);
    Ok(failure.is_none())
}

#[derive(Serialize)]
struct Report {
    requested: Option<Finding>,
    from_variable: Option<Finding>,
    backends: Vec<Finding>,
    plugins: Vec<Finding>,
    plugin_folders: Vec<String>,
    nccl: Vec<Finding>,
    cuda: Cuda,
    /// What is wrong with the variables.
    environment: Vec<String>,
}

/// What came of loading one backend.
#[derive(Serialize)]
struct Finding {
    selection: String,
    #[serde(flatten)]
    loaded: Option<Loaded>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Loaded {
    name: String,
    version: String,
    vendor: Option<String>,
    path: Option<String>,
    device_kind: String,
    ops: Vec<String>,
    #[serde(skip)]
    summary: String,
}

#[derive(Default, Serialize)]
struct Cuda {
    driver: Option<String>,
    gpus: Vec<String>,
    error: Option<String>,
}

impl Finding {
    fn of_selection(selection: &OsStr) -> Self {
        let backend = survives_loading(selection).and_then(|()| AnyBackend::open(Some(selection)));
        let loaded = |info: BackendInfo| Loaded {
            summary: format!("{info}, for {} memory", info.device_kind),
            ops: info.ops().map(|op| op.to_string()).collect(),
            path: info.library.map(|path| path.display().to_string()),
            name: info.name,
            version: info.version,
            vendor: info.vendor,
            device_kind: info.device_kind,
        };
        Self {
            selection: selection.display().to_string(),
            error: backend.as_ref().err().map(ToString::to_string),
            loaded: backend.ok().map(|backend| loaded(backend.info())),
        }
    }
}

/// A library that crashes as it loads must not take the report with it.
fn survives_loading(selection: &OsStr) -> Result<()> {
    let mut flag = OsString::from("--probe=");
    flag.push(selection);
    let mut probe = Command::new("/proc/self/exe");
    match probe.arg("doctor").arg(flag).output() {
        Ok(Output { status, stderr, .. }) if !status.success() => {
            let words = String::from_utf8_lossy(&stderr);
            let message = format!("loading it ends the program ({status})\n{words}");
            Err(Error::new(ErrorKind::Unavailable, message.trim()))
        }
        _ => Ok(()),
    }
}

fn environment() -> Vec<String> {
    let group = ProcessGroup::builder(Device::host()).build_with(Shm::default());
    let errors = [Env::read().err(), group.err()].into_iter().flatten();
    let folders = plugin_folders().into_iter().filter(|folder| !folder.is_dir());
    let folders = folders.map(|folder| {
        let is_install_dir = std::env::var_os(INSTALL_DIR).is_some_and(|value| value == folder);
        let variable = if is_install_dir { INSTALL_DIR } else { "RANKWISE_PLUGIN_PATH" };
        format!("{variable} lists {}, which is not a folder", folder.display())
    });
    let names = std::env::vars_os().map(|(name, _)| name.display().to_string());
    let unknown = names.filter(|name| {
        name.strip_prefix("RANKWISE_").is_some_and(|rest| !VARIABLES.contains(&rest))
    });
    let unknown = unknown.map(|name| {
        format!("{name} means nothing; RANKWISE_ goes before {}", VARIABLES.join(", "))
    });
    errors.map(|error| error.to_string()).chain(folders).chain(unknown).collect()
}

#[cfg(feature = "cuda")]
fn nccl_libraries() -> Vec<Finding> {
    let open = |path: &std::path::PathBuf| {
        let selection = [OsStr::new("nccl"), path.as_ref()].join(OsStr::new(":"));
        Finding { selection: path.display().to_string(), ..Finding::of_selection(&selection) }
    };
    rankwise::Nccl::installed().iter().map(open).collect()
}

#[cfg(feature = "cuda")]
fn cuda() -> Result<Cuda> {
    let (driver, gpus) = (rankwise_cuda::Cuda::driver_version()?, rankwise_cuda::Cuda::models()?);
    let error = rankwise_cuda::Cuda::open(0).err().map(|error| error.to_string());
    Ok(Cuda { driver: Some(driver), gpus, error })
}

#[cfg(not(feature = "cuda"))]
fn nccl_libraries() -> Vec<Finding> {
    Vec::new()
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Result<Cuda> {
    let message = "this program was built without CUDA; build it with its default features";
    Err(Error::new(ErrorKind::Unavailable, message))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.requested.is_some() {
            section(f, "--backend", self.requested.as_slice(), "")?;
        }
        if self.from_variable.is_some() {
            section(f, "RANKWISE_BACKEND", self.from_variable.as_slice(), "")?;
        }
        let folders = self.plugin_folders.join(", ");
        section(f, "Linked backends", &self.backends, "none")?;
        section(
            f,
            &format!("Plugins in {folders}"),
            &self.plugins,
            "none; list the folders of librankwise_NAME.so files in RANKWISE_PLUGIN_PATH",
        )?;
        section(f, "NCCL libraries, in the order of search", &self.nccl, "none")?;
        if !self.environment.is_empty() {
            writeln!(f, "Environment\n  NO  {}", self.environment.join("\n  NO  "))?;
        }
        let Cuda { driver, gpus, error } = &self.cuda;
        f.write_str("CUDA")?;
        driver.iter().try_for_each(|version| write!(f, "\n  ok  a driver for CUDA {version}"))?;
        gpus.iter()
            .enumerate()
            .try_for_each(|(at, model)| write!(f, "\n  ok  GPU {at}: {model}"))?;
        error.iter().try_for_each(|error| write!(f, "\n  NO  {error}"))
    }
}

fn section(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    findings: &[Finding],
    if_none: &str,
) -> fmt::Result {
    writeln!(f, "{title}")?;
    if findings.is_empty() {
        writeln!(f, "      {if_none}")?;
    }
    for Finding { selection, loaded, error } in findings {
        loaded.iter().try_for_each(|loaded| writeln!(f, "  ok  {}", loaded.summary))?;
        let mut error = error.iter().map(|error| error.replace('\n', "\n      "));
        error.try_for_each(|error| writeln!(f, "  NO  {selection}: {error}"))?;
    }
    Ok(())
}
