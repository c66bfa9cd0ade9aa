//! What `tcp` promises beyond the conformance suite and its own crate's tests.

use rankwise::ReduceOp::Sum;
use rankwise::{AnyBackend, ErrorKind, Tcp};
use rankwise_tests::{Ranks, threads, wait_until};

fn tcp() -> AnyBackend {
    AnyBackend::new(Tcp::default())
}

#[test]
fn a_dropped_group_leaves_no_thread_and_no_descriptor() {
    let entries = |folder| std::fs::read_dir(folder).unwrap().flatten().map(|entry| entry.path());
    Ranks::processes(&[1]).run(|| {
        let descriptors = entries("/proc/self/fd").count();
        let connectors = move || {
            let names = entries("/proc/self/task").map(|task| std::fs::read(task.join("comm")));
            names.flatten().filter(|name| name == b"rankwise-tcp\n").count()
        };
        threads(tcp(), 3, move |group| {
            group.barrier().unwrap();
            assert_eq!(connectors(), 3);
            group.barrier().unwrap();
        });
        wait_until(|| connectors() == 0 && entries("/proc/self/fd").count() == descriptors);
    });
}

#[test]
fn a_rank_connects_only_to_the_peers_that_it_needs() {
    threads(tcp(), 8, |group| {
        group.all_reduce(&mut [1.0_f32; 4], Sum).unwrap();
        let state = group.dump().backend_state.unwrap();
        // These are the ranks at distances 1, 2 and 4, in both directions.
        assert_eq!(state.keys().filter(|key| key.starts_with("peer_")).count(), 5, "{state:?}");
    });
}

#[test]
fn a_dump_finds_no_fault_with_a_peer_that_has_finished() {
    threads(tcp(), 2, |group| {
        group.barrier().unwrap();
        if group.rank() == 0 {
            let peer = || group.dump().backend_state.unwrap().remove("peer_1").unwrap();
            wait_until(|| !peer().ends_with("connected"));
            assert!(peer().ends_with("has left the group"), "{}", peer());
        }
        group.destroy().unwrap();
    });
}

#[test]
fn ranks_that_disagree_about_the_root_get_a_mismatch() {
    threads(tcp(), 3, |group| {
        // Every rank waits for another, so no transfer shows the mismatch.
        let result = group.broadcast(&mut [0_u8], (group.rank() + 1) % 3);
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch);
    });
}
