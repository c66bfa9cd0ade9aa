//! Starts the ranks' processes, and makes sure that none outlives the launcher.
//!
//! The launcher cannot clean up after a SIGKILL, so two mechanisms work without it:
//!
//! - The ranks and their descendants share a process group, whose [leader](crate::group_leader) kills it
//!   when the launcher has died.
//! - Each rank asks the kernel for a SIGKILL when its parent dies (`PR_SET_PDEATHSIG`). This covers a
//!   rank that has left the process group.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use rankwise_backend::{Error, ErrorKind, Result};
use rustix::process::{self, Pid, Signal};

use crate::group_leader::GroupLeader;
use crate::signals::process_group_of;

/// The processes of a job. Dropping this kills and reaps them.
pub struct RankProcesses {
    group_leader: GroupLeader,
    /// The ranks' processes, indexed by rank.
    children: Vec<Child>,
}

impl RankProcesses {
    /// With `pass_signals_on`, the launcher hears of the signals that a terminal sends to the ranks.
    pub fn new(pass_signals_on: bool) -> Result<Self> {
        let group_leader = GroupLeader::start(pass_signals_on)
            .map_err(|cause| Error::system("start a process", cause))?;
        Ok(Self { group_leader, children: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.children.len()
    }

    /// The id of the ranks' process group, and of its leader.
    pub fn group(&self) -> Pid {
        self.group_leader.pid
    }

    /// Starts the next rank, or one that has been reaped.
    pub fn spawn(&mut self, rank: usize, mut command: Command) -> Result<&Child> {
        let launcher = process::getpid();
        let die_with_launcher = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // If the launcher died before that call, the signal will never come.
            if process::getppid() != Some(launcher) {
                return Err(io::ErrorKind::Other.into());
            }
            Ok(())
        };
        // SAFETY: `pre_exec` requires the closure to be async-signal-safe, because it runs between
        // `fork` and `exec`. It makes only the `prctl` and `getppid` system calls, and its errors are
        // plain codes, so it neither allocates nor takes a lock.
        unsafe { command.pre_exec(die_with_launcher) };
        command.process_group(self.group().as_raw_pid());
        let child = command.spawn().map_err(|cause| spawn_error(&command, &cause))?;
        match self.children.get_mut(rank) {
            Some(reaped) => *reaped = child,
            None => self.children.push(child),
        }
        Ok(&self.children[rank])
    }

    /// Returns the exit status of a rank that has exited, and frees its process id.
    pub fn reap(&mut self, rank: usize) -> io::Result<ExitStatus> {
        self.children[rank].wait()
    }

    /// Sends `signal` to the process group, and to each running rank that has left it.
    pub fn signal(&mut self, signal: Signal) {
        let _ = process::kill_process_group(self.group(), signal);
        self.signal_outside_group(signal);
    }

    /// Sends SIGCONT to the members of the process group one by one. It leaves out the leader, whose
    /// pending SIGTTIN it would discard.
    pub fn continue_each_member(&self) {
        let Ok(all_processes) = procfs::process::all_processes() else { return };
        let group = self.group();
        for pid in all_processes.filter_map(|found| Pid::from_raw(found.ok()?.pid)) {
            if pid != group && process_group_of(pid) == Some(group) {
                let _ = process::kill_process(pid, Signal::CONT);
            }
        }
    }

    /// Sends `signal` to each running rank that has left the process group.
    ///
    /// Only processes that have not been reaped are signalled, so none of the ids can have been reused.
    pub fn signal_outside_group(&mut self, signal: Signal) {
        let group = self.group();
        for child in &mut self.children {
            let pid = Pid::from_child(child);
            let is_running = matches!(child.try_wait(), Ok(None));
            if !is_running {
                continue;
            }
            let _ = match process_group_of(pid) {
                Some(own) if own == group => Ok(()),
                // A wrapper such as `timeout` makes a group of its own, which has the real program too.
                Some(own) if own == pid => process::kill_process_group(pid, signal),
                _ => process::kill_process(pid, signal),
            };
        }
    }
}

impl Drop for RankProcesses {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in &mut self.children {
            let _ = child.wait();
        }
    }
}

fn spawn_error(command: &Command, cause: &io::Error) -> Error {
    let kind = match cause.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => ErrorKind::InvalidArgument,
        _ => ErrorKind::System,
    };
    let program = Path::new(command.get_program());
    let hint = if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        String::new()
    } else if program.is_file() {
        format!("; write ./{}", program.display())
    } else {
        "; a name without a / is looked for in PATH alone".into()
    };
    Error::new(kind, format!("cannot start {program:?}: {cause}{hint}"))
}
