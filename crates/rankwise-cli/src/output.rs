//! What all commands print: results on stdout, and problems on stderr.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use rankwise::{Error, ErrorKind, Result};

/// The program's original stdout, once [`reserve_stdout`] has been called.
static RESERVED_STDOUT: OnceLock<Arc<File>> = OnceLock::new();

/// Keeps stdout for [`print_line`], and sends whatever else is written to file descriptor 1 to stderr.
///
/// Call it before a backend is loaded. It is never undone, because a library may print at exit, and C
/// flushes its buffer only then.
pub fn reserve_stdout() -> Result<()> {
    let failed = |cause| Error::system("keep stdout for the results", cause);
    let stdout = io::stdout().as_fd().try_clone_to_owned().map_err(failed)?;
    RESERVED_STDOUT.get_or_init(|| Arc::new(stdout.into()));
    rustix::stdio::dup2_stdout(io::stderr()).map_err(|cause| failed(cause.into()))
}

pub fn reserved_stdout() -> Option<Arc<File>> {
    RESERVED_STDOUT.get().cloned()
}

/// Prints a line of results. Unlike `println!`, this does not panic if stdout is a closed pipe.
pub fn print_line(line: impl Display) -> Result<()> {
    let line = format!("{line}\n");
    let written = match reserved_stdout() {
        Some(mut file) => file.write_all(line.as_bytes()),
        None => io::stdout().write_all(line.as_bytes()),
    };
    written.map_err(|cause| Error::system("write the results", cause))
}

/// Prints a problem in a single write, so that it does not interleave with other ranks' messages.
pub fn print_error(problem: impl Display) {
    let _ = io::stderr().write_all(format!("rankwise: {problem}\n").as_bytes());
}

/// An error in the command line, for which the program exits with status 2.
pub fn usage_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The program's status when a job or a check has run.
pub fn exit_code(has_passed: bool) -> ExitCode {
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
