//! `--json` stays JSON, whatever a backend's library prints.

use rankwise_tests::{compile_library, plugin};

use crate::{PROGRAM, rankwise};

/// Makes the C example print a part of a line at once, and leave text in stdio's buffer.
const PRINTING: &str = r#"
__attribute__((constructor)) static void loaded(void) { printf("C prints at load"); fflush(stdout); }
__attribute__((destructor)) static void exiting(void) { printf("C prints at exit"); }
"#;

#[test]
fn what_a_library_prints_goes_to_stderr() {
    let folder = tempfile::tempdir().unwrap();
    let source = include_str!("../../../../examples/c-plugin/acme.c")
        .replace("*handle = comm;", r#"printf("C prints in a call"), *handle = comm;"#);
    let library = compile_library(folder.path(), "prints.so", &(source + PRINTING), &[]);
    let in_c = library.to_str().unwrap();
    let in_rust = &format!("{}:prints", plugin("faulty"));
    for (command, lines) in [
        ("check barrier --ranks 2", 2),
        ("check barrier", 2),
        ("bench barrier --ranks 2", 1),
        (&format!("run --ranks 2 {PROGRAM} check barrier"), 2),
        (&format!("run --ranks 2 {PROGRAM} bench barrier"), 1),
        ("doctor", 1),
    ] {
        let mut printed = String::new();
        for backend in [in_c, in_rust] {
            let output = rankwise(command, &["--json", "--backend", backend]);
            assert_eq!((output.code, output.json().len()), (Some(0), lines), "{}", output.stderr);
            printed += &output.stderr;
        }
        for text in ["C prints at load", "C prints at exit", "Rust prints at open"] {
            assert!(printed.contains(text), "{command}: {printed}");
        }
        assert_eq!(printed.contains("C prints in a call"), command != "doctor", "{printed}");
    }
}
