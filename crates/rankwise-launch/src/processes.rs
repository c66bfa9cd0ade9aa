//! The processes of a job, and the guarantee that none is left behind.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use rankwise_backend::{Error, ErrorKind, Result};
use rustix::process::{self, Pid, Signal};

/// Waits for its input to close, which happens however the launcher ends, and kills its group.
const GUARDIAN: &str = "trap '' INT TERM HUP; read _; kill -KILL 0";

/// All ranks, and whatever they start, are in the guardian's process group.
pub struct Ranks {
    guardian: Child,
    children: Vec<Child>,
}

impl Ranks {
    pub fn new() -> Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", GUARDIAN]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let guardian = command.spawn().map_err(|cause| Error::system("start /bin/sh", cause))?;
        Ok(Self { guardian, children: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.children.len()
    }

    pub fn spawn(&mut self, mut command: Command) -> Result<&mut Child> {
        let launcher = process::getpid();
        // This reaches a rank that has left the process group.
        let die_with_launcher = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(launcher) {
                Ok(())
            } else {
                Err(io::ErrorKind::Other.into())
            }
        };
        // SAFETY: between fork and exec it makes two system calls and allocates nothing.
        unsafe { command.pre_exec(die_with_launcher) };
        let child = command.process_group(self.guardian.id() as i32).spawn().map_err(|cause| {
            let kind = match cause.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied => {
                    ErrorKind::InvalidArgument
                }
                _ => ErrorKind::System,
            };
            let program = std::path::Path::new(command.get_program());
            let is_bare = !program.as_os_str().as_encoded_bytes().contains(&b'/');
            let hint = is_bare.then(|| match program.is_file() {
                true => format!("; write ./{}", program.display()),
                false => "; a name without a / is looked for in PATH alone".into(),
            });
            Error::new(
                kind,
                format!("cannot start {program:?}: {cause}{}", hint.unwrap_or_default()),
            )
        })?;
        let rank = self.children.len();
        self.children.push(child);
        Ok(&mut self.children[rank])
    }

    /// Collects a rank that has exited.
    pub fn reap(&mut self, rank: usize) -> io::Result<ExitStatus> {
        self.children[rank].wait()
    }

    /// Only processes that have not been reaped are signalled, so no id can have been reused.
    pub fn signal(&mut self, signal: Signal) {
        let group = Pid::from_child(&self.guardian);
        let _ = process::kill_process_group(group, signal);
        for child in &mut self.children {
            let pid = Pid::from_child(child);
            if matches!(child.try_wait(), Ok(None)) && process::getpgid(Some(pid)) != Ok(group) {
                let _ = process::kill_process(pid, signal);
            }
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in self.children.iter_mut().chain([&mut self.guardian]) {
            let _ = child.wait();
        }
    }
}

pub fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    std::thread::Builder::new().spawn(work).map_err(|cause| Error::system("start a thread", cause))
}
