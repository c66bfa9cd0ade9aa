//! Forming a group.

use std::sync::Arc;
use std::time::Duration;

use rankwise::ErrorKind::{InvalidConfig, Mismatch, Timeout};
use rankwise::{
    Builder, Device, Env, FileStore, MemoryStore, ProcessGroup, ReduceOp, Result, Store, TcpServer,
    TcpStore,
};
use rankwise_tests::{DEADLINE, Ranks, assert_error};

fn builder(rank: usize, size: usize, store: Arc<dyn Store>) -> Builder {
    ProcessGroup::builder(Device::host()).rank(rank, size, store).timeout(DEADLINE)
}

fn build_concurrently<const N: usize>(builders: [Builder; N]) -> [Result<ProcessGroup>; N] {
    builders
        .map(|builder| std::thread::spawn(|| builder.build()))
        .map(|thread| thread.join().unwrap())
}

fn sum_of_ranks(group: &ProcessGroup) -> u64 {
    let mut value = [group.rank() as u64];
    group.all_reduce(&mut value, ReduceOp::Sum).unwrap();
    value[0]
}

#[test]
fn file_and_tcp_stores_form_a_group_several_times() {
    let folder = tempfile::tempdir().unwrap();
    let server = TcpServer::bind("127.0.0.1:0").unwrap();
    let open_file_store =
        || -> Arc<dyn Store> { Arc::new(FileStore::open(folder.path().join("store")).unwrap()) };
    let open_tcp_store =
        || -> Arc<dyn Store> { Arc::new(TcpStore::connect(server.address(), DEADLINE).unwrap()) };
    let openers: [&dyn Fn() -> Arc<dyn Store>; 2] = [&open_file_store, &open_tcp_store];
    for open_store in openers {
        for _ in 0..3 {
            let groups = build_concurrently([0, 1, 2].map(|rank| builder(rank, 3, open_store())));
            let sums = groups.map(|group| std::thread::spawn(|| sum_of_ranks(&group.unwrap())));
            assert_eq!(sums.map(|sum| sum.join().unwrap()), [3; 3]);
        }
    }
}

#[test]
fn a_rank_that_never_joins_is_named_and_the_job_can_try_again() {
    let store = Arc::new(MemoryStore::new());
    let alone = builder(1, 3, store.clone()).timeout(Duration::from_millis(50)).build();
    let error = assert_error(alone, Timeout, "never joined");
    assert_eq!(error.ranks(), [0, 2]);
    let second_attempt = build_concurrently([0, 1, 2].map(|rank| builder(rank, 3, store.clone())));
    assert!(second_attempt.iter().all(Result::is_ok));
}

#[test]
fn two_claims_to_one_rank_fail_everyone_at_once() {
    let store = Arc::new(MemoryStore::new());
    for result in build_concurrently([1, 1].map(|rank| builder(rank, 3, store.clone()))) {
        let error = assert_error(result, InvalidConfig, "both claim");
        assert_eq!(error.ranks(), [1]);
    }
    assert_error(builder(0, 3, store).build(), InvalidConfig, "both claim");
}

#[test]
fn ranks_that_disagree_about_the_size_say_who_has_what() {
    let store = Arc::new(MemoryStore::new());
    for result in
        build_concurrently([(0, 2), (1, 3)].map(|(rank, size)| builder(rank, size, store.clone())))
    {
        assert_error(result, Mismatch, "rank 1 has 3 ranks on shm");
    }
}

#[test]
fn from_env_can_be_called_again() {
    Ranks::processes(&[3]).run(|| {
        let groups = [(); 2].map(|()| ProcessGroup::from_env(Device::host()).unwrap());
        assert_eq!(groups.each_ref().map(sum_of_ranks), [3; 2]);
    });
}

