//! The leader of the ranks' process group: a forked copy of the launcher that only waits for signals.
//!
//! - When the launcher dies, even by SIGKILL, it kills the group, which has the ranks' descendants too.
//! - The terminal signals only one process group. When that is the ranks', it passes those signals on, so
//!   that the launcher and whatever has started it learn of them.

use std::io;
use std::mem::MaybeUninit;
use std::ptr;

use libc::{
    SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH, pid_t, sigset_t,
};
use rustix::process::{Pid, WaitOptions, getpid, setpgid, waitpid};

use crate::signals::{all_signals, own_process_group, with_all_blocked};

/// Dropping this waits for the leader, so its group must have been killed.
pub struct GroupLeader {
    /// It is the id of the process group too.
    pub pid: Pid,
}

impl GroupLeader {
    pub fn start(pass_signals_on: bool) -> io::Result<Self> {
        let launcher = getpid().as_raw_pid();
        // To `kill`, -1 means all processes, so the first process of a container is signalled alone.
        let launchers_group = match own_process_group() {
            Some(group) if !group.is_init() => -group.as_raw_pid(),
            _ => launcher,
        };
        let signals = all_signals();
        // The child keeps the mask, so no signal ends it or runs one of the launcher's handlers there.
        let pid = with_all_blocked(|| {
            // SAFETY: the child of a process with threads may only make async-signal-safe calls. `lead`
            // makes nothing but system calls, and never returns.
            match unsafe { libc::fork() } {
                0 => lead(launcher, launchers_group, pass_signals_on, &signals),
                -1 => Err(io::Error::last_os_error()),
                pid => Pid::from_raw(pid).ok_or_else(|| io::ErrorKind::Other.into()),
            }
        })?;
        // Both processes make the group, so that it exists before either goes on.
        let _ = setpgid(Some(pid), Some(pid));
        Ok(Self { pid })
    }
}

impl Drop for GroupLeader {
    fn drop(&mut self) {
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()));
    }
}

/// `launchers_group` is the argument for `kill`.
fn lead(launcher: pid_t, launchers_group: pid_t, pass_signals_on: bool, signals: &sigset_t) -> ! {
    // SAFETY: these are system calls whose only pointers are to a C string, to `signals`, and to `info`,
    // which `sigwaitinfo` has filled when it returns a signal. Nothing here uses a file descriptor.
    unsafe {
        if libc::setpgid(0, 0) != 0 {
            libc::_exit(1);
        }
        // The process is renamed so that `pkill -9 rankwise` does not kill it too.
        libc::prctl(libc::PR_SET_NAME, c"job-leader".as_ptr());
        libc::prctl(libc::PR_SET_PDEATHSIG, SIGHUP);
        close_all_files();
        while libc::getppid() == launcher {
            let mut info = MaybeUninit::uninit();
            let signal = libc::sigwaitinfo(signals, info.as_mut_ptr());
            if signal <= 0 || !pass_signals_on {
                continue;
            }
            // The sender is 0 for the terminal. A rank may also stop its own group, as an editor does.
            let sender = info.assume_init_ref().si_pid();
            match signal {
                _ if sender == launcher => 0,
                SIGINT | SIGQUIT if sender == 0 => libc::kill(launchers_group, signal),
                SIGTSTP => libc::kill(launchers_group, signal),
                SIGTTIN | SIGTTOU | SIGWINCH => libc::kill(launcher, signal),
                _ => 0,
            };
        }
        libc::kill(0, SIGKILL);
        libc::_exit(1)
    }
}

/// Its copies of the launcher's pipes and sockets would keep those open after the launcher had closed them.
///
/// # Safety
/// The process uses no file descriptor afterwards.
unsafe fn close_all_files() {
    // SAFETY: the caller's promise covers the closing, and `getrlimit` writes only to `limit`.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, 0) == 0 {
            return;
        }
        // Linux before 5.9 lacks that call.
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        libc::getrlimit(libc::RLIMIT_NOFILE, ptr::from_mut(&mut limit));
        for descriptor in 0..limit.rlim_cur.min(1 << 16) {
            libc::close(descriptor as libc::c_int);
        }
    }
}
