//! What was written or stored with the second release, which every later one must accept.
//!
//! **No file in this folder may be edited.** If a change fails here, the change is what has to give.
//! So these tests use no helper from outside the folder.

mod application;
mod backend;
mod launching;

use std::path::Path;
use std::process::Command;

use rankwise::GroupDump;
use serde_json::{Value, json};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compat-v1-1");

fn rankwise() -> Command {
    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", "240", env!("CARGO_BIN_EXE_rankwise")]);
    command
}

#[track_caller]
fn stdout(command: &mut Command, code: i32) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stdout}{stderr}");
    stdout
}

fn last_line(text: &str) -> Value {
    serde_json::from_str(text.lines().last().unwrap()).unwrap()
}

fn compile_plugin() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or_else(|| "cc".into()));
    compiler.args(["-shared", "-fPIC", "-o"]).arg(folder.path().join("librankwise_tally.so.1"));
    stdout(compiler.arg(Path::new(FOLDER).join("plugin.c")), 0);
    folder
}

#[test]
fn the_application_runs_also_on_the_plugin() {
    if std::env::var_os("IS_RANK").is_some() {
        return application::main().unwrap();
    }
    let folder = compile_plugin();
    for backend in ["shm", "tcp", "tally:shm"] {
        let mut run = rankwise();
        run.args(["run", "--ranks", "4", "--backend", backend, "--"]);
        run.arg(std::env::current_exe().unwrap());
        run.args(["--exact", "the_application_runs_also_on_the_plugin", "--nocapture"]);
        run.env("RANKWISE_PLUGIN_PATH", folder.path())
            .env("RANKWISE_SECRET", "a secret of this test");
        run.env("RANKWISE_TIMEOUT", "2m").env("RANKWISE_HEARTBEAT_TIMEOUT", "100s");
        let said = stdout(run.env("IS_RANK", "1"), 0);
        let name = backend.trim_end_matches(":shm");
        assert_eq!(said.matches(&format!("of 4 is done on {name}")).count(), 4, "{said}");
    }
}

#[test]
fn the_plugin_conforms() {
    let folder = compile_plugin();
    let mut check = rankwise();
    check.args(["check", "--ranks", "2", "--json", "--backend", "tally:shm"]);
    let totals = last_line(&stdout(check.env("RANKWISE_PLUGIN_PATH", folder.path()), 0));
    assert!(totals["failed"] == 0 && totals["passed"].as_u64() > Some(50), "{totals}");
}

#[test]
fn the_dumps_open_whole() {
    let mut count = 0;
    for job in ["cut-off", "subgroup"] {
        for file in std::fs::read_dir(format!("{FOLDER}/dumps/{job}")).unwrap() {
            assert_opens_whole(&std::fs::read_to_string(file.unwrap().path()).unwrap());
            count += 1;
        }
    }
    assert_eq!(count, 8);
}

fn assert_opens_whole(text: &str) {
    let dump = GroupDump::from_json(text).unwrap();
    let stored = last_line(text);
    let opened = json!({
        "job": dump.job, "root": dump.root, "time_ns": dump.time_ns, "group": dump.group,
        "rank": dump.rank, "members": dump.members, "device": dump.device,
        "backend": dump.backend, "failure": dump.failure, "backend_state": dump.backend_state,
    });
    assert_among(&opened, &stored);
    let stored = stored["operations"].as_array().unwrap();
    assert_eq!(dump.operations.len(), stored.len());
    for (one, stored) in dump.operations.iter().zip(stored) {
        let opened = json!({
            "sequence": one.sequence, "collective": one.collective, "call": one.call,
            "bytes": one.bytes, "file": one.file, "line": one.line, "label": one.label,
            "state": one.state, "started_ns": one.started_ns, "returned_ns": one.returned_ns,
        });
        assert_among(&opened, stored);
    }
}

#[track_caller]
fn assert_among(opened: &Value, stored: &Value) {
    for (key, value) in opened.as_object().unwrap() {
        assert_eq!(Some(value), stored.get(key), "{key}");
    }
}

/// What `rankwise trace` says is wrong with `group` in the dumps of `job`.
fn traced_fault(job: &str, group: &str) -> Value {
    let folder = format!("{FOLDER}/dumps/{job}");
    let report = last_line(&stdout(rankwise().args(["trace", "--json", &folder]), 1));
    assert_eq!(report["skipped"], json!([]));
    let groups = report["groups"].as_array().unwrap();
    groups.iter().find(|one| one["name"] == group).unwrap()["parting"].clone()
}

#[test]
fn trace_finds_the_rank_that_was_cut_off() {
    let fault = traced_fault("cut-off", "world");
    assert_eq!(fault["ranks"], json!([2]));
    assert!(fault["message"].as_str().unwrap().contains("10.0.1.3"), "{fault}");
}

#[test]
fn trace_finds_the_rank_that_never_joined_a_subgroup() {
    let fault = traced_fault("subgroup", "world/[0,1,2]");
    assert_eq!(fault["ranks"], json!([1]));
    assert!(fault["message"].as_str().unwrap().contains("job.rs:19"), "{fault}");
}
