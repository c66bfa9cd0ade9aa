//! Lends the controlling terminal to the ranks.
//!
//! Only the terminal's foreground process group may read it or change its modes, and the ranks have a
//! group of their own. They become the foreground only when one of them tries, so that a pager in the
//! launcher's pipeline keeps the terminal otherwise.

use std::fs::File;

use rustix::process::Pid;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp};

use crate::signals::{own_process_group, with_all_blocked};

pub struct Terminal {
    /// The launcher's controlling terminal, if it has one.
    file: Option<File>,
    ranks_group: Pid,
    /// Whether the ranks have the terminal. One of them may have lent it on, as a debugger does.
    is_lent: bool,
    /// The terminal's modes from before it was first lent.
    modes: Option<Termios>,
}

impl Terminal {
    pub fn new(ranks_group: Pid) -> Self {
        Self { file: File::open("/dev/tty").ok(), ranks_group, is_lent: false, modes: None }
    }

    fn foreground_group(&self) -> Option<Pid> {
        tcgetpgrp(self.file.as_ref()?).ok()
    }

    pub fn is_launcher_in_foreground(&self) -> bool {
        own_process_group().is_some_and(|own| self.foreground_group() == Some(own))
    }

    /// Whether the terminal would stop a rank that used it.
    pub fn are_ranks_in_background(&self) -> bool {
        self.foreground_group().is_some_and(|group| group != self.ranks_group)
    }

    pub fn is_lent(&self) -> bool {
        self.is_lent || self.foreground_group() == Some(self.ranks_group)
    }

    /// Makes the ranks the foreground. Returns false if the job is in the background.
    pub fn lend(&mut self) -> bool {
        let Some(file) = &self.file else { return false };
        if !self.is_launcher_in_foreground() && !self.is_lent() {
            return false;
        }
        if self.modes.is_none() {
            self.modes = tcgetattr(file).ok();
        }
        self.is_lent = self.set_foreground(self.ranks_group);
        self.is_lent
    }

    /// Returns false if the terminal was not lent.
    pub fn take_back(&mut self) -> bool {
        let was_lent = self.is_lent();
        self.is_lent = false;
        was_lent && own_process_group().is_some_and(|own| self.set_foreground(own))
    }

    /// Call this when the launcher has been stopped, since the shell has taken the terminal then.
    pub fn forget_loan(&mut self) {
        self.is_lent = false;
    }

    /// Takes the terminal back with the modes that it had, since a rank that was killed may have left it raw.
    pub fn restore(&mut self) {
        if self.take_back()
            && let Some(file) = &self.file
            && let Some(modes) = &self.modes
        {
            let _ = tcsetattr(file, OptionalActions::Now, modes);
        }
    }

    fn set_foreground(&self, group: Pid) -> bool {
        // A process in the background may do this only while it blocks SIGTTOU.
        self.file.as_ref().is_some_and(|file| with_all_blocked(|| tcsetpgrp(file, group)).is_ok())
    }
}
