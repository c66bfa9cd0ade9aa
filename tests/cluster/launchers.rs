//! An unchanged program under each launcher.

use std::time::Duration;

use rankwise::{Device, Env, ProcessGroup, ReduceOp};
use rankwise_tests::DEADLINE;

use crate::shell::*;

struct Launcher {
    /// What rankwise's log calls it.
    name: &'static str,
    /// The script that it must run under, or nothing.
    wrapper: &'static str,
    /// The command that starts two ranks.
    command: String,
}

fn launchers() -> [Launcher; 5] {
    let without_address = "env -u MASTER_ADDR -u MASTER_PORT";
    [
        Launcher {
            name: "torchrun",
            wrapper: "",
            command: format!("{TORCHRUN} --nproc-per-node 2"),
        },
        Launcher { name: "Open MPI's mpirun", wrapper: "", command: OPEN_MPI.run() + " -n 2" },
        Launcher { name: "MPICH's mpirun", wrapper: "", command: MPICH.run() + " -n 2" },
        Launcher { name: "srun", wrapper: WITH_SLURM, command: "srun --nodes 1 --ntasks 2".into() },
        Launcher {
            name: "srun",
            wrapper: WITH_SLURM,
            command: format!("{without_address} srun --nodes 2 --ntasks 2"),
        },
    ]
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn train_runs_under_each_launcher() {
    for Launcher { name, wrapper, command } in launchers() {
        let output = run_in(wrapper, &format!("RANKWISE_LOG=info {command} {TRAIN}")).succeeded();
        assert_trained(output.assert_count(&format!("of 2, from {name}"), 2));
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_batch_script_is_one_rank_and_its_srun_is_all() {
    let script = format!(
        "sbatch --wait --nodes 2 --ntasks 2 --output log <<'END'\n#!/bin/sh\n\
         unset RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR MASTER_PORT\n{TRAIN}\nsrun {TRAIN}\nEND\ncat log"
    );
    let output = run_in(WITH_SLURM, &script).succeeded();
    output.assert_count("on each of 1 ranks", 1).assert_count("on each of 2 ranks", 1);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn the_launcher_runs_as_the_first_process_of_a_container_without_a_shell() {
    let script = r#"unshare --pid --fork --mount-proc bash -ec \
        'mount --bind /dev/null "$(readlink -f /bin/sh)"; exec "$BIN/rankwise" run -n 2 "$BIN/rankwise" bench barrier'"#;
    run(script).succeeded();
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn ranks_of_one_user_can_be_in_separate_pid_namespaces() {
    let launcher = r#""$BIN/rankwise" run --ranks 2 -- unshare --pid --fork --mount-proc"#;
    assert_trained(&run(&format!("{launcher} {TRAIN}")).succeeded());
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn two_jobs_at_once_never_join_each_other() {
    if is_rank() {
        let env = Env::read().unwrap();
        let job = std::env::var("JOB").unwrap();
        // Each job's rank 1 looks for a store while only the other job's could be there.
        std::fs::write(format!("started {job} {}", env.rank()), "").unwrap();
        while env.rank() == 0 && ["a", "b"].iter().any(|job| !exists(&format!("started {job} 1"))) {
            std::thread::sleep(Duration::from_millis(50));
        }
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        std::fs::write(format!("joined {job}"), "").unwrap();
        while !exists("joined a") || !exists("joined b") {
            std::thread::sleep(Duration::from_millis(50));
        }
        let mut jobs = [0_u8; 2];
        group.all_gather(job.as_bytes(), &mut jobs).unwrap();
        println!("gathered {}", String::from_utf8_lossy(&jobs));
        return;
    }
    for Launcher { wrapper, command, .. } in launchers() {
        let script = format!(
            "JOB=a {command} sh -c '{THIS_TEST}; :' & JOB=b {command} {THIS_TEST}; wait $!"
        );
        let output = run_in(wrapper, &script).succeeded();
        output.assert_count("gathered aa", 2).assert_count("gathered bb", 2);
    }
}

fn exists(file: &str) -> bool {
    std::path::Path::new(file).exists()
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn the_inner_of_two_nested_launchers_is_used() {
    let torchrun = format!("{TORCHRUN} --nproc-per-node");
    let mpirun = MPICH.run() + " -n";
    for (outer, inner, name) in [
        ("srun --nodes 1 --ntasks", &*torchrun, "torchrun"),
        ("srun --nodes 1 --ntasks", &mpirun, "MPICH's mpirun"),
        (&mpirun, "srun --nodes 1 --ntasks", "srun"),
    ] {
        let script = format!("RANKWISE_LOG=info {outer} 1 {inner} 2 {TRAIN}");
        run_in(WITH_SLURM, &script).succeeded().assert_count(&format!("of 2, from {name}"), 2);
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn after_a_restart_torchruns_old_keys_are_not_seen() {
    if is_rank() {
        let env = Env::read().unwrap();
        let attempt = std::env::var("TORCHELASTIC_RESTART_COUNT").unwrap();
        let store = env.store(DEADLINE).unwrap();
        assert_eq!(
            store.compare_set("first", b"", attempt.as_bytes()).unwrap(),
            attempt.as_bytes()
        );
        // The first attempt leaves half a rendezvous behind, and the second a whole group.
        if attempt == "0" && env.rank() == 0 {
            std::thread::sleep(Duration::from_millis(500));
            rankwise_tests::raise(rustix::process::Signal::KILL);
        }
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        let mut sum = [1];
        if attempt == "1" {
            rankwise_tests::raise(rustix::process::Signal::KILL);
        }
        group.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
        println!("attempt {attempt} has {sum:?}");
        return;
    }
    let script = format!("{TORCHRUN} --nproc-per-node 2 --max-restarts 2 {THIS_TEST}");
    run(&script).succeeded().assert_count("attempt 2 has [2]", 2);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn the_store_of_rankwise_run_admits_no_other_user() {
    // These bytes are the store protocol's handshake, and a ping whose four bytes the server echoes.
    let ping = r#"bash -c 'exec 3<>/dev/tcp/$MASTER_ADDR/$MASTER_PORT; printf "\0\xce\xf7\x85\x3c\x0dpong" >&3; echo "$UID got <$(head -c 4 <&3)>"'"#;
    let output = run(&format!("{ping}; setpriv --reuid 65534 {ping}"));
    output.assert_count("0 got <pong>", 1).assert_count("65534 got <>", 1);
}
