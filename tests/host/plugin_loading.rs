//! Finding and loading plugins, good and bad.

use std::path::{Path, PathBuf};

use rankwise::ErrorKind::{Backend, InvalidArgument, InvalidConfig, Timeout, Unavailable};
use rankwise::{AnyBackend, CommBackend, Device, ProcessGroup, Result};
use rankwise_backend::{Child, Deadline, Init, Split};
use rankwise_tests::{OneRank, Ranks, assert_error, broken_libraries, compile_library};
use tempfile::TempDir;

/// Builds `probe_plugin.c`, whose function table the `-D` flags change.
fn compile_probe(folder: &Path, file: &str, flags: &[&str]) -> PathBuf {
    compile_library(folder, file, include_str!("probe_plugin.c"), flags)
}

fn open(selection: impl AsRef<Path>) -> Result<AnyBackend> {
    AnyBackend::open(Some(selection.as_ref().as_os_str()))
}

fn group_on_probe(flag: &str) -> Result<ProcessGroup> {
    let folder = TempDir::new().unwrap();
    ProcessGroup::builder(Device::host())
        .backend(compile_probe(folder.path(), "probe.so", &[flag]))
        .build()
}

#[test]
fn an_unusable_file_is_refused_with_its_path_and_the_reason() {
    let folder = TempDir::new().unwrap();
    let defects = [
        ("-DENTRY=something_else", "not a rankwise plugin"),
        ("-DENTRY=rankwise_plugin_v2", "version 2 of the ABI"),
        ("-DTWEAK=return NULL", "returned null"),
        ("-DTWEAK=table.v1.launch = NULL", "`launch` is null"),
        ("-DSIZE=offsetof(RankwisePlugin, free) + 4", "`free` is null or beyond its size"),
        ("-DSIZE=0", "`open` is null"),
        ("-DNAME=\"\"", "no name"),
    ];
    let good = compile_probe(folder.path(), "good.so", &[]);
    let mut unusable = broken_libraries(folder.path(), &good);
    for (index, (flag, reason)) in defects.into_iter().enumerate() {
        unusable.push((compile_probe(folder.path(), &format!("{index}.so"), &[flag]), reason));
    }
    for (path, reason) in unusable {
        let error = assert_error(open(&path), Unavailable, reason);
        assert!(error.message().contains(path.to_str().unwrap()), "{error}");
    }
    assert_error(open(&good).unwrap().device(0), Unavailable, "device has no `allocate`");
}

#[test]
fn shorter_and_longer_tables_load() {
    for (size, dump) in
        [("offsetof(RankwisePlugin, close)", None), ("sizeof table", Some("not UTF-8: \u{fffd}"))]
    {
        let group = group_on_probe(&format!("-DSIZE={size}")).unwrap();
        group.barrier().unwrap();
        assert_eq!(group.dump().backend_state.as_ref().map(|state| &*state["key"]), dump);
        group.split(Some(0), 0).unwrap().unwrap().destroy().unwrap();
        group.destroy().unwrap();
    }
}

#[test]
fn a_status_without_a_report_and_a_null_communicator_are_errors() {
    let launch =
        |status| group_on_probe(&format!("-DTWEAK=launch_status = {status}")).unwrap().barrier();
    assert_error(launch("RANKWISE_ERROR_TIMEOUT"), Timeout, "did not say why");
    assert_error(launch("999"), Backend, "status 999");
    assert_error(group_on_probe("-DTWEAK=handle = NULL"), Backend, "null communicator");
}

