//! A job's options, and the environment that each of its ranks gets.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::__private::NEWCOMER_VARIABLE;
use rankwise_store::{TcpServer, TcpStore};

use crate::events::Events;
use crate::outcome::Outcome;
use crate::output::{OutputOptions, OutputRelays};
use crate::processes::RankProcesses;
use crate::running_job::{EndRules, RunningJob};
use crate::timeouts::{DEFAULT_GRACE, STORE_TIMEOUT};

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
    forward_signals: bool,
    output: OutputOptions,
    end_rules: EndRules,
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
            forward_signals: false,
            output: OutputOptions { relay: true, tag: false, log_dir: None, stdout: None },
            end_rules: EndRules {
                keep_going: false,
                max_respawns: 0,
                time_limit: None,
                grace: DEFAULT_GRACE,
            },
        }
    }

    /// A job that runs `ranks` copies of the current program, and forwards Ctrl-C to them.
    ///
    /// Each copy gets `flag` before this process's own arguments, so that it knows that it is a rank.
    /// [`run_as_ranks`](crate::run_as_ranks) needs no such flag.
    pub fn of_this_program(flag: &str, ranks: usize) -> Result<Self> {
        let args = [flag.into()].into_iter().chain(std::env::args_os().skip(1));
        Self::of_this_program_with(args, ranks)
    }

    pub(crate) fn of_this_program_with(
        args: impl Iterator<Item = OsString>,
        ranks: usize,
    ) -> Result<Self> {
        let program =
            std::env::current_exe().map_err(|cause| Error::system("find this program", cause))?;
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
    pub fn keep_going(mut self, keep_going: bool) -> Self {
        self.end_rules.keep_going = keep_going;
        self
    }

    /// Starts a rank that has failed again, as a newcomer, up to `limit` times in all. A limit above 0 implies
    /// [`keep_going`](Self::keep_going). A failure no longer counts once the job has taken that rank back.
    pub fn respawn(mut self, limit: usize) -> Self {
        self.end_rules.max_respawns = limit;
        self
    }

    /// Whether output passes through this process, which keeps lines whole; it does by default.
    /// Otherwise the ranks write to its stdout and stderr themselves, unless tags or logs are asked for.
    pub fn relay_output(mut self, relay_output: bool) -> Self {
        self.output.relay = relay_output;
        self
    }

    /// Relays the ranks' stdout to `file`. It is for the `rankwise` program, and no part of the API.
    #[doc(hidden)]
    pub fn relay_stdout_to(mut self, file: Arc<File>) -> Self {
        self.output.stdout = Some(file);
        self
    }

    /// Puts `[rank N] ` before each line of output.
    pub fn tag_output(mut self, tag_output: bool) -> Self {
        self.output.tag = tag_output;
        self
    }

    /// Also appends each rank's stdout and stderr to `rank-N.log` in `folder`, which is made if need be.
    pub fn log_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.output.log_dir = Some(folder.into());
        self
    }

    /// Forwards signals to the ranks, stops and continues them with this process, and lets rank 0 read a
    /// terminal. SIGINT and SIGTERM then stop ending this process, even after the job is over. So
    /// install any handler of your own before the first job, since other signals keep the action that they
    /// had then.
    pub fn forward_signals(self, forward_signals: bool) -> Self {
        Self { forward_signals, ..self }
    }

    /// Ends the job if it runs for longer than `limit`.
    pub fn time_limit(mut self, limit: Duration) -> Self {
        self.end_rules.time_limit = Some(limit);
        self
    }

    /// How long the ranks get between the signal that tells them to end and SIGKILL; 30 s by default.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.end_rules.grace = grace;
        self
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
        let events = Events::new(self.forward_signals)?;
        let mut relays = OutputRelays::new(&self.output, self.ranks)?;
        let mut processes = RankProcesses::new(self.forward_signals)?;
        let command_of = |rank| self.command(rank, server.address().port());
        for rank in 0..self.ranks {
            let mut command = command_of(rank);
            relays.connect(rank, &mut command)?;
            events.watch(rank, processes.spawn(rank, command)?)?;
        }
        let keep_going = self.end_rules.keep_going || self.end_rules.max_respawns > 0;
        let rules = EndRules { keep_going, ..self.end_rules };
        Ok(RunningJob::new(store, processes, relays, rules, &events, &command_of).wait())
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
            .env_remove("TORCHELASTIC_RUN_ID")
            .env_remove(NEWCOMER_VARIABLE);
        if self.share_gpu {
            command
                .env("NCCL_HOSTID", format!("rankwise-{port}-{rank}"))
                .env("NCCL_SOCKET_IFNAME", "lo")
                .env("NCCL_IB_DISABLE", "1");
        }
        // A read from a terminal stops the ranks, unless the launcher catches that signal and lends it.
        if rank > 0 || (std::io::stdin().is_terminal() && !self.forward_signals) {
            command.stdin(Stdio::null());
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
