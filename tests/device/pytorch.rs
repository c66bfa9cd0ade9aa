//! A Rust rank among Python's.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use rankwise::ErrorKind::{Backend, InvalidConfig, Timeout, Unsupported};
use rankwise::{Builder, Device, Env, MemoryStore, ProcessGroup, ReduceOp, Store};
use rankwise_tests::{DEADLINE, Ranks, assert_error, job_folder};

use crate::nccl_stand_in::{BLOCK, StandIn, builder, floats};

const ID_KEY: &str = "default_pg/0//cuda//0";

/// Rank 1 of a job whose rank 0 has published the stand-in's id, and nothing else.
fn second_rank() -> Builder {
    let store = Arc::new(MemoryStore::new());
    store.set(ID_KEY, &[0x9a; 128]).unwrap();
    builder(0).rank(1, 2, store).join_pytorch(true)
}

#[test]
fn peers_without_heartbeats_are_no_fault() {
    let nccl = StandIn::new(&[]);
    let builder = second_rank().heartbeat_timeout(Duration::from_secs(1));
    let group = builder.clone().build_with(nccl.backend()).unwrap();
    std::thread::sleep(Duration::from_millis(1500));
    assert_error(group.split(Some(0), 0), Unsupported, "Python ranks");
    assert_error(group.subgroup(&[1]), Unsupported, "Python ranks");
    assert_error(group.link(0), Unsupported, "Python ranks");
    assert_error(group.shrink(), Unsupported, "Python ranks");
    group.barrier().unwrap();
    group.destroy().unwrap();
    // PyTorch's barrier is the sum of one float.
    assert_eq!(
        nccl.journal(),
        ["init of 2", "all_reduce count=1 type=7 arg=0", "finalize", "destroy"]
    );
    assert_error(builder.build_with(nccl.backend()), InvalidConfig, "has joined this PyTorch job");
}

#[test]
fn a_timeout_names_the_call_and_blames_nobody() {
    let nccl = StandIn::new(&[]);
    let folder = tempfile::tempdir().unwrap();
    let group = second_rank().dump_dir(folder.path()).build_with(nccl.backend()).unwrap();
    nccl.inject("all_reduce", BLOCK);
    let with_short_timeout = group.with_timeout(Duration::from_millis(200));
    let error = assert_error(
        with_short_timeout.all_reduce(&mut floats(&group, 3), ReduceOp::Sum),
        Timeout,
        file!(),
    );
    assert!(error.ranks().is_empty() && error.message().contains("Python ranks' logs"), "{error}");
    drop((group, with_short_timeout));
    assert!(folder.path().join("rank-1.world.json").exists());
}

#[test]
fn when_nccl_refuses_its_peers_the_error_says_how_to_choose_another() {
    const INVALID_USAGE: i32 = 5;
    let nccl = StandIn::new(&[]);
    nccl.inject("init", INVALID_USAGE);
    let refused = second_rank().build_with(nccl.backend());
    let error = assert_error(refused, Backend, "RANKWISE_BACKEND=nccl:/path");
    assert!(error.message().contains(nccl.path.to_str().unwrap()), "{error}");

    nccl.inject("init", INVALID_USAGE);
    let without_pytorch = builder(0).build_with(nccl.backend());
    let error = assert_error(without_pytorch, Backend, "");
    assert!(!error.message().contains("PyTorch"), "{error}");
}

#[test]
fn settings_that_python_ranks_cannot_follow_are_refused() {
    let nccl = StandIn::new(&[]);
    let large = second_rank().rank(1, 129, Arc::new(MemoryStore::new()));
    assert_error(large.build_with(nccl.backend()), InvalidConfig, "TORCH_NCCL_RANKS_PER_ROOT=129");
    assert_error(second_rank().strict(true).build_with(nccl.backend()), InvalidConfig, "strict");
    let on_the_host = ProcessGroup::builder(Device::host()).join_pytorch(true).build();
    assert_error(on_the_host, Unsupported, "shm cannot join a PyTorch job");
}

#[test]
fn the_id_is_found_under_the_prefix_of_older_releases_under_torchrun() {
    Ranks::processes(&[1]).env("TORCHELASTIC_RESTART_COUNT", "0").run(|| {
        let store = Arc::new(MemoryStore::new());
        store.set(&format!("/worker/attempt_0/{ID_KEY}"), &[0x9a; 128]).unwrap();
        let nccl = StandIn::new(&[]);
        let _group = second_rank().rank(1, 2, store).build_with(nccl.backend()).unwrap();
        assert_eq!(nccl.journal(), ["init of 2"]);
    });
}

#[test]
fn a_job_that_uses_torchcomms_is_refused() {
    Ranks::processes(&[1]).env("TORCH_DISTRIBUTED_USE_TORCHCOMMS", "1").run(|| {
        assert_error(
            second_rank().build_with(StandIn::new(&[]).backend()),
            InvalidConfig,
            "torchcomms",
        );
    });
}

#[test]
fn a_job_whose_id_never_comes_names_the_releases_that_cannot_be_joined() {
    let builder = second_rank().rank(1, 2, Arc::new(MemoryStore::new()));
    let result =
        builder.timeout(Duration::from_millis(200)).build_with(StandIn::new(&[]).backend());
    assert_error(result, Timeout, "PyTorch 2.16");
}

/// Runs three jobs, whose store is hosted by the Python rank, the Rust rank and the launcher.
#[test]
#[ignore = "needs PyTorch; `just test-torch` installs it"]
fn the_id_passes_through_real_pytorchs_store() {
    let rank = || {
        let env = Env::read().unwrap();
        let rust_rank = std::env::var("RUST_RANK").unwrap();
        if env.rank().to_string() != rust_rank {
            let mut python = Command::new(std::env::var_os("RANKWISE_TEST_PYTHON").unwrap());
            // Python replaces this process, so the body never returns. Its exit status decides instead.
            std::fs::write(job_folder().unwrap().join(format!("finished {}", env.rank())), "")
                .unwrap();
            panic!("{}", python.args(["-c", include_str!("pytorch_rank.py")]).exec());
        }
        let nccl = StandIn::new(&[]);
        let group = builder(0).env(env.clone()).join_pytorch(true).build_with(nccl.backend());
        let group = group.unwrap();
        assert_eq!(group.size(), 2);
        assert_eq!(nccl.journal()[0], "init of 2");
        drop(group);
        let store = env.store(DEADLINE).unwrap();
        assert!(store.wait("default_pg/0//python", DEADLINE).unwrap().is_some());
        // Python may be gone before the reply.
        let _ = store.set("default_pg/0//rust", b"joined");
    };
    for (rust_rank, is_in_rank_zero) in [("1", true), ("0", true), ("1", false)] {
        let mut job = Ranks::processes(&[2]).env("RUST_RANK", rust_rank);
        if is_in_rank_zero {
            job = job.with_the_store_in_rank_zero();
        }
        job.run(rank);
        // A rank belongs to one job, so it must not run the body again.
        if job_folder().is_some() {
            return;
        }
    }
}
