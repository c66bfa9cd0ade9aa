//! `rankwise run` in an interactive shell, on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rankwise_tests::DEADLINE;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::PROGRAM;
use crate::run::Launcher;

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";
const PROMPT: &str = "shell> ";

/// A user at a terminal. Closing it hangs up, which ends the shell's jobs.
struct Session {
    terminal: File,
    /// What has appeared since the last match.
    screen: String,
    folder: tempfile::TempDir,
    _shell: Launcher,
}

impl Session {
    /// The shell's folder has `script` as the file `rank`.
    fn new(script: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = openpt(flags).unwrap();
        unlockpt(&terminal).unwrap();
        let other_end = || ioctl_tiocgptpeer(&terminal, flags).unwrap();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("rank"), script).unwrap();

        // The tests may themselves run under `nohup`, and a signal that is ignored stays so in a child.
        let mut shell = Command::new("env");
        shell
            .args(["--default-signal", "bash", "--norc", "--noediting", "-i"])
            .current_dir(&folder);
        shell
            .env("PS1", PROMPT)
            .env("RANKWISE", PROGRAM)
            .env("HISTFILE", "/dev/null")
            .env("LC_ALL", "C");
        shell.stdin(other_end()).stdout(other_end()).stderr(other_end());
        let controlling = other_end();
        let take_terminal = move || {
            rustix::process::setsid()?;
            Ok(rustix::process::ioctl_tiocsctty(&controlling)?)
        };
        // SAFETY: the closure runs between `fork` and `exec`, and makes only two system calls.
        unsafe { shell.pre_exec(take_terminal) };
        let shell = Launcher(shell.spawn().unwrap());
        let mut session =
            Self { terminal: terminal.into(), screen: String::new(), folder, _shell: shell };
        session.expect(PROMPT);
        session
    }

    fn types(&mut self, keys: &str) -> &mut Self {
        self.terminal.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits until `text` has appeared.
    #[track_caller]
    fn expect(&mut self, text: &str) -> &mut Self {
        let timeout = Timespec::try_from(DEADLINE / 4).unwrap();
        while !self.screen.contains(text) {
            let mut terminal = [PollFd::new(&self.terminal, PollFlags::IN)];
            let ready = rustix::io::retry_on_intr(|| poll(&mut terminal, Some(&timeout)));
            assert_eq!(ready, Ok(1), "no {text:?} in {:?}", self.screen);
            let mut bytes = [0; 4096];
            let len = self.terminal.read(&mut bytes).unwrap();
            self.screen += &String::from_utf8_lossy(&bytes[..len]);
        }
        self.screen = self.screen.split_once(text).unwrap().1.to_owned();
        self
    }

    /// Waits until the rank has written its id to `pid-RANK`, and is in one of these states of `/proc`.
    #[track_caller]
    fn expect_state(&mut self, rank: usize, states: &str) -> &mut Self {
        let state = || {
            let id =
                std::fs::read_to_string(self.folder.path().join(format!("pid-{rank}"))).ok()?;
            let stat = std::fs::read_to_string(format!("/proc/{}/stat", id.trim())).ok()?;
            stat.rsplit_once(") ")?.1.chars().next()
        };
        let start = Instant::now();
        while !state().is_some_and(|state| states.contains(state)) {
            assert!(start.elapsed() < DEADLINE / 4, "rank {rank} is in state {:?}", state());
            std::thread::sleep(Duration::from_millis(10));
        }
        self
    }

    #[track_caller]
    fn expect_status(&mut self, status: u8) {
        self.expect(PROMPT).types("echo status $?.\n").expect(&format!("status {status}."));
    }
}

/// Rank 0 echoes lines until it reads `quit`, and the others wait for that.
const CHAT: &str = r#"[ $RANK = 0 ] || mkfifo end-$RANK; echo $$ > pid-$RANK
    if [ $RANK != 0 ]; then read _ < end-$RANK; exit 0; fi
    while printf 'say: '; read line; [ "$line" != quit ]; do echo "heard $line"; done
    for end in end-*; do echo > $end; done"#;

#[test]
fn rank_zero_reads_the_terminal_and_a_script_gets_it_back() {
    let mut session = Session::new(CHAT);
    session.types("sh -c '\"$RANKWISE\" run -n 3 sh rank; read later; echo \"then $later\"'\n");
    session.expect("say: ").types("hello\n").expect("heard hello\r\nsay: ");
    session.expect_state(1, "S").expect_state(2, "S");
    session.types("quit\nmore\n").expect("then more").expect_status(0);
}

#[test]
fn ctrl_z_stops_a_job_that_has_the_terminal_and_fg_continues_it() {
    let mut session = Session::new(CHAT);
    session.types("\"$RANKWISE\" run -n 2 sh rank\n").expect("say: ");
    for _ in 0..2 {
        session.types("hello\n").expect("heard hello").expect_state(1, "S");
        session
            .types(CTRL_Z)
            .expect("Stopped")
            .expect(PROMPT)
            .expect_state(0, "T")
            .expect_state(1, "T");
        session.types("fg\n").expect_state(1, "S");
    }
    session.types("quit\n").expect_status(0);
}

#[test]
fn a_job_that_is_stopped_for_longer_than_its_timeouts_goes_on() {
    // The ranks outlast the benchmark, which a fast machine could finish before Ctrl-Z arrives.
    // Their loop starts no process, since a shell that is amid a `vfork` does not show as stopped.
    let script = r#"echo $$ > pid-$RANK
        "$RANKWISE" bench barrier -n 20000 && until [ -e go ]; do :; done"#;
    let mut session = Session::new(script);
    session
        .types("RANKWISE_HEARTBEAT_TIMEOUT=3 RANKWISE_TIMEOUT=3 \"$RANKWISE\" run -n 2 sh rank\n");
    session.expect("# ").types(CTRL_Z).expect("Stopped").expect(PROMPT);
    session.expect_state(0, "T").expect_state(1, "T");
    session.types("sleep 4; touch go; fg\n").expect_status(0);
}

