//! Identifies the MPI library that this plugin is linked to. None of this needs MPI to be initialised.

use std::ffi::CStr;
use std::path::PathBuf;

use mpi::ffi;

use crate::call::first_line;

/// The library's name and version, such as `Open MPI v5.0.11`.
pub fn library_version() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    // Open MPI follows its version with a comma and details. MPICH writes "MPICH Version: 4.3.0".
    let before_comma = text.split(',').next().unwrap_or_default();
    first_line(before_comma.as_bytes()).replace("Version: ", "")
}

/// The file that defines `MPI_Init_thread`.
pub fn library_path() -> Option<PathBuf> {
    // SAFETY: `Dl_info` has only raw pointers, for which zeros are valid.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: `dladdr` only looks the address up, and writes to `info`.
    unsafe { libc::dladdr(ffi::MPI_Init_thread as *const _, &mut info) };
    if info.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives as long as the library, which this plugin links.
    let name = unsafe { CStr::from_ptr(info.dli_fname) };
    Some(name.to_str().ok()?.into())
}
