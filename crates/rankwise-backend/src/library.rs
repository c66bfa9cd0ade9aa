//! Loads shared libraries: plugins, and the vendor libraries that backends run on.

use std::error::Error as _;
use std::ffi::c_int;
use std::path::Path;

use libloading::os::unix::Library;

use crate::library_file::check_library_file;
use crate::{Error, ErrorKind, Result};

/// Loads a shared library with `RTLD_LOCAL`, so that no other library sees its symbols. It is never
/// unloaded.
///
/// A bare file name is looked up on the loader's path, never in the working directory.
///
/// # Safety
/// Loading runs the library's initialisers, which must be sound.
#[doc(alias = "dlopen")]
pub unsafe fn open_library(path: &Path) -> Result<libloading::Library> {
    // SAFETY: the caller promises that the library's initialisers are sound.
    unsafe { dlopen(path, 0) }
}

/// Like [`open_library`], for a library of which the process may hold several builds. `symbol` is
/// one that every build defines.
///
/// If the program links or preloads another build, the loader would bind this library's calls to
/// its own functions to that build. This function detects that case and uses `RTLD_DEEPBIND`.
///
/// # Safety
/// Loading runs the library's initialisers, which must be sound.
#[doc(alias = "RTLD_DEEPBIND")]
pub unsafe fn open_library_apart(path: &Path, symbol: &str) -> Result<libloading::Library> {
    let flags = isolation_flags(path, symbol)?;
    // SAFETY: the caller promises that the library's initialisers are sound.
    unsafe { dlopen(path, flags) }
}

/// The flags that keep the library at `path` from calling into another build that defines `symbol`.
#[cfg(target_env = "gnu")]
fn isolation_flags(path: &Path, symbol: &str) -> Result<c_int> {
    let has_global_build = symbol_address(&Library::this(), symbol).is_some();
    if !has_global_build || already_loaded(path).is_some() {
        return Ok(0);
    }
    // `RTLD_DEEPBIND` also binds the library to glibc's own `free`. It would then pass that function
    // memory which other parts of glibc have taken from the replacement allocator.
    if is_malloc_replaced() {
        let message = format!(
            "cannot load {} beside the build that this program links or preloads, since malloc is \
             replaced too; do without one of the three",
            path.display()
        );
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(libc::RTLD_DEEPBIND)
}

/// Only glibc has `RTLD_DEEPBIND`.
#[cfg(not(target_env = "gnu"))]
fn isolation_flags(_path: &Path, _symbol: &str) -> Result<c_int> {
    Ok(0)
}

#[cfg(target_env = "gnu")]
fn is_malloc_replaced() -> bool {
    let glibc = already_loaded("libc.so.6".as_ref());
    let glibc_malloc = glibc.and_then(|glibc| symbol_address(&glibc, "malloc"));
    glibc_malloc != symbol_address(&Library::this(), "malloc")
}

#[cfg(target_env = "gnu")]
fn symbol_address(library: &Library, symbol: &str) -> Option<*const ()> {
    // SAFETY: the address is only compared, never called or read through, so its type is irrelevant.
    unsafe { library.get::<*const ()>(symbol) }.ok().map(|symbol| *symbol)
}

/// The library at `path`, if this process has loaded it.
#[cfg(target_env = "gnu")]
fn already_loaded(path: &Path) -> Option<Library> {
    // The loader opens the file even with `RTLD_NOLOAD`, and opening a named pipe would block.
    if path.exists() && !path.is_file() {
        return None;
    }
    // SAFETY: `RTLD_NOLOAD` loads nothing, so no initialiser runs.
    unsafe { Library::open(Some(path), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// # Safety
/// Loading runs the library's initialisers, which must be sound.
unsafe fn dlopen(path: &Path, extra_flags: c_int) -> Result<libloading::Library> {
    // The loader searches for a bare name, so there is no one file to check beforehand.
    let is_bare_name = !path.as_os_str().as_encoded_bytes().contains(&b'/');
    if !is_bare_name {
        check_library_file(path).map_err(|reason| cannot_load(path, &reason))?;
    }
    // Vendor libraries leave threads running, so unloading one would crash the process.
    let flags = extra_flags | libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: the caller promises that the library's initialisers are sound.
    match unsafe { Library::open(Some(path), flags) } {
        Ok(library) => Ok(library.into()),
        Err(error) => {
            // The source is the text of `dlerror`, which repeats the path that our message has.
            let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            Err(cannot_load(path, reason.trim_start_matches(&format!("{}: ", path.display()))))
        }
    }
}

fn cannot_load(path: &Path, reason: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot load {}: {reason}", path.display()))
}
