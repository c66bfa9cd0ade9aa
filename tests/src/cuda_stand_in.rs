//! A stand-in for NVIDIA's driver, on which `cuda-ipc` runs without a GPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::libraries::compile_library;

/// The folder that holds the stand-in as `libcuda.so.1`. The first call builds it.
pub fn library_folder() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(build)
}

/// Every rank's process calls this too, so the library is cached beside the test program, in a folder
/// that is named after a hash of its sources.
fn build() -> PathBuf {
    let kernels = include_str!("reduce.cu");
    let source = include_str!("cuda_stand_in.cc").replace("#include \"reduce.cu\"", kernels);
    let mut hasher = DefaultHasher::new();
    source.hash(&mut hasher);
    let name = format!("cuda-stand-in-{:x}", hasher.finish());
    let folder = std::env::current_exe().unwrap().with_file_name(name);
    if !folder.exists() {
        let draft = tempfile::tempdir_in(folder.parent().unwrap()).unwrap();
        let flags = ["-xc++", "-std=c++17", "-O2", "-Wl,-soname,libcuda.so.1"];
        compile_library(draft.path(), "libcuda.so.1", &source, &flags);
        std::os::unix::fs::symlink("libcuda.so.1", draft.path().join("libcuda.so")).unwrap();
        // This fails only if another test program has built the same library meanwhile.
        let _ = std::fs::rename(draft.path(), &folder);
    }
    folder
}
