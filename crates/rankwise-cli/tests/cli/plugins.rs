//! `rankwise check` on plugins: good ones pass, and planted bugs do not.

use std::path::Path;
use std::process::Command;

use rankwise_tests::{DEADLINE, compile_library, plugin};

use crate::{RunOutput, rankwise};

fn check(backend: &str, flags: &str) -> RunOutput {
    rankwise(&format!("check --json {flags} --backend"), &[backend])
}

fn assert_passes(backend: &str, name: &str) {
    let output = check(backend, "--ranks 3");
    assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
    let totals = output.json().pop().unwrap();
    assert_eq!((&totals["backend"], &totals["skipped"]), (&name.into(), &0.into()));
    assert!(totals["passed"].as_u64() > Some(50), "{totals}");
}

#[test]
fn the_vendor_example_passes_when_built_outside_the_workspace() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let outside = tempfile::tempdir().unwrap();
    std::fs::create_dir(outside.path().join("src")).unwrap();
    // The lock file names versions that are already downloaded, so the build needs no network.
    for (from, to) in [
        ("examples/vendor-backend/Cargo.toml", "Cargo.toml"),
        ("examples/vendor-backend/src/lib.rs", "src/lib.rs"),
        ("examples/vendor-backend/src/extension.rs", "src/extension.rs"),
        ("Cargo.lock", "Cargo.lock"),
    ] {
        let text = std::fs::read_to_string(root.join(from)).unwrap();
        std::fs::write(
            outside.path().join(to),
            text.replace("\"../..", &format!("\"{}", root.display())),
        )
        .unwrap();
    }
    let mut cargo = Command::new("timeout");
    cargo.args([&DEADLINE.as_secs().to_string(), env!("CARGO")]);
    cargo.args(["build", "--offline", "--quiet", "--target-dir", "target"]);
    let built = cargo.current_dir(&outside).output().unwrap();
    assert_eq!((built.status.code(), &*String::from_utf8_lossy(&built.stderr)), (Some(0), ""));
    assert_passes(
        outside.path().join("target/debug/librankwise_acme.so").to_str().unwrap(),
        "acme",
    );
}

#[test]
fn the_c_example_passes() {
    let folder = tempfile::tempdir().unwrap();
    let source = include_str!("../../../../examples/c-plugin/acme.c");
    let library =
        compile_library(folder.path(), "a:b.so", source, &["-std=c11", "-Wextra", "-Werror"]);
    assert_passes(library.to_str().unwrap(), "c-acme");
}

/// `just test-without-cuda` runs this in a build that has no CUDA.
#[test]
fn a_simulated_accelerator_passes_with_its_own_device() {
    let backends = rankwise("doctor --json", &[]).json()[0]["backends"].to_string();
    assert_eq!(backends.contains("\"nccl\""), cfg!(feature = "cuda"), "{backends}");
    assert_passes(&plugin("sim-accelerator"), "sim-accelerator");
}

#[test]
fn the_faulty_backend_passes_without_a_bug() {
    assert_passes(&plugin("faulty"), "faulty");
}

fn assert_caught(bug: &str, case: &str, symptom: &str) {
    let timeout = match symptom {
        "it hung" => "4s",
        "still stuck" => "6s",
        _ => "1m",
    };
    let output = check(
        &format!("{}:{bug}", plugin("faulty")),
        &format!("{case} --ranks 2 --timeout {timeout}"),
    );
    let lines = output.json();
    let line = lines.iter().find(|line| line["case"] == case);
    let line = line.unwrap_or_else(|| panic!("{bug}: {}", output.stderr));
    assert_eq!((output.code, &line["result"]), (Some(1), &"failed".into()), "{bug}");
    assert!(line["reason"].as_str().unwrap().contains(symptom), "{bug}: {line}");
}

