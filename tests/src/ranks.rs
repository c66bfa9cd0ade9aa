//! Runs a test's ranks as processes.
//!
//! The test starts copies of its own program, each of which runs only that test. So the test function
//! runs once as the launcher and once in each rank, and [`Ranks::run`] tells the two cases apart.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rankwise_launch::Job;
use rustix::process::{Pid, Signal, kill_process};

use crate::cuda_stand_in;
use crate::timeouts::DEADLINE;

const FOLDER_VARIABLE: &str = "RANKWISE_TEST_FOLDER";

/// The folder that the ranks of this job share, or `None` if this process is not a rank.
pub fn job_folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER_VARIABLE).map(Into::into)
}

/// Whether NCCL ranks that share a GPU count as one machine, which needs NCCL 2.30 or newer.
pub fn uses_nccls_own_transport() -> bool {
    std::env::var("NCCL_MULTI_RANK_GPU_ENABLE").is_ok_and(|value| value == "1")
}

/// The file in which a rank writes its process id when it starts.
fn pid_file(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("process {rank}"))
}

/// The file that a rank creates once the test's body has returned.
fn finished_file(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("finished {rank}"))
}

/// Signals this rank. The calling thread gets no further before that takes effect.
pub fn raise(signal: Signal) {
    // SAFETY: `raise` takes no pointer, and can be unsound only through a signal handler. Tests
    // raise only SIGKILL and SIGSTOP, which cannot have one.
    unsafe { libc::raise(signal.as_raw()) };
}

/// Signals another rank of this job, if it is still there.
pub fn signal(rank: usize, signal: Signal) {
    let id = std::fs::read_to_string(pid_file(&job_folder().unwrap(), rank)).unwrap();
    let _ = kill_process(Pid::from_raw(id.parse().unwrap()).unwrap(), signal);
}

/// Stops all `size` ranks of this job, as Ctrl-Z does, and continues them after `duration`.
pub fn stop_job_for(size: usize, duration: Duration) {
    let folder = job_folder().unwrap();
    let id_of = |rank| std::fs::read_to_string(pid_file(&folder, rank)).unwrap();
    let ids = Vec::from_iter((0..size).map(id_of)).join(" ");
    let script = format!("kill -STOP {ids}; sleep {}; kill -CONT {ids}", duration.as_secs_f64());
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

/// Runs a test's body in processes, which are copies of the test program that run only that test.
#[derive(Debug, Default)]
#[must_use]
pub struct Ranks {
    sizes: Vec<usize>,
    share_gpu: bool,
    is_store_in_rank_zero: bool,
    lost_ranks: Vec<usize>,
    max_respawns: usize,
    variables: Vec<(String, String)>,
}

impl Ranks {
    /// One job of each of these sizes.
    pub fn processes(sizes: &[usize]) -> Self {
        Self { sizes: sizes.to_vec(), ..Self::default() }
    }

    /// One job of each of these sizes, whose ranks can all use NCCL on one GPU.
    pub fn sharing_a_gpu(sizes: &[usize]) -> Self {
        Self { share_gpu: true, ..Self::processes(sizes) }
    }

    /// Sets an environment variable in the ranks.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Makes the ranks load the stand-in for NVIDIA's driver, so that they need no GPU.
    pub fn on_the_stand_in_driver(self) -> Self {
        self.env("LD_LIBRARY_PATH", cuda_stand_in::library_folder().to_str().unwrap())
    }

    /// Makes rank 0 host the store, as it does when the launcher has none.
    pub fn with_the_store_in_rank_zero(self) -> Self {
        Self { is_store_in_rank_zero: true, ..self }
    }

    /// Allows these ranks to die or exit before they finish the body.
    pub fn losing(self, ranks: &[usize]) -> Self {
        Self { lost_ranks: ranks.to_vec(), ..self }
    }

    /// Starts a rank that dies again as a newcomer, up to `limit` times. Its last process must finish the body.
    pub fn respawning(self, limit: usize) -> Self {
        Self { max_respawns: limit, ..self }
    }

    /// In the launcher, runs the jobs and returns their folders. In a rank, runs `body` and returns
    /// no folders.
    pub fn run(self, body: impl FnOnce()) -> Vec<tempfile::TempDir> {
        let Some(folder) = job_folder() else {
            return self.sizes.iter().map(|&size| self.run_job(size)).collect();
        };
        let rank = std::env::var("RANK").unwrap().parse().unwrap();
        std::fs::write(pid_file(&folder, rank), std::process::id().to_string()).unwrap();
        body();
        std::fs::write(finished_file(&folder, rank), "").unwrap();
        Vec::new()
    }

    fn run_job(&self, size: usize) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let program = std::env::current_exe().unwrap().display().to_string();
        // The test harness names each thread after the test that it runs.
        let test = std::thread::current().name().unwrap().to_owned();
        let mut script = String::new();
        if self.is_store_in_rank_zero {
            // The launcher holds its port on 127.0.0.1 only, which keeps that port free on 127.0.0.2.
            script += "unset TORCHELASTIC_USE_AGENT_STORE; MASTER_ADDR=127.0.0.2; ";
        }
        if uses_nccls_own_transport() {
            // Each rank's own host id is what makes NCCL use sockets.
            script += "unset NCCL_HOSTID; ";
        }
        script += r#"exec "$0" --exact "$1" --include-ignored --nocapture >/dev/null"#;

        let mut job = Job::new("/bin/sh", ["-c", &script, &program, &test], size)
            .env(FOLDER_VARIABLE, folder.path())
            .share_gpu(self.share_gpu)
            .keep_going(!self.lost_ranks.is_empty())
            .respawn(self.max_respawns)
            .time_limit(DEADLINE);
        for (name, value) in &self.variables {
            job = job.env(name, value);
        }
        let outcome = job.run().unwrap();

        for rank in 0..size {
            let has_finished = finished_file(folder.path(), rank).exists();
            let has_failed = outcome.failed_ranks().any(|failed| failed == rank);
            if !self.lost_ranks.contains(&rank) {
                assert!(
                    has_finished && !has_failed,
                    "rank {rank} of {size} did not pass: {outcome}; {self:?}"
                );
            }
            let pid = std::fs::read_to_string(pid_file(folder.path(), rank)).unwrap();
            assert!(!Path::new("/proc").join(pid).exists(), "rank {rank} is still there");
        }
        assert!(!outcome.to_string().contains("out of time"), "{outcome}; {self:?}");
        folder
    }
}
