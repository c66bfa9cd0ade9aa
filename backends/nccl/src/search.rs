//! Searches for NCCL's file in the places where users install it.
//!
//! The search is not left to the dynamic loader, for two reasons. Given a bare name, the loader returns
//! whichever build the process loaded first. It also reads an empty entry of `LD_LIBRARY_PATH` as the
//! working directory.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rankwise_backend::{Error, ErrorKind, Result};

use crate::library::Library;

const LOADER_CACHE: &str = "/etc/ld.so.cache";

/// A search for one file name.
pub struct Search<'a> {
    file_name: &'a OsStr,
    /// The folders to look in, in order.
    folders: Vec<PathBuf>,
    /// `NCCL_HOME`. A user who sets it wants that build, so no other folder is searched.
    nccl_home: Option<PathBuf>,
}

/// What the error says when the search finds nothing.
pub struct InstallAdvice {
    pub backend_name: &'static str,
    pub how_to_install: &'static str,
}

impl<'a> Search<'a> {
    pub fn new(file_name: &'a OsStr) -> Self {
        let nccl_home = folder_from_env("NCCL_HOME");
        let folders = match &nccl_home {
            Some(home) => folders_in_home(home).into(),
            // A Python environment comes before the system, as it does for PyTorch. A rank that joins a
            // PyTorch job needs the same version as the others.
            None => [library_path_folders(), python_folders(), system_folders(file_name)].concat(),
        };
        Self { file_name, folders, nccl_home }
    }

    /// The files that exist, in order, without duplicates.
    pub fn candidates(&self) -> Vec<PathBuf> {
        let mut candidates = Vec::new();
        let mut real_paths = HashSet::new();
        for folder in &self.folders {
            let file = folder.join(self.file_name);
            // Like the loader, skip a file for another processor. In NCCL_HOME it is an error instead.
            if self.nccl_home.is_none() && is_for_another_processor(&file) {
                continue;
            }
            let Ok(real_path) = file.canonicalize() else { continue };
            let is_new = real_paths.insert(real_path);
            if is_new {
                candidates.push(file);
            }
        }
        candidates
    }

    /// Loads the candidates in order, and returns what `recognize` makes of the first that it accepts.
    /// A file that cannot be loaded ends the search, so that no other build is silently used.
    pub fn load_first<T>(
        &self,
        advice: &InstallAdvice,
        recognize: fn(Library) -> Result<T>,
    ) -> Result<T> {
        if let Some(home) = &self.nccl_home {
            let loaded = Library::open(&file_in_home(home, self.file_name)).and_then(recognize);
            return loaded.map_err(|error| blame_nccl_home(home, error));
        }
        let mut rejections = Vec::new();
        for file in self.candidates() {
            let library = Library::open(&file).map_err(|error| {
                error.context(
                    "the search for NCCL ends at a file that will not do; replace it, or set NCCL_HOME",
                )
            })?;
            match recognize(library) {
                Ok(backend) => return Ok(backend),
                Err(error) => rejections.push(error),
            }
        }
        Err(self.not_found(advice, &rejections))
    }

    fn not_found(&self, advice: &InstallAdvice, rejections: &[Error]) -> Error {
        let InstallAdvice { backend_name, how_to_install } = advice;
        let file = self.file_name.display();
        let folders: Vec<_> =
            self.folders.iter().map(|folder| folder.display().to_string()).collect();
        let mut message = format!(
            "no usable {file} was found. Install one ({how_to_install}), set NCCL_HOME, or name it: \
             RANKWISE_BACKEND={backend_name}:/path/{file}. NCCL_HOME is not set; the search covered \
             {} and {LOADER_CACHE}",
            folders.join(", ")
        );
        for rejection in rejections {
            message += &format!("\n  {rejection}");
        }
        Error::new(ErrorKind::Unavailable, message)
    }
}

fn folders_in_home(home: &Path) -> [PathBuf; 4] {
    ["lib", "lib64", "build/lib", ""].map(|lib| home.join(lib))
}

/// The file called `file_name` in an installation of NCCL. If there is none, the usual place, so that the
/// error names a path.
pub fn file_in_home(home: &Path, file_name: &OsStr) -> PathBuf {
    let files = folders_in_home(home).map(|folder| folder.join(file_name));
    files.iter().find(|file| file.exists()).unwrap_or(&files[0]).clone()
}

