//! What the fault tests share: a job on each backend, and the helpers that its ranks call.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rankwise::{
    AnyBackend, Builder, CommBackend, Device, Element, Env, Error, ErrorKind, ProcessGroup,
    ReduceOp, Result,
};
use rankwise_tests::{Ranks, assert_error, job_folder, plugin};
pub use rankwise_tests::{
    announce as set_flag, await_news as wait_for_flag, buffer, capture_logs, signal, wait_until,
};
use rustix::process::Signal;

/// Makes a test of each function for each backend.
macro_rules! on_every_backend {
    ($($name:ident)*) => {$(
        mod $name {
            #[test]
            fn on_shm() {
                super::$name(crate::harness::shm);
            }
            #[test]
            fn on_tcp() {
                super::$name(crate::harness::tcp);
            }
            crate::harness::device_tests!($name);
        }
    )*};
}
pub(crate) use on_every_backend;

/// The same, for the backends that work on a device.
macro_rules! on_every_device_backend {
    ($($name:ident)*) => {$(
        mod $name {
            crate::harness::device_tests!($name);
        }
    )*};
}
pub(crate) use on_every_device_backend;

macro_rules! device_tests {
    ($name:ident) => {
        #[test]
        fn on_a_simulated_accelerator() {
            super::$name(crate::harness::simulated);
        }
        #[test]
        fn on_cuda_ipc_over_a_stand_in() {
            super::$name(|size| crate::harness::cuda_ipc(size).on_the_stand_in_driver());
        }
        #[test]
        #[ignore = "needs a GPU"]
        fn on_cuda_ipc() {
            super::$name(crate::harness::cuda_ipc);
        }
        #[test]
        #[ignore = "needs a GPU"]
        fn on_nccl() {
            super::$name(crate::harness::nccl);
        }
    };
}
pub(crate) use device_tests;

/// Describes a job of the given size on one backend.
pub type MakeRanks = fn(usize) -> Ranks;

pub fn shm(size: usize) -> Ranks {
    Ranks::processes(&[size]).env("RANKWISE_BACKEND", "shm")
}

pub fn tcp(size: usize) -> Ranks {
    shm(size).env("RANKWISE_BACKEND", "tcp")
}

pub fn simulated(size: usize) -> Ranks {
    shm(size).env("RANKWISE_BACKEND", &plugin("sim-accelerator"))
}

pub fn nccl(size: usize) -> Ranks {
    Ranks::sharing_a_gpu(&[size]).env("RANKWISE_BACKEND", "nccl")
}

pub fn cuda_ipc(size: usize) -> Ranks {
    shm(size).env("RANKWISE_BACKEND", &plugin("cuda-ipc"))
}

/// A job on the `faulty` plugin with that bug, or with none if `bug` is empty.
pub fn faulty(size: usize, bug: &str) -> Ranks {
    shm(size).env("RANKWISE_BACKEND", format!("{}:{bug}", plugin("faulty")).trim_end_matches(':'))
}

/// A builder for this rank, on the device of the job's backend.
pub fn builder() -> Builder {
    let backend = AnyBackend::open(None).unwrap();
    ProcessGroup::builder(Device::for_backend(&backend, 0).unwrap()).env(Env::read().unwrap())
}

/// Builds the world group, and returns once every rank has completed one all-reduce on it.
pub fn world() -> ProcessGroup {
    let group = builder().build().unwrap();
    assert_eq!(sum(&group, 1), Ok(group.size() as i32));
    file_barrier("start");
    group
}

/// All-reduces one value, and waits for the result.
#[track_caller]
pub fn sum<T: Element>(group: &ProcessGroup, value: T) -> Result<T> {
    let mut buffer = buffer(group, &[value]);
    group.all_reduce(&mut buffer, ReduceOp::Sum)?;
    group.synchronize()?;
    Ok(buffer.to_vec()?[0])
}

pub fn rank() -> usize {
    Env::read().unwrap().rank()
}

pub fn job_file(name: &str) -> PathBuf {
    job_folder().unwrap().join(name)
}

pub fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// A barrier across the job that uses files, so it works without a group. Use each `name` once.
pub fn file_barrier(name: &str) {
    set_flag(name);
    wait_for_flag(name, 0..Env::read().unwrap().size());
}

fn unix_seconds() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Records that the fault happens now, for [`record_detection_time`].
pub fn mark_fault() {
    std::fs::write(job_file("fault"), unix_seconds().to_string()).unwrap();
}

pub fn mark_fault_and_raise(signal: Signal) {
    mark_fault();
    rankwise_tests::raise(signal);
}

/// Kills this rank from another thread after a delay, while the caller goes on.
pub fn kill_self_after_ms(milliseconds: u64) {
    std::thread::spawn(move || {
        sleep_ms(milliseconds);
        mark_fault_and_raise(Signal::KILL);
    });
}

/// Repeats `step` until it fails, and returns that failure.
pub fn repeat_until_error(mut step: impl FnMut() -> Result<()>) -> Result<()> {
    loop {
        step()?;
    }
}

/// Adds the time since the fault to the file in `RANKWISE_TEST_TIMES`, for `just bench-faults`.
pub fn record_detection_time() {
    let Some(path) = std::env::var_os("RANKWISE_TEST_TIMES") else { return };
    let marked = std::fs::read_to_string(job_file("fault")).unwrap_or_default();
    let Ok(fault_time) = marked.parse::<f64>() else { return };
    let elapsed = unix_seconds() - fault_time;
    let line = format!("{elapsed:.3} {}\n", std::thread::current().name().unwrap());
    let mut file = std::fs::File::options().create(true).append(true).open(path).unwrap();
    file.write_all(line.as_bytes()).unwrap();
}

/// Checks an error's kind, the ranks that it blames and parts of its text.
#[track_caller]
pub fn assert_blames<T>(
    result: Result<T>,
    kind: ErrorKind,
    ranks: &[usize],
    texts: &[&str],
) -> Error {
    record_detection_time();
    let error = assert_error(result, kind, "");
    let has_texts = texts.iter().all(|text| error.message().contains(text));
    assert!(error.ranks() == ranks && has_texts, "expected {ranks:?} and {texts:?}: {error}");
    error
}
