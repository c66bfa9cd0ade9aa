//! The rank's side: starts the child, answers its requests, and makes sure that it ends.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise::{Error, Result, Store};
use serde::Serialize;
use serde_json::{Value, json};

use super::protocol::{Connection, Reply, Request};
use crate::timeouts::CHILD_EXIT_POLL_INTERVAL;

/// The prefixes of the variables through which an MPI finds its launcher. A child that had them could
/// join in the place of its rank, and its death would then end the whole job.
const MPI_LAUNCHER_PREFIXES: [&str; 4] = ["OMPI_", "PMI_", "PMIX_", "PALS_"];

/// A program that calls `run_child`, and its arguments.
#[derive(Clone, Debug)]
pub struct ChildCommand {
    pub program: PathBuf,
    pub args: Vec<OsString>,
}

/// Dropping this kills and reaps the process, also if it is stopped. The kernel kills it too when the
/// thread that has started it ends.
#[derive(Debug)]
pub struct ChildProcess(Child);

impl ChildProcess {
    pub fn start(
        command: &ChildCommand,
        plan: &impl Serialize,
        store: Arc<dyn Store>,
    ) -> Result<Self> {
        Self::spawn(command, plan, store)
            .map_err(|cause| Error::system(format_args!("start {:?}", command.program), cause))
    }

    fn spawn(
        ChildCommand { program, args }: &ChildCommand,
        plan: &impl Serialize,
        store: Arc<dyn Store>,
    ) -> io::Result<Self> {
        let plan = serde_json::to_value(plan)?;
        let (own_end, childs_end) = UnixStream::pair()?;
        let mut command = Command::new(program);
        // The rank's stdout is for the results, and the child has none to print.
        command.args(args).stdin(OwnedFd::from(childs_end)).stdout(io::stderr());
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if MPI_LAUNCHER_PREFIXES.iter().any(|prefix| text.starts_with(prefix)) {
                command.env_remove(&name);
            }
        }
        let child = Self(command.spawn()?);
        rankwise_util::thread::spawn("check", move || serve(own_end, &plan, &*store))?;
        Ok(child)
    }

    /// How the process has ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok()?
    }

    /// Waits until the process has ended, for up to `timeout`.
    pub fn wait_for_exit(&mut self, timeout: Duration) {
        let start = Instant::now();
        while self.exit_status().is_none() && start.elapsed() < timeout {
            std::thread::sleep(CHILD_EXIT_POLL_INTERVAL);
        }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        // Neither call signals or waits for a process that has been reaped.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Answers requests until the child has ended.
fn serve(socket: UnixStream, plan: &Value, store: &dyn Store) {
    let mut connection = Connection::new(socket);
    while let Ok(request) = connection.receive() {
        let reply: Reply<Value> =
            answer(request, plan, store).map_err(|error| error.message().into());
        if connection.send(&reply).is_err() {
            return;
        }
    }
}

fn answer(request: Request, plan: &Value, store: &dyn Store) -> Result<Value> {
    Ok(match request {
        Request::Plan => plan.clone(),
        Request::Set { key, value } => json!(store.set(&key, &value)?),
        Request::Get { key } => json!(store.get(&key)?),
        Request::Add { key, amount } => json!(store.add(&key, amount)?),
        Request::CompareSet { key, expected, desired } => {
            json!(store.compare_set(&key, &expected, &desired)?)
        }
        Request::Delete { key } => json!(store.delete(&key)?),
        Request::LocalAddress => json!(store.local_address()),
    })
}
