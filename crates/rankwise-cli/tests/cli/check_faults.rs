//! The child processes that `rankwise check` kills and freezes. `plugins.rs` has what that catches.

use std::process::{Command, Stdio};

use rankwise_tests::{plugin, wait_until, within_deadline};

use crate::{PROGRAM, rankwise, rankwise_with};

/// The `/proc/PID/stat` of each process that has inherited `MARK=mark`.
fn marked_processes(mark: &str) -> Vec<String> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        let read = |file| std::fs::read(entry.path().join(file)).unwrap_or_default();
        if String::from_utf8_lossy(&read("environ")).contains(&format!("MARK={mark}\0")) {
            found.push(String::from_utf8_lossy(&read("stat")).into());
        }
    }
    found
}

#[test]
fn under_another_launcher_no_rank_dies_and_no_process_is_left() {
    let mark = format!("launched {}", std::process::id());
    // Without this variable, rank 0 hosts the store. The launcher holds its port on 127.0.0.1 only.
    let script =
        r#"unset TORCHELASTIC_USE_AGENT_STORE; MASTER_ADDR=127.0.0.2 exec "$0" check "$@""#;
    for (case, bug, code) in
        [("kill/all_gather", "none", 0), ("freeze/sendrecv", "ignores-a-frozen-peer", 1)]
    {
        let backend = format!("{}:{bug}", plugin("faulty"));
        let output = rankwise_with(
            &[("MARK", mark.as_ref())],
            "run --ranks 3 -- sh -c",
            &[script, PROGRAM, case, "--json", "--backend", &backend],
        );
        let totals = output.json().pop().unwrap();
        assert_eq!((output.code, &totals["failed"]), (Some(code), &code.into()), "{totals}");
        assert_eq!(marked_processes(&mark), [""; 0]);
    }
}

#[test]
fn a_frozen_child_does_not_outlive_a_rank_that_is_killed() {
    let mark = format!("killed {}", std::process::id());
    // With this bug the case hangs while the child is frozen. `setsid` takes the ranks and their children
    // out of the process group that the launcher's end would kill.
    let backend = format!("{}:hangs-at-a-frozen-peer", plugin("faulty"));
    let mut launcher = Command::new(PROGRAM)
        .args(["run", "--ranks", "2", "--", "setsid", PROGRAM, "check", "freeze/"])
        .args(["--backend", &backend])
        .env("MARK", &mark)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    within_deadline(move || {
        wait_until(|| marked_processes(&mark).iter().any(|stat| stat.contains(") T ")));
        launcher.kill().unwrap();
        launcher.wait().unwrap();
        wait_until(|| marked_processes(&mark).is_empty());
    });
}

#[test]
fn a_backend_that_needs_its_mpi_launcher_skips_the_case_and_says_why() {
    let backend = format!("{}:needs-a-launcher", plugin("faulty"));
    let variables = [("PMI_STAND_IN", "1".as_ref())];
    let output =
        rankwise_with(&variables, "check kill/all_gather --ranks 2 --json --backend", &[&backend]);
    let [case, totals] = &output.json()[..] else { panic!("{}{}", output.stdout, output.stderr) };
    assert_eq!((&case["result"], &totals["failed"]), (&"skipped".into(), &0.into()));
    assert!(case["reason"].as_str().unwrap().contains("no launcher has started this"), "{case}");
}

#[test]
fn children_get_the_hints_and_the_tolerance() {
    let backend = format!("{}:lossy", plugin("faulty"));
    let flags = "check kill/all_reduce --ranks 2 --tolerance 1% --hint colour=red --backend";
    let output = rankwise_with(&[("RANKWISE_LOG", "info".as_ref())], flags, &[&backend]);
    assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
    assert_eq!(output.stderr.matches(r#"hints=[("colour", "red")]"#).count(), 2);
}

#[test]
fn one_rank_has_nobody_to_lose() {
    let output = rankwise("check kill/all_reduce --json", &[]);
    assert_eq!(output.json()[0]["reason"], "it needs 2 ranks");
}