#[test]
fn a_job_in_the_background_stops_when_it_reads_the_terminal() {
    let mut session = Session::new(CHAT);
    session.types("set -b; \"$RANKWISE\" run -n 1 sh rank &\n").expect("Stopped");
    session.types("fg\n").expect("sh rank").types("hello\n").expect("heard hello");
    session.types("quit\n").expect_status(0);
}

#[test]
fn a_second_ctrl_c_ends_the_job_at_once() {
    // The second script takes the terminal first.
    for start in ["", "[ $RANK = 0 ] && stty sane;"] {
        let script = format!(
            "trap 'echo $$ > pid-0' INT; {start} [ $RANK = 0 ] && echo ready; while :; do sleep 0.05; done"
        );
        let mut session = Session::new(&script);
        session
            .types("\"$RANKWISE\" run -n 1 --grace 1h --pass-exit-code sh rank\n")
            .expect("ready");
        // The rank writes its id only when it has got the signal.
        session.types(CTRL_C).expect_state(0, "S").expect("press Ctrl-C again");
        session.types(CTRL_C).expect("the job was interrupted").expect_status(128 + 9);
    }
}

#[test]
fn output_to_a_terminal_is_a_terminal_of_the_same_size() {
    let mut session = Session::new("[ -t 1 ] && [ -t 2 ] && echo size $(stty size <&2).");
    session
        .types("stty rows 31 cols 97; \"$RANKWISE\" run -n 1 sh rank\n")
        .expect("size 31 97.\r\n");
    session.expect_status(0);
}

#[test]
fn a_pager_in_the_pipeline_can_read_the_terminal() {
    let mut session =
        Session::new("stty sane; echo started; until [ -e paged ]; do sleep 0.05; done");
    let pager = "(read first; read key < /dev/tty; echo \"$first, $key\"; touch paged)";
    session.types(&format!("\"$RANKWISE\" run -n 1 sh rank | {pager}\n"));
    session.types("q\n").expect("started, q").expect_status(0);
}

#[test]
fn a_rank_that_is_killed_does_not_leave_the_terminal_raw() {
    let mut session = Session::new("stty raw -echo; kill -KILL $$");
    session.types("\"$RANKWISE\" run -n 1 sh rank\n").expect_status(1);
    session.types("stty -a\n").expect(" icanon ");
}

#[test]
fn rank_zero_reads_the_terminal_in_a_command_substitution() {
    let mut session = Session::new("echo asking >&2; read line; echo got $line");
    session
        .types("answer=$(\"$RANKWISE\" run -n 1 sh rank); echo \"[$answer]\"\n")
        .expect("asking");
    session.types("it\n").expect("[got it]");
}

#[test]
fn a_job_that_reads_the_terminal_with_no_shell_to_continue_it_is_ended() {
    // With many processes in the ranks' group, the newest is often stopped again while SIGCONT is still
    // on its way to the others. The script's first line ends a job that hangs, since closing the terminal
    // does not.
    let script = "(trap '' TTIN TSTP; sleep 100; kill -KILL $PPID) &
        for _ in $(seq 100); do sleep 1000 & done
        until [ -e go ]; do sleep 0.01; done; rm go; (read line < /dev/tty); exit";
    let mut session = Session::new(script);
    for _ in 0..20 {
        // The job is in the foreground until the subshell has ended.
        session.types("(\"$RANKWISE\" run -n 1 sh rank &); touch go\n");
        session.expect("the job was interrupted");
    }
}

#[test]
fn ranks_that_end_at_ctrl_c_have_not_failed() {
    let mut session = Session::new("[ $RANK = 0 ] && stty sane && echo ready; exec sleep 1000");
    // The ranks' exits race with the news of the signal.
    for _ in 0..10 {
        session.types("\"$RANKWISE\" run -n 3 sh rank\n").expect("ready");
        session.types(CTRL_C).expect("rankwise: the job was interrupted").expect_status(1);
    }
}

#[test]
fn ranks_that_end_at_ctrl_c_have_not_failed_though_the_launcher_hears_of_it_late() {
    // The leader of the rank's process group passes the signal on, so the rank stops it.
    let script = "stty sane; cut -d ' ' -f 5 /proc/$$/stat > leader; kill -STOP $(cat leader)
        echo $$ > pid-0; echo ready; exec sleep 1000";
    let mut session = Session::new(script);
    session.types("\"$RANKWISE\" run -n 1 sh rank\n").expect("ready").types(CTRL_C);
    let folder = session.folder.path().to_owned();
    let read_id = |file| std::fs::read_to_string(folder.join(file)).unwrap().trim().to_owned();
    let rank = format!("/proc/{}", read_id("pid-0"));
    let start = Instant::now();
    while std::fs::exists(&rank).unwrap() {
        assert!(start.elapsed() < DEADLINE / 4, "the rank has not ended");
        std::thread::sleep(Duration::from_millis(10));
    }
    std::thread::sleep(Duration::from_millis(200));
    let leader = Pid::from_raw(read_id("leader").parse().unwrap()).unwrap();
    // This fails if the launcher has not waited, which its report then shows.
    let _ = kill_process(leader, Signal::CONT);
    session.expect("rankwise: the job was interrupted").expect_status(1);
}
