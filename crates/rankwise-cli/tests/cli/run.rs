//! `rankwise run`: the ranks' environment, their output, and how they are stopped.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rankwise_tests::{DEADLINE, within_deadline};
use rustix::process::{Pid, Signal, kill_process};

use crate::{PROGRAM, RunOutput, rankwise};

pub fn shell(flags: &str, script: &str) -> RunOutput {
    rankwise(&format!("run {flags} -- sh -c"), &[script])
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

#[test]
fn ranks_get_their_variables() {
    let script =
        "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR ${NCCL_HOSTID##*-} $NCCL_SOCKET_IFNAME";
    assert_eq!(sorted(&shell("--ranks 2", script).stdout), ["0 0 2 127.0.0.1", "1 1 2 127.0.0.1"]);
    let shared = shell("--ranks 2 --share-gpu", script).stdout;
    assert_eq!(sorted(&shared), ["0 0 2 127.0.0.1 0 lo", "1 0 2 127.0.0.1 1 lo"]);
}

#[test]
fn arguments_stay_text() {
    let output = rankwise("run --ranks 1 printf %s|", &["$HOME; `id`", "--ranks", ""]);
    assert_eq!(output.stdout, "$HOME; `id`|--ranks||\n");
}

#[test]
fn lines_stay_whole_and_on_their_stream() {
    let script = "for i in 1 2 3 4 5; do printf $RANK; sleep 0.01; printf %0100000d 0; echo $RANK; done; printf end$RANK >&2";
    let output = shell("--ranks 3", script);
    let expected = (0..15).map(|line| format!("{0}{1}{0}", line / 5, "0".repeat(100_000)));
    assert!(expected.eq(sorted(&output.stdout)));
    assert_eq!(sorted(&output.stderr), ["end0", "end1", "end2"]);
}

#[test]
fn the_first_rank_to_fail_is_reported_and_the_rest_are_stopped() {
    let output = shell("--ranks 3", "[ $RANK = 1 ] && exit 7; sleep 1000");
    assert_eq!(
        (output.code, &*output.stderr),
        (Some(1), "rankwise: rank 1 failed first (exit status: 7); stopped ranks 0,2\n")
    );
}

#[test]
fn keep_going_lets_the_rest_finish() {
    let output =
        shell("--ranks 2 --keep-going", "[ $RANK = 0 ] && kill -KILL $$; sleep 2.5; echo finished");
    assert_eq!((output.code, &*output.stdout), (Some(1), "finished\n"));
    assert!(output.stderr.contains("rank 0 failed first (signal: 9"), "{}", output.stderr);
}

/// Kills the launcher if the test fails first.
pub struct Launcher(pub Child);

impl Drop for Launcher {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts two ranks that each print a line of process ids, signals the launcher, and waits for all
/// those processes to end. Returns the launcher's status and its further output.
fn signal_the_launcher(script: &'static str, signal: Signal) -> (Option<i32>, String) {
    signal_the_launcher_with(&[], script, signal)
}

fn signal_the_launcher_with(
    flags: &[&str],
    script: &'static str,
    signal: Signal,
) -> (Option<i32>, String) {
    // The tests may themselves run under `nohup`, and a signal that is ignored stays so in a child.
    let mut command = Command::new("env");
    command
        .args(["--default-signal", PROGRAM, "run", "--ranks", "2"])
        .args(flags)
        .args(["sh", "-c", script])
        .stdin(Stdio::null());
    let mut launcher =
        Launcher(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let pid = Pid::from_child(&launcher.0);
    let mut output = BufReader::new(launcher.0.stdout.take().unwrap());
    let (pids, rest) = within_deadline(move || {
        let mut pids = String::new();
        for _ in 0..2 {
            output.read_line(&mut pids).unwrap();
        }
        kill_process(pid, signal).unwrap();
        let mut rest = String::new();
        output.read_to_string(&mut rest).unwrap();
        (pids, rest)
    });
    assert!(pids.split_whitespace().count() >= 2);
    let start = Instant::now();
    for pid in pids.split_whitespace() {
        while std::fs::read_to_string(format!("/proc/{pid}/stat"))
            .is_ok_and(|stat| !stat.contains(") Z "))
        {
            assert!(start.elapsed() < DEADLINE / 4, "process {pid} was left behind");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    (launcher.0.wait().unwrap().code(), rest)
}

#[test]
fn ctrl_c_reaches_the_ranks() {
    let script = "trap 'echo caught; exit 0' INT; sleep 100 & echo $$ $!; wait";
    assert_eq!(signal_the_launcher(script, Signal::INT), (Some(1), "caught\ncaught\n".into()));
}

#[test]
fn a_rank_that_ignores_signals_is_killed_after_the_grace_period() {
    for grace in ["0", "500ms"] {
        let script = "trap '' TERM; echo $$; exec sleep 1000";
        let flags = ["--grace", grace, "--pass-exit-code"];
        assert_eq!(signal_the_launcher_with(&flags, script, Signal::TERM).0, Some(128 + 9));
    }
}

#[test]
fn a_checkpoint_of_eight_seconds_fits_in_the_default_grace_period() {
    let script = "trap 'sleep 8; echo saved; exit 0' TERM; sleep 100 & echo $$; wait";
    assert_eq!(signal_the_launcher(script, Signal::TERM), (Some(1), "saved\nsaved\n".into()));
}

#[test]
fn a_schedulers_warning_reaches_the_ranks_and_ends_nothing() {
    let script = "trap 'echo warned; exit 0' USR1 USR2 ALRM XCPU; sleep 100 & echo $$; wait";
    for signal in [Signal::USR1, Signal::USR2, Signal::ALARM, Signal::XCPU] {
        assert_eq!(signal_the_launcher(script, signal), (Some(0), "warned\nwarned\n".into()));
    }
}

#[test]
fn a_hangup_ends_the_job_except_under_nohup() {
    let script = "trap 'echo hung up; exit 0' HUP; sleep 100 & echo $$; wait";
    assert_eq!(signal_the_launcher(script, Signal::HUP), (Some(1), "hung up\nhung up\n".into()));

    let inner = "kill -HUP $PPID $$; sleep 0.5; echo alive";
    let output =
        rankwise("run --ranks 1 -- nohup", &[PROGRAM, "run", "-n", "1", "sh", "-c", inner]);
    assert_eq!((output.code, &*output.stdout), (Some(0), "alive\n"));
}

#[test]
fn the_first_failed_ranks_status_can_be_passed_on() {
    for (script, code) in [
        ("[ $RANK = 1 ] && exit 7; trap 'exit 9' TERM; sleep 1000 & wait", 7),
        ("[ $RANK = 1 ] && kill -SEGV $$; exit 0", 128 + 11),
        ("true", 0),
    ] {
        assert_eq!(shell("--ranks 2 --pass-exit-code", script).code, Some(code), "{script}");
    }
}

#[test]
fn the_launcher_starts_no_program_but_the_ranks() {
    let script = r#"for child in $(cat /proc/$PPID/task/*/children); do
        [ $child = $$ ] || readlink /proc/$child/exe
    done"#;
    let own = std::fs::canonicalize(PROGRAM).unwrap();
    assert_eq!(shell("--ranks 1", script).stdout.trim(), own.to_str().unwrap());
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    assert_eq!(signal_the_launcher("sleep 100 & echo $$ $!; wait", Signal::KILL).0, None);
    assert_eq!(
        signal_the_launcher("exec setsid sh -c 'echo $$; exec sleep 100'", Signal::KILL).0,
        None
    );
}

#[test]
fn the_store_takes_more_clients_than_the_soft_limit_on_files() {
    // Each connection sends the handshake and a ping whose nonce is "pong", and stays open.
    let connect = r#"for n in {1..100}; do
        exec {fd}<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT
        printf '\0\xce\xf7\x85\x3c\x0dpong' >&$fd; head -c 4 <&$fd
    done"#;
    let script = r#"ulimit -Sn 64; exec "$0" run --ranks 1 -- bash -c "ulimit -Sn 256; $1""#;
    let output = rankwise("run --ranks 1 -- sh -c", &[script, PROGRAM, connect]);
    assert_eq!(output.stdout.trim(), "pong".repeat(100));
}

#[test]
fn ranks_look_for_plugins_beside_the_launcher_too() {
    let output = rankwise("run --ranks 1 printenv RANKWISE_INSTALL_DIR", &[]);
    let own = std::fs::canonicalize(crate::PROGRAM).unwrap();
    assert_eq!(output.stdout.trim(), own.parent().unwrap().to_str().unwrap());
}

#[test]
fn signals_reach_a_program_whose_wrapper_has_a_process_group_of_its_own() {
    let script = r#"exec setsid sh -c 'trap "" TERM; sleep 1000 & echo $$ $!; wait'"#;
    assert_eq!(signal_the_launcher_with(&["--grace", "0"], script, Signal::TERM).0, Some(1));
}

#[test]
fn respawn_starts_a_failed_rank_again_as_a_newcomer_up_to_its_limit() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "cd {}; if [ $RANK = 1 ]; then echo x$RANKWISE_NEWCOMER | tee -a starts; exit 3; fi; \
         until [ $(cat starts | wc -l) = 3 ]; do sleep 0.05; done 2>/dev/null",
        folder.path().display()
    );
    let output = shell("--ranks 2 --respawn 2", &script);
    assert_eq!((output.code, sorted(&output.stdout)), (Some(1), vec!["x", "x1", "x1"]));
    let notice = "rank 1 failed (exit status: 3), and was started again";
    assert_eq!(output.stderr.matches(notice).count(), 2, "{}", output.stderr);
}

#[test]
fn a_newcomer_that_is_never_admitted_ends_with_the_job_and_its_failure_stands() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "cd {}; case $RANK$RANKWISE_NEWCOMER in 1) exit 3;; 11) touch back; exec sleep 1000;; esac; \
         until [ -e back ]; do sleep 0.05; done",
        folder.path().display()
    );
    let output = shell("--ranks 2 --respawn 5 --pass-exit-code", &script);
    assert_eq!(output.code, Some(3));
    assert!(
        output.stderr.contains("failed first (exit status: 3); stopped rank 1"),
        "{}",
        output.stderr
    );
}
