//! `rankwise doctor`, with good and broken plugins, libraries and variables.

use rankwise_tests::{compile_library, plugin};

use crate::{rankwise, rankwise_with};

#[test]
fn it_lists_good_and_broken_plugins() {
    let folder = tempfile::tempdir().unwrap();
    let source = include_str!("../../../../examples/c-plugin/acme.c");
    let good = compile_library(folder.path(), "librankwise_c_acme.so", source, &[]);
    std::fs::write(folder.path().join("librankwise_\"odd\".so"), "no library").unwrap();
    let variables = [("RANKWISE_PLUGIN_PATH", folder.path())];

    let output = rankwise_with(&variables, "doctor --json --backend", &[" C-Acme "]);
    let report = &output.json()[0];
    assert_eq!((output.code, &report["requested"]["path"]), (Some(0), &good.to_str().into()));
    assert_eq!(report["plugin_folders"][0], folder.path().to_str().unwrap());
    assert_eq!(report["plugins"][0]["selection"], "\"odd\"");
    assert!(report["plugins"][0]["error"].as_str().unwrap().contains("not a shared library"));

    let text = rankwise_with(&variables, "doctor", &[]).stdout;
    assert!(
        text.contains("  ok  c-acme 0.1.0 by Acme (") && text.contains("  NO  \"odd\": cannot"),
        "{text}"
    );
}

#[test]
fn a_backend_that_cannot_be_loaded_is_status_1() {
    let panics = format!("{}:open-panics", plugin("faulty"));
    for (backend, reason) in [
        ("absent", "librankwise_absent.so to RANKWISE_PLUGIN_PATH"),
        ("shm:", "colon"),
        (&panics, "panicked"),
    ] {
        let output = rankwise("doctor --backend", &[backend]);
        assert_eq!(output.code, Some(1), "{backend}");
        assert!(
            output.stderr.contains(reason) && output.stdout.contains("ok  shm"),
            "{}",
            output.stderr
        );
    }
}

#[test]
#[cfg(feature = "cuda")]
fn it_loads_nccl_without_a_gpu_or_says_where_it_looked() {
    let folder = tempfile::tempdir().unwrap();
    let variables = [("LD_LIBRARY_PATH", folder.path()), ("NCCL_HOME", "".as_ref())];
    let doctor = || rankwise_with(&variables, "doctor --json --backend nccl", &[]);
    let before = doctor();
    // The failure can only be tested on a machine that has no NCCL of its own.
    if before.json()[0]["nccl"][0].is_null() {
        assert_eq!(before.code, Some(1));
        assert!(
            [folder.path().to_str().unwrap(), "pip install"]
                .iter()
                .all(|text| before.stderr.contains(text))
        );
    }
    let source = include_str!("../../../../tests/device/nccl_stand_in.c");
    let path = compile_library(folder.path(), "libnccl.so.2", source, &[]);
    let after = doctor();
    let first = &after.json()[0]["nccl"][0];
    assert_eq!(after.code, Some(0));
    assert_eq!(
        ["path", "version", "vendor"].map(|key| first[key].as_str()),
        [path.to_str(), Some("2.28.9"), Some("NVIDIA")]
    );
}

#[test]
fn it_outlives_a_plugin_that_crashes_and_reports_bad_variables() {
    let folder = tempfile::tempdir().unwrap();
    let source =
        "void abort(void); __attribute__((constructor)) static void die(void) { abort(); }";
    compile_library(folder.path(), "librankwise_Crash.so", source, &[]);
    let path = format!("{}:/nonexistent", folder.path().display());
    let variables = [("RANKWISE_PLUGIN_PATH", &*path), ("RANK", "1"), ("RANKWISE_TIMEOUT", "soon")];
    let output = rankwise_with(&variables.map(|(name, text)| (name, text.as_ref())), "doctor", &[]);
    for text in
        ["NO  Crash: loading it ends", "SIGABRT", "WORLD_SIZE", "\"soon\"", "/nonexistent, which"]
    {
        assert!(output.stdout.contains(text), "{text}: {}", output.stdout);
    }
}

#[test]
fn it_knows_the_variable_that_run_sets() {
    let output =
        rankwise_with(&[("RANKWISE_INSTALL_DIR", "/nonexistent".as_ref())], "doctor --json", &[]);
    let complaint = "RANKWISE_INSTALL_DIR lists /nonexistent, which is not a folder";
    assert_eq!(output.json()[0]["environment"], serde_json::json!([complaint]));
}

#[test]
fn it_names_a_shadowed_file_and_misses_no_standard_folder() {
    let prefix = tempfile::tempdir().unwrap();
    let folder = prefix.path().join("lib/rankwise");
    std::fs::create_dir_all(&folder).unwrap();
    let source = include_str!("../../../../examples/c-plugin/acme.c");
    let used = compile_library(&folder, "librankwise_c_acme.so.2", source, &[]);
    let [copy, old, shm] = ["c_acme.so.2.0", "c_acme.so.1", "shm.so"]
        .map(|name| folder.join(format!("librankwise_{name}")));
    std::fs::copy(&used, copy).unwrap();
    std::fs::write(&old, "no library").unwrap();
    std::fs::write(&shm, "no library").unwrap();
    let variables = [("VIRTUAL_ENV", "/nonexistent".as_ref()), ("CONDA_PREFIX", prefix.path())];

    let report = &rankwise_with(&variables, "doctor --json --backend c-acme", &[]).json()[0];
    assert_eq!(report["requested"]["path"], used.to_str().unwrap());
    assert_eq!(report["environment"], serde_json::json!([]));
    assert_eq!(
        report["shadowed"],
        serde_json::json!([{"path": shm, "by": "the linked backend shm"}, {"path": old, "by": used}])
    );
    let text = rankwise_with(&variables, "doctor", &[]).stdout;
    assert!(text.contains(&format!("{} is shadowed by /", old.display())), "{text}");
}
