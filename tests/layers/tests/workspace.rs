//! The modules of every crate in this repository import one way.

use std::path::{Path, PathBuf};

use rankwise_layers::{ImportGraph, Layers, file_cycles, folder_cycles};

/// The layers of `crates/rankwise/src`, from the lowest to the highest.
const CORE_LAYERS: Layers<'_> = Layers {
    order: &[
        "util",
        "config",
        "store",
        "memory",
        "op",
        "record",
        "diagnosis",
        "job",
        "rendezvous",
        "state",
        "dump",
        "engine",
        "monitor",
        "work",
        "group",
        "builder",
        "local",
    ],
    independent: &["engine", "monitor"],
};

/// Every crate directly inside these folders is checked.
const FOLDERS_OF_CRATES: [&str; 2] = ["crates", "backends"];

const OTHER_CRATES: [&str; 7] = [
    "python",
    "examples/log-layer",
    "examples/vendor-backend",
    "tests",
    "tests/faulty-backend",
    "tests/layers",
    "tests/sim-accelerator",
];

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap()
}

fn crate_folders() -> Vec<PathBuf> {
    let mut crates = Vec::from(OTHER_CRATES.map(|folder| repository().join(folder)));
    for folder in FOLDERS_OF_CRATES {
        let count_before = crates.len();
        for entry in repository().join(folder).read_dir().unwrap() {
            let path = entry.unwrap().path();
            if path.join("Cargo.toml").exists() {
                crates.push(path);
            }
        }
        assert!(crates.len() > count_before, "found no crates in {folder}/");
    }
    crates.sort();
    crates
}

/// The crate's `lib.rs`, its `main.rs`, or both.
fn root_files(crate_folder: &Path) -> Vec<PathBuf> {
    let mut files = vec![crate_folder.join("src/lib.rs"), crate_folder.join("src/main.rs")];
    files.retain(|file| file.exists());
    assert!(!files.is_empty(), "{} has no src/lib.rs or src/main.rs", crate_folder.display());
    files
}

#[test]
fn no_crate_has_a_cycle_of_imports() {
    let mut report = String::new();
    let mut edge_count = 0;
    for folder in crate_folders() {
        let name = folder.strip_prefix(repository()).unwrap().display();
        for root_file in root_files(&folder) {
            let graph = ImportGraph::of_crate(&root_file);
            edge_count += graph.edges.len();
            for cycle in file_cycles(&graph) {
                report += &format!("\n{name}/src has a cycle of files: {cycle}");
            }
            for cycle in folder_cycles(&graph) {
                report += &format!("\n{name}/src has a cycle of modules: {cycle}");
            }
        }
    }
    assert!(edge_count > 0, "found no imports, so the checker is broken");
    assert!(report.is_empty(), "{report}");
}

#[test]
fn the_cores_modules_import_only_lower_layers() {
    let graph = ImportGraph::of_crate(&repository().join("crates/rankwise/src/lib.rs"));
    assert!(!graph.edges.is_empty(), "found no imports, so the checker is broken");
    let violations = CORE_LAYERS.violations(&graph);
    assert!(violations.is_empty(), "in crates/rankwise/src:\n{}", violations.join("\n"));
}