fn blame_nccl_home(home: &Path, error: Error) -> Error {
    let hint = if home.is_file() { " to a file, but must be a folder" } else { "" };
    error.context(format_args!("NCCL_HOME is set{hint}; correct or unset it"))
}

/// The fields of an ELF header that say which processor a file is for.
#[derive(PartialEq)]
struct ElfTarget {
    /// `EI_CLASS`: 32 or 64 bits.
    class: u8,
    /// `e_machine`.
    machine: [u8; 2],
}

fn elf_target(file: &Path) -> Option<ElfTarget> {
    let mut header = [0; 20];
    fs::File::open(file).ok()?.read_exact_at(&mut header, 0).ok()?;
    if !header.starts_with(b"\x7fELF") {
        return None;
    }
    Some(ElfTarget { class: header[4], machine: [header[18], header[19]] })
}

fn is_for_another_processor(file: &Path) -> bool {
    // Opening anything else, such as a named pipe, could block.
    if !file.is_file() {
        return false;
    }
    match (elf_target(file), elf_target("/proc/self/exe".as_ref())) {
        (Some(theirs), Some(ours)) => theirs != ours,
        _ => false,
    }
}

fn library_path_folders() -> Vec<PathBuf> {
    let library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&library_path).filter(|folder| folder.is_absolute()).collect()
}

/// The folders where the loader's cache has `file_name`, and then the usual system folders.
fn system_folders(file_name: &OsStr) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    // Every format of the cache holds each library's whole path as a C string, so it needs no parser.
    let cache = fs::read(LOADER_CACHE).unwrap_or_default();
    for string in cache.split(|&byte| byte == 0) {
        let path = Path::new(OsStr::from_bytes(string));
        if path.is_absolute()
            && path.file_name() == Some(file_name)
            && let Some(folder) = path.parent()
        {
            folders.push(folder.to_owned());
        }
    }
    folders.push(format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into());
    folders.push("/usr/lib64".into());
    folders.push("/usr/lib".into());
    folders
}

/// The value of `variable`, trimmed, unless it is unset or blank.
fn folder_from_env(variable: &str) -> Option<PathBuf> {
    let mut value = env::var_os(variable)?;
    if let Some(text) = value.to_str() {
        value = text.trim().into();
    }
    if value.is_empty() { None } else { Some(value.into()) }
}

/// The folders where pip or conda would have put NCCL, without duplicates.
fn python_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    let environments =
        [folder_from_env("VIRTUAL_ENV"), folder_from_env("CONDA_PREFIX"), python_prefix_on_path()];
    for prefix in environments.iter().flatten() {
        folders.extend(wheel_folders(prefix));
        // Conda's package puts the library here.
        folders.push(prefix.join("lib"));
    }
    // Outside any environment, pip installs below these.
    if let Some(home) = folder_from_env("HOME") {
        folders.extend(wheel_folders(&home.join(".local")));
    }
    folders.extend(wheel_folders(Path::new("/usr/local")));
    folders.extend(wheel_folders(Path::new("/usr")));

    let mut distinct = Vec::new();
    for folder in folders {
        if !distinct.contains(&folder) {
            distinct.push(folder);
        }
    }
    distinct
}

/// The prefix of the first `python3` on `PATH`, unless that is the system's own.
fn python_prefix_on_path() -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let bin =
        env::split_paths(&path).find(|bin| bin.is_absolute() && bin.join("python3").exists())?;
    let prefix = bin.parent()?;
    let is_system = prefix == Path::new("/usr") || prefix == Path::new("/");
    if is_system { None } else { Some(prefix.to_owned()) }
}

/// Where NVIDIA's wheel would be, for each Python below `prefix`.
fn wheel_folders(prefix: &Path) -> Vec<PathBuf> {
    let Ok(entries) = prefix.join("lib").read_dir() else { return Vec::new() };
    let mut folders = Vec::new();
    for entry in entries.flatten() {
        if !entry.file_name().as_encoded_bytes().starts_with(b"python") {
            continue;
        }
        for name in ["site-packages", "dist-packages"] {
            let packages = entry.path().join(name);
            if packages.is_dir() {
                folders.push(packages.join("nvidia/nccl/lib"));
            }
        }
    }
    folders.sort();
    folders
}
