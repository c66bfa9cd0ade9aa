//! What a rank writes its output to: a pipe, or a pseudo-terminal if the launcher writes to a terminal.
//!
//! Programs check `isatty`: C and Python hold back whole blocks on a pipe, and progress bars stay hidden.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;

use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

pub struct Channel {
    pub reader: File,
    pub writer: File,
}

impl Channel {
    /// A channel that is a terminal if `destination` is one, and the system has one to spare.
    pub fn like(destination: &File) -> io::Result<Self> {
        if destination.is_terminal()
            && let Ok(terminal) = Self::pseudo_terminal()
        {
            copy_window_size(destination, &terminal.reader);
            return Ok(terminal);
        }
        let (reader, writer) = io::pipe()?;
        Ok(Self { reader: OwnedFd::from(reader).into(), writer: OwnedFd::from(writer).into() })
    }

    fn pseudo_terminal() -> io::Result<Self> {
        let reader = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        unlockpt(&reader)?;
        let path = ptsname(&reader, [])?.to_string_lossy().into_owned();
        let writer = File::options().write(true).custom_flags(libc::O_NOCTTY).open(path)?;
        // The launcher's terminal turns each newline into a carriage return and a newline already.
        let mut modes = tcgetattr(&writer)?;
        modes.output_modes.remove(OutputModes::OPOST);
        tcsetattr(&writer, OptionalActions::Now, &modes)?;
        Ok(Self { reader: reader.into(), writer })
    }
}

/// It does nothing unless both are terminals.
pub fn copy_window_size(from: &File, to: &File) {
    if let Ok(size) = tcgetwinsize(from) {
        let _ = tcsetwinsize(to, size);
    }
}
