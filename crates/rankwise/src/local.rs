//! Ranks as threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rankwise_backend::{Error, ErrorKind, Result};
use rankwise_store::MemoryStore;

use crate::config::limits::MAX_LOCAL_RANKS;
use crate::group::ProcessGroup;
use crate::memory::Device;
use crate::util::error::{as_seen_by_peers, invalid_argument};

/// Runs `body` on `size` ranks that are threads of this process, and returns their results in rank
/// order. `device` picks each rank's device, and `RANKWISE_BACKEND` may select the backend.
///
/// If a rank fails or panics, the other ranks' groups are aborted, and its error or panic is passed
/// on. So is a failure of a group that `body` never got to see.
///
/// ```
/// use rankwise::{Device, ReduceOp};
///
/// let sums = rankwise::local(4, |_| Ok(Device::host()), |group| {
///     let mut value = [group.rank() as i32];
///     group.all_reduce(&mut value, ReduceOp::Sum)?;
///     Ok(value[0])
/// })?;
/// assert_eq!(sums, [6; 4]);
/// # Ok::<(), rankwise::Error>(())
/// ```
pub fn local<R: Send>(
    size: usize,
    mut device: impl FnMut(usize) -> Result<Device>,
    body: impl Fn(ProcessGroup) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let devices = pick_devices(size, &mut device)?;
    let results: Vec<_> = (0..size).map(|_| Mutex::new(None)).collect();
    run_ranks(devices, &|group| {
        let rank = group.rank();
        let result = body(group)?;
        *results[rank].lock() = Some(result);
        Ok(())
    })?;
    Ok(results.into_iter().filter_map(Mutex::into_inner).collect())
}

type Body<'a> = &'a (dyn Fn(ProcessGroup) -> Result<()> + Sync);

fn pick_devices(
    size: usize,
    device: &mut dyn FnMut(usize) -> Result<Device>,
) -> Result<Vec<Device>> {
    if !(1..=MAX_LOCAL_RANKS).contains(&size) {
        return Err(invalid_argument(format!(
            "local runs 1 to {MAX_LOCAL_RANKS} ranks, not {size}"
        )));
    }
    (0..size).map(device).collect()
}

fn run_ranks(devices: Vec<Device>, body: Body<'_>) -> Result<()> {
    let job = LocalJob {
        size: devices.len(),
        store: Arc::default(),
        groups: Mutex::default(),
        errors: Mutex::default(),
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rank, device) in devices.into_iter().enumerate() {
            let job = &job;
            let builder = std::thread::Builder::new().name(format!("rank {rank}"));
            match builder.spawn_scoped(scope, move || job.run_rank(rank, device, body)) {
                Ok(thread) => threads.push(thread),
                Err(cause) => {
                    job.fail(rank, Error::system("start a thread", cause));
                    break;
                }
            }
        }
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    for outcome in outcomes {
        if let Err(panic) = outcome {
            resume_unwind(panic);
        }
    }

    // A rank can notice that another has gone before that one has returned its reason.
    let is_symptom =
        |error: &Error| matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted);
    match job.errors.into_inner().into_iter().min_by_key(is_symptom) {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

struct LocalJob {
    size: usize,
    store: Arc<MemoryStore>,
    groups: Mutex<Vec<ProcessGroup>>,
    /// In the order in which they came.
    errors: Mutex<Vec<Error>>,
}

impl LocalJob {
    /// The main function of a rank's thread.
    fn run_rank(&self, rank: usize, device: Device, body: Body<'_>) {
        match catch_unwind(AssertUnwindSafe(|| self.join_and_run(rank, device, body))) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.fail(rank, error),
            Err(panic) => {
                self.fail(rank, Error::new(ErrorKind::Aborted, "it panicked"));
                resume_unwind(panic);
            }
        }
    }

    fn join_and_run(&self, rank: usize, device: Device, body: Body<'_>) -> Result<()> {
        let builder = ProcessGroup::builder(device).rank(rank, self.size, self.store.clone());
        let group = builder.build_unless(&|| self.check_no_rank_failed())?;
        self.groups.lock().push(group.clone());
        // A rank that failed just before the push has not aborted this group.
        self.check_no_rank_failed()?;
        body(group.clone())?;
        // A body that got the group's failure from a call, and still succeeded, has dealt with it.
        if !group.handle.comm.state.has_returned_failure.load(Ordering::Relaxed) {
            group.destroy()?;
        }
        Ok(())
    }

    fn check_no_rank_failed(&self) -> Result<()> {
        match self.errors.lock().first() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Notes the error of `rank`, and aborts every rank's group.
    fn fail(&self, rank: usize, error: Error) {
        let message = format!("rank {rank} failed: {}", error.message());
        let cause = Error::new(ErrorKind::Aborted, message).with_ranks(error.ranks().to_vec());
        let cause = as_seen_by_peers(cause, rank);
        self.errors.lock().push(error);
        for group in self.groups.lock().iter() {
            group.handle.fail(&cause);
        }
    }
}