#[test]
fn a_name_finds_the_first_plugin_and_never_in_the_working_directory() {
    let root = TempDir::new().unwrap();
    let folders = ["first", "second", "current", "installed"].map(|name| root.path().join(name));
    let [first, second, current, installed] = folders.clone();
    let listed = format!("{}:: {} :/nonexistent:", first.display(), second.display());
    if std::env::var_os("CURRENT").is_none() {
        // Only the launcher builds the plugins. The rank gets their folders from its environment.
        for folder in &folders {
            std::fs::create_dir(folder).unwrap();
        }
        let make = |folder: &Path, file: &str, name: &str| {
            compile_probe(
                folder,
                &format!("librankwise_{file}.so"),
                &[&format!("-DNAME=\"{name}\"")],
            )
        };
        std::fs::copy(make(&second, "one_of", "one-of"), first.join("librankwise_one_of.so"))
            .unwrap();
        for (folder, file, name) in [
            (&first, "twin", "twin"),
            (&second, "twin", "TWIN"),
            (&first, "shm", "shm"),
            (&second, "renamed", "original"),
            (&current, "here", "here"),
            (&installed, "spare", "spare"),
            (&installed, "one_of", "shadowed"),
        ] {
            make(folder, file, name);
        }
    }
    let ranks = Ranks::processes(&[1]).env("RANKWISE_PLUGIN_PATH", &listed);
    let ranks = ranks.env("RANKWISE_INSTALL_DIR", installed.to_str().unwrap());
    ranks.env("CURRENT", current.to_str().unwrap()).run(|| {
        std::env::set_current_dir(std::env::var_os("CURRENT").unwrap()).unwrap();
        assert_eq!(open(" One_Of ").unwrap().info().name, "one-of");
        assert_eq!(open("twin").unwrap().info().name, "twin");
        assert_error(open("shm"), InvalidConfig, "one linked into this program and /");
        assert_error(open("renamed"), InvalidConfig, "rename it to librankwise_original.so");
        assert_error(open("here"), Unavailable, "RANKWISE_PLUGIN_PATH");
        assert_error(open("MPI"), Unavailable, "just install-plugins");
        assert_error(open("gloo"), Unavailable, "Gloo's place");
        assert_error(open("librankwise_here.so"), Unavailable, "write ./librankwise_here.so");
        assert_eq!(open("./librankwise_here.so").unwrap().info().name, "here");
        assert_eq!(open("spare").unwrap().info().name, "spare");
        // This plugin is in the test program's own folder.
        assert_eq!(open("faulty").unwrap().info().name, "faulty");
    });
}

#[test]
fn versioned_files_and_standard_folders_come_after_all_else() {
    // Each name is in two of these files, and selects the first. No file can be loaded, so the error
    // says which was found.
    let files = [
        "installed/bin/librankwise_a.so",
        "path/librankwise_a.so.1",
        "path/librankwise_b.so.1.2.3",
        "venv/lib/rankwise/librankwise_b.so",
        "venv/lib/rankwise/librankwise_c.so.1",
        "conda/lib/rankwise/librankwise_c.so",
        "conda/lib/rankwise/librankwise_d.so",
        "installed/lib/rankwise/librankwise_d.so",
        "installed/lib/rankwise/librankwise_e.so.10",
        "installed/lib/rankwise/librankwise_e.so.9",
        "path/librankwise_f.so.1",
        "path/librankwise_f.so.1.2",
    ];
    let ignored = [
        "path/librankwise_shm.so.1",
        "venv/lib/rankwise/librankwise_shm.so",
        "path/librankwise_g.so.bak",
    ];
    let root = TempDir::new().unwrap();
    for file in files.iter().chain(&ignored) {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, "not loadable").unwrap();
    }
    let mut ranks = Ranks::processes(&[1]);
    for (variable, folder) in [
        ("RANKWISE_PLUGIN_PATH", "path"),
        ("RANKWISE_INSTALL_DIR", "installed/bin"),
        ("VIRTUAL_ENV", "venv"),
        ("CONDA_PREFIX", "conda"),
    ] {
        ranks = ranks.env(variable, root.path().join(folder).to_str().unwrap());
    }
    ranks.run(move || {
        for (name, pair) in ["a", "b", "c", "d", "e", "f"].into_iter().zip(files.chunks(2)) {
            let error = assert_error(open(name), Unavailable, pair[0]);
            assert!(!error.message().contains(pair[1]), "{error}");
        }
        assert_eq!(open("shm").unwrap().info().name, "shm");
        assert_error(open("g"), Unavailable, "no backend is named");
    });
}

#[test]
fn a_linked_backend_comes_before_an_installed_plugin() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("librankwise_shm.so"), "not loadable").unwrap();
    let ranks = Ranks::processes(&[1]).env("RANKWISE_INSTALL_DIR", folder.path().to_str().unwrap());
    ranks.run(|| assert_eq!(open("shm").unwrap().info().name, "shm"));
}

#[test]
fn safe_calls_that_break_the_rules_never_reach_a_plugin() {
    let folder = TempDir::new().unwrap();
    let plugin = open(compile_probe(folder.path(), "probe.so", &[])).unwrap();
    let no_deadline = Deadline::new(None);
    let init = |rank| Init::new("alone", rank, &[0], &OneRank, &no_deadline);
    assert_error(plugin.create(&init(1)), InvalidArgument, "rank 1 is not among");

    let comm = plugin.create(&init(0)).unwrap();
    for parent_ranks in [&[][..], &[1]] {
        let split = Split::new(Some(Child::new(init(0), parent_ranks)), &no_deadline);
        assert_error(plugin.split(&comm, &split), InvalidArgument, "parent_ranks");
    }
    plugin.destroy(&comm).unwrap();
    assert_error(plugin.destroy(&comm), InvalidArgument, "destroyed");
}
