//! A job's options, and the environment that each of its ranks gets.

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::{TcpServer, TcpStore};

use crate::outcome::Outcome;
use crate::output::OutputRelays;
use crate::processes::RankProcesses;
use crate::supervisor::Supervisor;
use crate::timeouts::STORE_TIMEOUT;

/// A mistyped count should be an error, not a fork bomb.
const MAX_RANKS: usize = 1024;

/// A program, to be run as several ranks. No rank outlives [`run`](Self::run), even if this process
/// is killed.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job {
    program: OsString,
    args: Vec<OsString>,
    ranks: usize,
    variables: Vec<(OsString, OsString)>,
    share_gpu: bool,
    keep_going: bool,
    relay_output: bool,
    forward_signals: bool,
    time_limit: Option<Duration>,
}

impl Job {
    /// A job that runs `ranks` copies of `program`, each with `args`.
    pub fn new(
        program: impl AsRef<OsStr>,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
        ranks: usize,
    ) -> Self {
        Self {
            program: program.as_ref().into(),
            args: args.into_iter().map(|arg| arg.as_ref().into()).collect(),
            ranks,
            variables: Vec::new(),
            share_gpu: false,
            keep_going: false,
            relay_output: true,
            forward_signals: false,
            time_limit: None,
        }
    }

    /// A job that runs `ranks` copies of the current program, and forwards Ctrl-C to them.
    ///
    /// Each copy gets `flag` before this process's own arguments, so that it knows that it is a rank.
    pub fn of_this_program(flag: &str, ranks: usize) -> Result<Self> {
        let program =
            std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
        let args = [flag.into()].into_iter().chain(std::env::args_os().skip(1));
        Ok(Self::new(program, args, ranks).forward_signals(true))
    }

    /// Sets an environment variable for every rank.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.variables.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Lets NCCL ranks share one GPU, for development.
    ///
    /// NCCL refuses two ranks of one machine on the same GPU. So each rank gets its own `NCCL_HOSTID`
    /// and a `LOCAL_RANK` of 0, and data goes through loopback sockets.
    pub fn share_gpu(self, share_gpu: bool) -> Self {
        Self { share_gpu, ..self }
    }

    /// Lets the other ranks run on after one has failed.
    pub fn keep_going(self, keep_going: bool) -> Self {
        Self { keep_going, ..self }
    }

    /// Whether output passes through this process, which keeps lines whole; it does by default.
    /// Otherwise ranks write to the terminal themselves, as a progress bar needs.
    pub fn relay_output(self, relay_output: bool) -> Self {
        Self { relay_output, ..self }
    }

    /// Forwards SIGINT and SIGTERM to the ranks. These signals then stop ending this process, even
    /// after the job is over.
    pub fn forward_signals(self, forward_signals: bool) -> Self {
        Self { forward_signals, ..self }
    }

    /// Ends the job if it runs for longer than `limit`.
    pub fn time_limit(self, limit: Duration) -> Self {
        Self { time_limit: Some(limit), ..self }
    }

    /// Runs the job to its end. An error means that the job could not be started.
    pub fn run(&self) -> Result<Outcome> {
        if !(1..=MAX_RANKS).contains(&self.ranks) {
            let message =
                format!("a job on one machine has 1 to {MAX_RANKS} ranks, not {}", self.ranks);
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        // The server binds its port before any rank starts, so no other program can take the port.
        let server = TcpServer::bind_private()?;
        let store = TcpStore::connect(server.address(), STORE_TIMEOUT)?;
        let supervisor = Supervisor::new(store, self.forward_signals)?;
        // Locals drop in reverse order, so the ranks are killed before the relays read their last output.
        let mut relays = OutputRelays::default();
        let mut processes = RankProcesses::new()?;
        for rank in 0..self.ranks {
            let child = processes.spawn(self.command(rank, server.address().port()))?;
            relays.add(child)?;
            supervisor.watch(rank, child)?;
        }
        Ok(supervisor.wait(&mut processes, self.keep_going, self.time_limit))
    }

    fn command(&self, rank: usize, port: u16) -> Command {
        let mut command = Command::new(&self.program);
        let local_rank = if self.share_gpu { 0 } else { rank };
        let local_size = if self.share_gpu { 1 } else { self.ranks };
        command
            .args(&self.args)
            .envs(self.variables.iter().cloned())
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", self.ranks.to_string())
            .env("LOCAL_RANK", local_rank.to_string())
            .env("LOCAL_WORLD_SIZE", local_size.to_string())
            .env("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string())
            .env("MASTER_PORT", port.to_string())
            // This is how torchrun says that the launcher hosts the store, so PyTorch ranks obey it too.
            .env("TORCHELASTIC_USE_AGENT_STORE", "True")
            // An inherited run id would make the ranks believe that torchrun started them.
            .env_remove("TORCHELASTIC_RUN_ID");
        if self.share_gpu {
            command
                .env("NCCL_HOSTID", format!("rankwise-{port}-{rank}"))
                .env("NCCL_SOCKET_IFNAME", "lo")
                .env("NCCL_IB_DISABLE", "1");
        }
        // Only rank 0 gets stdin, and only if it is no terminal. The ranks are not in the terminal's
        // foreground process group, so a read from it would stop them with SIGTTIN.
        if rank > 0 || std::io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if self.relay_output {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, ranks: usize) -> Job {
        Job::new("/bin/sh", ["-c", script], ranks)
    }

    #[test]
    fn a_failure_stops_the_other_ranks() {
        let outcome = shell("[ $RANK = 1 ] && exit 7; exec sleep 100", 3).run().unwrap();
        assert_eq!(outcome.to_string(), "rank 1 failed first (exit status: 7); stopped ranks 0,2");
    }

    #[test]
    fn the_time_limit_stops_a_job_that_has_not_failed() {
        let job = shell("exec sleep 100", 2).time_limit(Duration::from_millis(100));
        assert_eq!(job.run().unwrap().to_string(), "the job ran out of time");
    }
}
