//! The `rankwise` program, as a user runs it.

mod bench;
mod check;
mod check_faults;
mod doctor;
mod hints;
mod json_output;
mod layers;
mod plugins;
mod run;
mod run_output;
mod run_terminal;
mod secret;
mod trace;

use std::path::Path;
use std::process::{Command, Stdio};

/// The exit status and output of one run of the program.
struct RunOutput {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl RunOutput {
    /// Parses each line of stdout.
    fn json(&self) -> Vec<serde_json::Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

const PROGRAM: &str = env!("CARGO_BIN_EXE_rankwise");

/// Runs the program. `flags` is split at spaces, and the arguments in `rest` follow as they are.
fn rankwise(flags: &str, rest: &[&str]) -> RunOutput {
    rankwise_with(&[], flags, rest)
}

fn rankwise_with(variables: &[(&str, &Path)], flags: &str, rest: &[&str]) -> RunOutput {
    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", &rankwise_tests::DEADLINE.as_secs().to_string(), PROGRAM]);
    command.envs(variables.iter().copied());
    let output = command.args(flags.split(' ')).args(rest).stdin(Stdio::null()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    RunOutput { code: output.status.code(), stdout, stderr }
}

#[test]
fn wrong_usage_is_status_2_and_names_the_cause() {
    for (flags, cause) in [
        ("run --ranks 0 true", "above 0"),
        ("run --ranks 99999 true", "1 to 1024"),
        ("run --ranks 2 /nonexistent", "cannot start \"/nonexistent\""),
        ("run --ranks 1 --grace soon true", "not a duration"),
        ("run --ranks 1 --log-dir /dev/null/logs true", "choose another folder"),
        ("bench all_reduc", "expected one of all_reduce"),
        ("bench all_reduce -b 64X", "expected a size"),
        ("bench all_reduce -b 2M -e 1M", "larger than"),
        ("bench all_reduce -f 1", "never grow"),
        ("bench all_reduce -d int32 -o avg", "floating-point"),
        ("bench reduce --ranks 2 -r 2", "root 2 is out of range"),
        ("bench gather --placement in-place", "does not have that placement"),
        ("bench all_reduce --plot a.png", "end the name in .svg"),
        ("bench all_reduce --ranks 2 --plot /nonexistent/a.svg", "no folder /nonexistent"),
        ("bench all_reduce -d all --plot a.svg", "room for 10 lines, not 20"),
        ("bench barrier --plot a.svg", "no size above 0"),
        ("check --timeout soon", "not a duration"),
        ("check --tolerance some", "such as 0.01"),
        ("check --tolerance 5", "from 0 to 0.5"),
        ("check --tolerance -0.1", "from 0 to 0.5"),
        ("check --tolerance nan", "from 0 to 0.5"),
        ("run --ranks 1 --hint colour true", "write NAME=VALUE"),
        ("bench barrier --ranks 2 --hint colour=red", "--hint: shm has no hint \"colour\""),
        ("check --hint nccl:max_ctas=4", "is not for shm"),
        ("trace /nonexistent", "RANKWISE_DUMP_DIR"),
    ] {
        let output = rankwise(flags, &[]);
        assert_eq!((output.code, &*output.stdout), (Some(2), ""), "{flags}");
        assert!(output.stderr.contains(cause), "{flags}: {}", output.stderr);
    }
}