/// Without a launcher's store, rank 0 hosts one. It finishes first, and the others still need it.
#[test]
fn rank_zero_hosts_the_store_until_the_others_have_left() {
    Ranks::processes(&[3]).with_the_store_in_rank_zero().run(|| {
        let env = Env::read().unwrap();
        assert_eq!(env.store(DEADLINE).unwrap().is_served_by_this_process(), env.rank() == 0);
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        if group.rank() > 0 {
            std::thread::sleep(Duration::from_millis(200));
            assert_eq!(sum_of_ranks(&group.subgroup(&[1, 2]).unwrap()), 1);
        }
        group.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs PyTorch; `just test-torch` installs it"]
fn the_tcp_store_talks_with_pytorchs_both_ways() {
    talk_with_pytorchs_store("1");
}

#[test]
#[ignore = "needs PyTorch; `just test-torch` installs it"]
fn the_tcp_store_talks_with_pytorchs_server_without_libuv() {
    talk_with_pytorchs_store("0");
}

fn talk_with_pytorchs_store(use_libuv: &str) {
    let python = std::env::var_os("RANKWISE_TEST_PYTHON")
        .expect("RANKWISE_TEST_PYTHON names a Python with PyTorch");
    let server = TcpServer::bind("127.0.0.1:0").unwrap();
    let ours = TcpStore::connect(server.address(), DEADLINE).unwrap();
    let args = ["-c", include_str!("torch_store.py"), &server.address().port().to_string()]
        .map(String::from);
    let job =
        rankwise_launch::Job::new(python, args, 1).env("USE_LIBUV", use_libuv).time_limit(DEADLINE);
    std::thread::scope(|scope| {
        let python = scope.spawn(|| job.run().unwrap());
        let port = loop {
            assert!(!python.is_finished(), "the Python side failed");
            if let Some(port) = ours.wait("their_port", Duration::from_millis(100)).unwrap() {
                break String::from_utf8(port).unwrap().parse::<u16>().unwrap();
            }
        };
        let theirs = TcpStore::connect(("127.0.0.1", port), DEADLINE).unwrap();
        assert_eq!(theirs.wait("absent", Duration::from_millis(20)), Ok(None));
        assert_eq!(theirs.get("greeting"), Ok(Some(b"hello".to_vec())));
        assert_eq!(theirs.add("count", 2), Ok(7));
        assert_eq!(theirs.delete("greeting"), Ok(true));
        assert_eq!(theirs.compare_set("claim", b"", b"rust").unwrap(), b"rust");
        theirs.set("reply", b"bye").unwrap();
        ours.set("done", b"1").unwrap();
        assert!(python.join().unwrap().is_success());
    });
}

#[test]
fn a_long_chain_of_derived_groups_keeps_a_name_that_fits_in_a_key() {
    let server = TcpServer::bind("127.0.0.1:0").unwrap();
    let store = Arc::new(TcpStore::connect(server.address(), DEADLINE).unwrap());
    let mut group = builder(0, 1, store).build().unwrap();
    for step in 0..3000 {
        group = if step % 100 == 0 { group.subgroup(&[0]) } else { group.shrink() }.unwrap();
    }
    assert!(group.name().len() < 300 && group.name().starts_with("world/"), "{}", group.name());
}

#[test]
fn two_threads_that_form_the_same_subgroup_at_once_are_told_so() {
    let store = Arc::new(MemoryStore::new());
    let [first, second] = build_concurrently([0, 1].map(|rank| builder(rank, 2, store.clone())));
    let (first, second) = (first.unwrap(), second.unwrap());
    std::thread::scope(|scope| {
        let calls = [(); 2].map(|()| scope.spawn(|| first.subgroup(&[0, 1])));
        rankwise_tests::wait_until(|| calls.iter().any(|call| call.is_finished()));
        let _other_end = second.subgroup(&[0, 1]).unwrap();
        let refusals: Vec<_> =
            calls.into_iter().filter_map(|call| call.join().unwrap().err()).collect();
        assert!(
            matches!(&refusals[..], [one] if one.message().contains("another thread is forming"))
        );
    });
}
