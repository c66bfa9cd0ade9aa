//! `log`: a layer that writes each call and its time to stderr. Select it as `log:shm` or `log:nccl`.
//!
//! On a device a launch only queues the work, so the time there is the host's.

use std::io::Write;
use std::time::{Duration, Instant};

use rankwise_backend::{
    AnyBackend, BackendInfo, CommBackend, Error, ErrorKind, Init, Launch, Layer, LayerComm,
    Layered, Op, Result,
};

rankwise_backend::export_backend!(Layered<Log>);

/// Calls that take fewer microseconds than this hint says are left out.
const MIN_TIME_HINT: &str = "log_min_us";

struct Log;

struct GroupLog {
    /// Says which rank and group a line is from.
    prefix: String,
    min_time: Duration,
}

// SAFETY: it only adds a hint, and passes each launch on unchanged.
unsafe impl Layer for Log {
    const NAME: &str = "log";
    type State = GroupLog;

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn info(&self, inner: BackendInfo) -> BackendInfo {
        inner.with_hints([MIN_TIME_HINT])
    }

    fn new_state(&self, init: &Init<'_>) -> Result<GroupLog> {
        let mut min_time = Duration::ZERO;
        if let Some(text) = init.hint(MIN_TIME_HINT) {
            let message = format!("the hint {MIN_TIME_HINT} is {text:?}; give a whole number");
            let micros = text.parse().map_err(|_| Error::new(ErrorKind::InvalidConfig, message))?;
            min_time = Duration::from_micros(micros);
        }
        Ok(GroupLog {
            prefix: format!("rank {} in {:?}", init.members[init.rank], init.name),
            min_time,
        })
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<GroupLog>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let start = Instant::now();
        // SAFETY: the launch is passed on unchanged.
        let result = unsafe { inner.launch(&comm.inner, launch) };
        let time = start.elapsed();
        if time >= comm.state.min_time {
            let outcome = if result.is_ok() { "took" } else { "failed after" };
            let call = describe(launch.op);
            let line =
                format!("{}: {call} {} {outcome} {time:?}\n", comm.state.prefix, launch.site);
            // One write keeps the ranks' lines apart. A closed stderr is no reason to fail the call.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
        result
    }
}

fn describe(op: &Op<'_>) -> String {
    let input = op.input();
    match op {
        Op::Transfers(transfers) => format!("{} transfers", transfers.len()),
        Op::Coalesced(calls) => format!("{} coalesced calls", calls.len()),
        Op::Extension { call, .. } => call.to_string(),
        _ if input.is_empty() => op.kind().to_string(),
        _ => format!("{} {}[{}]", op.kind(), input.dtype(), input.len()),
    }
}
