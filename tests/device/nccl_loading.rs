//! Finding and loading NCCL, which needs no GPU.

use std::path::Path;

use rankwise::ErrorKind::Unavailable;
use rankwise::{AnyBackend, CommBackend, Nccl, Result};
use rankwise_backend::OpKind;
use rankwise_tests::{Ranks, assert_error, broken_libraries, compile_library};

use crate::nccl_stand_in::StandIn;

fn open(path: &Path) -> Result<AnyBackend> {
    AnyBackend::open(Some(format!(" NCCL : {} ", path.display()).as_ref()))
}

#[test]
fn an_unusable_file_is_refused_with_its_path_and_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let good = StandIn::new(&[]);
    let old = StandIn::new(&["-DVERSION=21701"]);
    let partial = StandIn::new(&["-DWITHOUT_SPLIT"]);
    for (path, reason) in broken_libraries(folder.path(), &good.path).into_iter().chain([
        (compile_library(folder.path(), "other.so", "int other;", &[]), "it is not NCCL"),
        (old.path.clone(), "NCCL 2.17.1; install 2.18"),
        (partial.path.clone(), "lacks ncclCommSplit"),
    ]) {
        let error = assert_error(open(&path), Unavailable, reason);
        assert!(error.message().contains(path.to_str().unwrap()), "{error}");
    }
    assert_eq!(open(&good.path).unwrap().info().version, "2.28.9");
}

/// Installs the stand-in at `place` below a folder that `variable` names, and searches.
fn assert_found_through(variable: &str, place: &str) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(place).join("libnccl.so.2");
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::copy(&StandIn::new(&[]).path, &path).unwrap();
    let mut ranks = Ranks::processes(&[1]).env("PATH", "/usr/bin:/bin");
    for name in ["NCCL_HOME", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"] {
        ranks = ranks.env(name, "");
    }
    let ranks = ranks.env(variable, folder.path().to_str().unwrap());
    ranks.env("EXPECTED", path.to_str().unwrap()).run(|| {
        let found = Nccl::open(None).unwrap().info().library.unwrap();
        assert_eq!(found, std::env::var_os("EXPECTED").unwrap());
    });
}

#[test]
fn nccl_home_is_searched() {
    assert_found_through("NCCL_HOME", "lib");
}

#[test]
fn the_loaders_path_is_searched() {
    assert_found_through("LD_LIBRARY_PATH", "");
}

#[test]
fn a_virtual_environments_wheel_is_found() {
    assert_found_through("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/nccl/lib");
}

#[test]
fn a_wheel_that_the_user_installed_outside_any_environment_is_found() {
    assert_found_through("HOME", ".local/lib/python3.12/site-packages/nvidia/nccl/lib");
}

#[test]
fn a_conda_environments_package_is_found() {
    assert_found_through("CONDA_PREFIX", "lib");
}

#[test]
fn the_search_skips_another_processors_library_but_not_a_broken_one() {
    let folder = tempfile::tempdir().unwrap();
    let good = StandIn::new(&[]);
    let broken = broken_libraries(folder.path(), &good.path);
    let folders = ["foreign.so", "cut.so"].map(|name| {
        let (file, _) = broken.iter().find(|(file, _)| file.ends_with(name)).unwrap();
        let own = file.with_extension("");
        std::fs::create_dir(&own).unwrap();
        std::fs::rename(file, own.join("libnccl.so.2")).unwrap();
        own.display().to_string()
    });
    let path = format!("{}:{}", folders.join(":"), good.path.parent().unwrap().display());
    Ranks::processes(&[1]).env("NCCL_HOME", "").env("LD_LIBRARY_PATH", &path).run(|| {
        assert_error(Nccl::open(None), Unavailable, "cut/libnccl.so.2: the file is truncated");
    });
}

#[test]
fn an_environment_comes_after_the_library_path_and_before_the_system() {
    let ranks = Ranks::processes(&[1]).env("NCCL_HOME", "").env("LD_LIBRARY_PATH", "/listed");
    ranks.env("VIRTUAL_ENV", "/active").run(|| {
        let absent = Nccl::open(Some("libabsent.so".as_ref()));
        let error = assert_error(absent, Unavailable, "/listed, /active/lib, ");
        assert!(error.message().contains(", /usr/lib64, /usr/lib and "), "{error}");
    });
}

#[test]
fn an_nccl_home_without_nccl_is_an_error_with_no_fallback() {
    Ranks::processes(&[1]).env("NCCL_HOME", "/nonexistent").run(|| {
        assert_error(
            Nccl::open(None),
            Unavailable,
            "NCCL_HOME is set; correct or unset it: cannot load /nonexistent/lib",
        );
    });
}

#[test]
#[ignore = "needs NVIDIA's wheels; `just test-wheels` installs them"]
fn nvidias_oldest_and_newest_wheels_load_side_by_side() {
    let wheels =
        std::env::var_os("RANKWISE_TEST_WHEELS").expect("RANKWISE_TEST_WHEELS names their folder");
    for (version, has_gather) in [("2.18.3", false), ("2.32.7", true)] {
        let path = Path::new(&wheels).join(version).join("nvidia/nccl/lib/libnccl.so.2");
        let info = open(&path).unwrap().info();
        assert_eq!(&*info.version, version);
        assert_eq!(info.supports(OpKind::Gather), has_gather);
        assert_eq!(info.library, Some(path));
    }
}

#[test]
fn a_folder_is_taken_as_nccl_home_is() {
    let folder = tempfile::tempdir().unwrap();
    assert_error(open(folder.path()), Unavailable, "lib/libnccl.so.2");
    let path = folder.path().join("build/lib/libnccl.so.2");
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::copy(&StandIn::new(&[]).path, &path).unwrap();
    assert_eq!(open(folder.path()).unwrap().info().library, Some(path));
}
