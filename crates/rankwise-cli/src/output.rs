//! What all commands print: results on stdout, and problems on stderr.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use rankwise::{Error, ErrorKind, Result};

/// Prints a line of results. Unlike `println!`, this does not panic if stdout is a closed pipe.
pub fn print_line(line: impl Display) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|cause| Error::system("write the results", cause))
}

/// Prints a problem in a single write, so that it does not interleave with other ranks' messages.
pub fn print_error(problem: impl Display) {
    let _ = std::io::stderr().write_all(format!("rankwise: {problem}\n").as_bytes());
}

/// An error in the command line, for which the program exits with status 2.
pub fn usage_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The program's status when a job or a check has run.
pub fn exit_code(has_passed: bool) -> ExitCode {
    if has_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