#[test]
fn each_planted_bug_is_caught() {
    for (bug, case, symptom) in [
        ("drops-tail", "all_reduce/sizes", "1 elements are wrong"),
        ("max-is-min", "all_reduce/types", ", max: "),
        ("signed-u32", "all_reduce/types", "u32[333], min"),
        ("wrong-root", "broadcast/roots", "root 1"),
        ("cuts-large", "broadcast/sizes", "first at index 1048576"),
        ("overwrites-input", "reduce/roots", "root 1"),
        ("skips-uneven", "all_gather/uneven", "elements are wrong"),
        ("barrier-does-not-wait", "barrier/waits", "a barrier ended before"),
        ("reverses-batches", "batch/all_pairs", "disagree"),
        ("drops-a-coalesced-call", "coalesce/many_tensors", "f32[1199]"),
        (
            "reuses-registered-memory",
            "registered/dropped_at_different_times",
            "buffer from alloc 2",
        ),
        ("always-posted", "link/both_send_first", "it hung"),
        ("claims-to-compare", "mismatch/coalesced", "do not claim compares_calls"),
        ("split-ignores-keys", "split/reversed_keys", "wrong data"),
        ("claims-to-compare", "mismatch/collective", "do not claim compares_calls"),
        ("claims-to-compare", "mismatch/transfer", "do not claim compares_calls"),
        ("hides-destroy", "mismatch/call_after_a_peers_destroy", "it hung"),
        ("cuts-at-256-mib", "large/all_reduce", "index 67108864 holds"),
        ("cuts-at-256-mib", "large/send", "index 67108864 holds"),
        ("panics", "sendrecv/types", "panicked: as asked"),
        ("abort-blocks", "abort/stuck_receive", "dump and abort took"),
        ("dump-blocks", "dump/records", "it hung"),
        ("destroy-blocks", "destroy/work_in_flight", "destroy has not returned"),
    ] {
        assert_caught(bug, case, symptom);
    }
}

#[test]
fn a_backend_that_mishandles_a_peers_fault_is_caught() {
    for (bug, case, symptom) in [
        ("succeeds-when-aborted", "abort/amid_traffic", "rank 1 aborted, a call succeeded with a"),
        ("ignores-a-dead-peer", "kill/all_reduce", "rank 1 was killed, a call succeeded with a"),
        ("ignores-a-dead-peer", "kill/sendrecv", "rank 1 was killed, a call succeeded with a"),
        ("ignores-a-dead-peer", "kill/registered", "rank 1 was killed, a call succeeded with a"),
        ("drops-tail", "kill/all_reduce", "1 elements are wrong"),
        ("crashes-at-a-dead-peer", "kill/all_gather", "the process ended (exit status: 3)"),
        ("ignores-a-frozen-peer", "freeze/all_reduce", "rank 1 froze, a call succeeded with a"),
        ("ignores-a-frozen-peer", "freeze/sendrecv", "rank 1 froze, a call succeeded with a"),
    ] {
        assert_caught(bug, case, symptom);
    }
}

#[test]
fn a_backend_that_mishandles_only_abort_or_only_the_deadline_is_caught() {
    for (bug, case, symptom) in [
        ("ignores-abort", "abort/alone_in_a_collective", "still stuck"),
        ("succeeds-when-aborted", "abort/alone_in_a_transfer", "succeeded after `abort`"),
        ("ignores-deadline", "deadline/alone_in_a_transfer", "still stuck"),
        ("succeeds-at-the-deadline", "deadline/alone_in_a_collective", "succeeded at its deadline"),
    ] {
        assert_caught(bug, case, symptom);
    }
}

#[test]
fn a_tolerance_admits_a_lossy_backend_but_no_wrong_result() {
    for (bug, flags, symptom) in [
        ("lossy", "all_reduce/ --tolerance 1%", None),
        ("lossy", "all_reduce/types", Some("f32[333], sum")),
        ("lossy", "all_reduce/types --tolerance 1e-4", Some("f32[333], sum")),
        ("drops-tail", "all_reduce/sizes --tolerance 0.5", Some("1 elements are wrong")),
        ("max-is-min", "all_reduce/started --tolerance 0.5", Some("f64[20011], max")),
        ("signed-u32", "all_reduce/types --tolerance 0.5", Some("u32[333], min")),
        ("wrong-root", "broadcast/started --tolerance 0.5", Some("f64[20011]")),
    ] {
        let output = check(&format!("{}:{bug}", plugin("faulty")), &format!("{flags} --ranks 2"));
        let said = format!("{bug} {flags}: {}{}", output.stdout, output.stderr);
        assert_eq!(output.code, Some(symptom.is_some().into()), "{said}");
        assert!(output.stdout.contains(symptom.unwrap_or("\"tolerance\":0.01")), "{said}");
    }
}

#[test]
fn a_vendors_plugin_called_tcp_goes_before_the_linked_one() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(plugin("acme"), folder.path().join("librankwise_tcp.so")).unwrap();
    let mut command = Command::new(crate::PROGRAM);
    command.args(["doctor", "--backend", "tcp"]).env("RANKWISE_PLUGIN_PATH", folder.path());
    let stdout = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(stdout.contains(r#"holds the backend "acme", not "tcp""#), "{stdout}");
}
