//! Runs shell commands as a user would, with a deadline.

use std::path::Path;

use rankwise_launch::Job;
use rankwise_tests::DEADLINE;

const IS_RANK: &str = "RANKWISE_TEST_IS_RANK";

/// A short `train` that prints a checksum of its weights.
pub const TRAIN: &str = r#""$BIN/examples/train" --steps 40 "$REPO/LICENSE-MIT""#;
/// The command that runs the current test again, as a rank.
pub const THIS_TEST: &str =
    r#"env RANKWISE_TEST_IS_RANK=1 "$PROGRAM" --exact "$TEST" --ignored --nocapture"#;
pub const WITH_SLURM: &str = r#""$REPO/tests/cluster/with-slurm""#;
pub const TORCHRUN: &str = r#""$TOOLS/torch/bin/torchrun" --no-python --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"#;

pub struct Mpi {
    pub name: &'static str,
    /// The flags of `mpirun` for a job on this machine.
    local_flags: &'static str,
    /// Its flags for a job under `scripts/two-machines`.
    two_machine_flags: &'static str,
}

pub const OPEN_MPI: Mpi = Mpi {
    name: "openmpi",
    local_flags: "--allow-run-as-root --bind-to none --oversubscribe --mca pml ob1 --mca btl self,sm",
    two_machine_flags: "--allow-run-as-root --bind-to none --prtemca plm_ssh_agent $SSH --host a,b \
             --mca pml ob1 --mca btl self,tcp",
};
pub const MPICH: Mpi = Mpi {
    name: "mpich",
    local_flags: "-launcher fork -hosts 127.0.0.1 -iface lo",
    two_machine_flags: "-launcher ssh -launcher-exec $SSH -localhost a -hosts a,b \
             -genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER tcp",
};

impl Mpi {
    pub fn run(&self) -> String {
        format!(r#""$TOOLS/{}/bin/mpirun" {}"#, self.name, self.local_flags)
    }

    pub fn run_across(&self) -> String {
        format!(r#""$TOOLS/{}/bin/mpirun" {}"#, self.name, self.two_machine_flags)
    }

    /// The environment variables that select this MPI's plugin.
    pub fn backend(&self) -> String {
        format!(r#"RANKWISE_BACKEND=mpi RANKWISE_PLUGIN_PATH="$TOOLS/{}/plugin""#, self.name)
    }
}

/// Whether this process is a copy that [`THIS_TEST`] has started.
pub fn is_rank() -> bool {
    std::env::var_os(IS_RANK).is_some()
}

pub struct Output {
    pub is_success: bool,
    /// Standard output and standard error, interleaved.
    pub text: String,
}

impl Output {
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.is_success, "{}", self.text);
        self
    }

    #[track_caller]
    pub fn assert_count(&self, part: &str, count: usize) -> &Self {
        assert_eq!(self.text.matches(part).count(), count, "{part:?} in:\n{}", self.text);
        self
    }

    /// What follows `key=` on its line.
    #[track_caller]
    pub fn value(&self, key: &str) -> &str {
        let found = self.text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        found.unwrap_or_else(|| panic!("no {key} in:\n{}", self.text))
    }
}

/// Runs `script` in a new folder, under `wrapper` if that is not empty.
///
/// It is itself rank 0 of 1 under `rankwise run`, so every launcher in it is an inner one.
pub fn run_in(wrapper: &str, script: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let program = std::env::current_exe().unwrap();
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let outer = format!(r#"cd "$FOLDER" && {wrapper} bash -ec "$SCRIPT" > output 2>&1"#);
    let job = Job::new("/bin/sh", ["-c", &outer], 1)
        .env("SCRIPT", script)
        .env("FOLDER", folder.path())
        .env("REPO", repository)
        .env("TOOLS", repository.join("target/tools"))
        .env("BIN", program.parent().unwrap().parent().unwrap())
        .env("PROGRAM", &program)
        .env("TEST", std::thread::current().name().unwrap());
    let outcome = job.time_limit(DEADLINE).run().unwrap();
    let text = std::fs::read_to_string(folder.path().join("output")).unwrap();
    assert!(!outcome.to_string().contains("out of time"), "{script}\n{text}");
    Output { is_success: outcome.is_success(), text: format!("{text}\n") }
}

pub fn run(script: &str) -> Output {
    run_in("", script)
}

/// Checks that `output` has the weights and the loss that [`TRAIN`] gives at two ranks, under
/// rankwise's own launcher on `shm`.
#[track_caller]
pub fn assert_trained(output: &Output) {
    let reference = run(&format!("{TRAIN} --ranks 2")).succeeded();
    for key in ["weights", "loss"] {
        assert_eq!(output.value(key), reference.value(key));
    }
}
