//! What `rankwise run` does with the ranks' output.

use std::io::{PipeReader, Read, Write};
use std::process::{Command, Stdio};

use rankwise_tests::within_deadline;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Pid, Signal, kill_process};

use crate::PROGRAM;
use crate::run::{Launcher, shell, sorted};

fn launcher(flags: &str, script: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.arg("run").args(flags.split(' ')).args(["sh", "-c", script]).stdin(Stdio::piped());
    command
}

/// Reads as many bytes as `expected` has, and compares them.
#[track_caller]
fn assert_reads(output: &PipeReader, expected: &str) {
    let mut output = output.try_clone().unwrap();
    let mut bytes = vec![0; expected.len()];
    let bytes = within_deadline(move || output.read_exact(&mut bytes).map(|()| bytes)).unwrap();
    assert_eq!(String::from_utf8(bytes).unwrap(), expected);
}

#[test]
fn tokens_and_progress_bars_arrive_before_their_line_ends() {
    // Rank 0 goes on only when the test has seen its last piece.
    let script = r"[ $RANK = 0 ] || exit 0
        printf one; read _; printf ' two'; read _; printf '\r50%%'; read _; echo";
    let (output, writer) = std::io::pipe().unwrap();
    let mut job = Launcher(launcher("-n 3", script).stdout(writer).spawn().unwrap());
    for piece in ["one", " two", "\r50%"] {
        assert_reads(&output, piece);
        writeln!(job.0.stdin.as_ref().unwrap()).unwrap();
    }
    assert_reads(&output, "\n");
    assert!(job.0.wait().unwrap().success());
}

#[test]
fn another_ranks_line_gets_past_a_prompt_and_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let script = r"if [ $RANK = 0 ]; then printf '> '; read _; touch asked; read _; printf 'a\rb\n'
        else until [ -e asked ]; do sleep 0.01; done; echo news; fi";
    let (output, writer) = std::io::pipe().unwrap();
    let mut command = launcher("-n 2 --tag-output", script);
    let job = Launcher(command.current_dir(&folder).stdout(writer).spawn().unwrap());
    for piece in ["[rank 0] > ", "\n[rank 1] news\n"] {
        assert_reads(&output, piece);
        writeln!(job.0.stdin.as_ref().unwrap()).unwrap();
    }
    assert_reads(&output, "[rank 0] a\r[rank 0] b\n");
}

#[test]
fn lines_that_are_written_slowly_stay_whole() {
    let output = shell("--ranks 3", "printf $RANK; sleep 0.2; echo $RANK");
    assert_eq!(sorted(&output.stdout), ["00", "11", "22"]);
}

#[test]
fn each_rank_gets_a_log_file_without_tags() {
    let folder = tempfile::tempdir().unwrap();
    let logs = folder.path().join("new/logs");
    let flags = format!("--ranks 2 --tag-output --log-dir {}", logs.display());
    let output = shell(&flags, "echo out $RANK; echo err $RANK >&2");
    assert_eq!(sorted(&output.stdout), ["[rank 0] out 0", "[rank 1] out 1"]);
    assert_eq!(sorted(&output.stderr), ["[rank 0] err 0", "[rank 1] err 1"]);
    shell(&flags, "echo again");
    let log = std::fs::read_to_string(logs.join("rank-1.log")).unwrap();
    assert_eq!(sorted(&log), ["again", "err 1", "out 1"]);
}

#[test]
fn output_that_cannot_be_written_fails_the_job_and_says_why() {
    let full_disk = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let read_only = std::fs::File::open("/dev/null").unwrap();
    let (_, closed_pipe) = std::io::pipe().unwrap();
    for (stdout, cause) in [
        (Stdio::from(full_disk), "No space left"),
        (read_only.into(), "Bad file descriptor"),
        (closed_pipe.into(), "Broken pipe"),
    ] {
        let mut command = launcher("-n 1 --pass-exit-code", "echo result");
        let output = command.stdout(stdout).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            stderr.contains(&format!("output was lost: cannot write stdout: {cause}")),
            "{stderr}"
        );
        assert_eq!(output.status.code(), Some(1));
    }
}

#[test]
fn a_nonblocking_pipe_gets_everything() {
    let (mut output, writer) = std::io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    let mut job = Launcher(launcher("-n 2", "seq 200000").stdout(writer).spawn().unwrap());
    let mut text = String::new();
    output.read_to_string(&mut text).unwrap();
    assert_eq!(text.lines().count(), 400_000);
    assert!(job.0.wait().unwrap().success());
}

#[test]
fn a_ranks_stdout_and_stderr_stay_in_order_in_one_file() {
    let (output, writer) = std::io::pipe().unwrap();
    let mut command = launcher("-n 1", "for n in $(seq 200); do echo out; echo err >&2; done");
    let _job =
        Launcher(command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap());
    assert_reads(&output, &"out\nerr\n".repeat(200));
}

#[test]
fn a_stream_that_nobody_reads_holds_up_neither_the_other_nor_an_interruption() {
    let (_unread, stdout) = std::io::pipe().unwrap();
    let (errors, stderr) = std::io::pipe().unwrap();
    // The first 71 KiB are more than the unread pipe holds, and fit in it and the rank's own together.
    let mut command = launcher("-n 1", "seq 14000; seq 1000000 & echo still here >&2; wait");
    let mut job = Launcher(command.stdout(stdout).stderr(stderr).spawn().unwrap());
    assert_reads(&errors, "still here\n");
    kill_process(Pid::from_child(&job.0), Signal::TERM).unwrap();
    assert_reads(
        &errors,
        "rankwise: the job was interrupted; output was lost: nobody was reading it\n",
    );
    assert_eq!(job.0.wait().unwrap().code(), Some(1));
}

#[test]
fn an_interrupted_launcher_ends_though_nobody_reads_its_stderr() {
    let (output, writer) = std::io::pipe().unwrap();
    let mut command = launcher("-n 1", "echo started; exec seq 1000000");
    let mut job =
        Launcher(command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap());
    assert_reads(&output, "started\n");
    std::thread::sleep(std::time::Duration::from_millis(300));
    kill_process(Pid::from_child(&job.0), Signal::TERM).unwrap();
    assert_eq!(within_deadline(move || job.0.wait()).unwrap().code(), Some(1));
}

#[test]
fn a_line_that_a_full_buffer_has_cut_off_stays_whole() {
    // Rank 0 writes as stdio does on a pipe: a block that ends within a line, and the rest much later.
    let script = r"if [ $RANK = 0 ]; then printf '%04090d\nfirst' 0; sleep 3; echo ' half'
        else sleep 0.3; echo other; fi";
    assert_eq!(sorted(&shell("--ranks 2", script).stdout)[1..], ["first half", "other"]);
}

#[test]
fn a_line_that_a_full_buffer_has_cut_off_stays_whole_for_a_slow_reader() {
    // The first line is longer than a pipe holds, so the launcher has to wait for the reader.
    let script = r"if [ $RANK = 0 ]; then printf '%0131066d\nfirst' 0 | dd bs=128K iflag=fullblock status=none
        sleep 4; echo ' half'; else sleep 1; echo other; fi";
    let (output, writer) = std::io::pipe().unwrap();
    let _job = Launcher(launcher("-n 2", script).stdout(writer).spawn().unwrap());
    std::thread::sleep(std::time::Duration::from_millis(500));
    let text = within_deadline(move || std::io::read_to_string(output)).unwrap();
    assert_eq!(sorted(&text.replace('0', "")), ["", "first half", "other"]);
}
