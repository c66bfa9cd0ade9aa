//! Started byte strings, byte strings on links, and serde values; on the host and on the simulated accelerator.

use std::collections::BTreeMap;
use std::sync::Barrier;

use rankwise::ErrorKind::{Aborted, InvalidArgument, Mismatch};
use rankwise::ReduceOp::Sum;
use rankwise::{CommBackend, DeviceBuffer, ProcessGroup, Shm, Tcp};
use rankwise_sim_accelerator::Sim;
use rankwise_tests::{assert_error, block_on, threads};

/// Makes a test of each function, in which two ranks run it on each backend.
macro_rules! on_each_backend {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let barrier = Barrier::new(2);
            threads(Shm::default(), 2, move |group| cases::$name(&group, &barrier));
            let barrier = Barrier::new(2);
            threads(Tcp::default(), 2, move |group| cases::$name(&group, &barrier));
            let barrier = Barrier::new(2);
            threads(Sim, 2, move |group| cases::$name(&group, &barrier));
        }
    )*};
}

on_each_backend! {
    started_calls_return_at_once_and_keep_the_order_of_issue
    started_calls_match_blocking_ones
    both_ends_of_a_link_can_send_first
    an_abort_ends_an_awaited_call
    values_arrive_whole
    a_bad_value_leaves_the_group_usable
}

#[test]
fn a_device_refuses_to_start_them_in_a_shared_launch_order() {
    threads(Sim, 2, |group| {
        let child = group.split(Some(0), 0).unwrap().unwrap();
        for shared in [&group, &child] {
            assert_error(shared.start().all_gather_bytes(b"a"), InvalidArgument, "run_apart");
        }
        child.run_apart().unwrap();
        assert_eq!(child.start().all_gather_bytes(b"a").unwrap().wait().unwrap(), [b"a"; 2]);

        // A group that replaces another shares nothing with it.
        let shrunk = child.shrink().unwrap();
        assert_eq!(shrunk.start().all_gather_bytes(b"a").unwrap().wait().unwrap(), [b"a"; 2]);
        // A rank that gets no child refuses too.
        let _only_rank_0 = shrunk.split((shrunk.rank() == 0).then_some(0), 0).unwrap();
        assert_error(shrunk.start().all_gather_bytes(b"a"), InvalidArgument, "run_apart");
    });
}

mod cases {
    use super::*;

    pub fn started_calls_return_at_once_and_keep_the_order_of_issue(
        group: &ProcessGroup<impl CommBackend>,
        barrier: &Barrier,
    ) {
        let rank = group.rank();
        let long = vec![7; 3 << 20];
        let one = || DeviceBuffer::from_slice(group.device(), &[1_u32]).unwrap();
        let (started_one, mut blocking_one) = (one(), one());
        // Rank 0 begins only when rank 1 has started everything.
        if rank == 0 {
            barrier.wait();
        }
        let broadcast = group.start().broadcast_bytes(&long, 0).unwrap();
        let sum = group.start().all_reduce(started_one, Sum).unwrap();
        drop(group.start().broadcast_bytes(b"nobody waits for this", 1).unwrap());
        let gather = group.start().all_gather_bytes(&vec![9; rank]).unwrap();
        if rank == 1 {
            barrier.wait();
        }
        group.all_reduce(&mut blocking_one, Sum).unwrap();
        assert_eq!(block_on(gather).unwrap(), [vec![], vec![9]]);
        assert_eq!(sum.wait().unwrap().to_vec::<u32>().unwrap(), [2]);
        assert!(block_on(broadcast).unwrap() == long);
        group.destroy().unwrap();
    }

    pub fn started_calls_match_blocking_ones(group: &ProcessGroup<impl CommBackend>, _: &Barrier) {
        assert_error(group.start().broadcast_bytes(b"", 2), InvalidArgument, "byte_strings.rs");
        assert_error(group.start().recv_bytes(group.rank()), InvalidArgument, "this rank");
        if group.rank() == 0 {
            group.start().send_bytes(b"question", 1).unwrap().wait().unwrap();
            let answer = group.start().recv_bytes(1).unwrap();
            assert_eq!(block_on(answer.then(|bytes, _| Ok(bytes.len()))).unwrap(), 6);
        } else {
            assert_eq!(group.recv_bytes(0).unwrap(), b"question");
            group.send_bytes(b"answer", 0).unwrap();
        }
        group.destroy().unwrap();
    }

    pub fn both_ends_of_a_link_can_send_first(group: &ProcessGroup<impl CommBackend>, _: &Barrier) {
        let link = group.link(1 - group.rank()).unwrap();
        let messages = |rank: usize| [vec![rank as u8; 3 << 20], vec![], vec![1, 2, 3]];
        let first = link.start().recv_bytes().unwrap();
        for message in messages(group.rank()) {
            link.send_bytes(&message).unwrap();
        }
        let received =
            [block_on(first).unwrap(), link.recv_bytes().unwrap(), link.recv_bytes().unwrap()];
        assert!(received == messages(link.peer()));
        group.destroy().unwrap();
    }

    pub fn an_abort_ends_an_awaited_call(
        group: &ProcessGroup<impl CommBackend>,
        barrier: &Barrier,
    ) {
        let link = group.link(1 - group.rank()).unwrap();
        if group.rank() == 0 {
            barrier.wait();
            return group.abort("shutting down");
        }
        let works = [group.start().broadcast_bytes(b"", 0), link.start().recv_bytes()];
        barrier.wait();
        for work in works {
            assert_error(block_on(work.unwrap()), Aborted, "shutting down");
        }
    }

    pub fn values_arrive_whole(group: &ProcessGroup<impl CommBackend>, _: &Barrier) {
        // JSON has neither such keys nor infinity, and a format without names cannot read a `Value`.
        let value_of = |rank: usize| {
            (BTreeMap::from([((rank, -1_i128), f64::INFINITY)]), serde_json::json!({"ü": [rank]}))
        };
        let own = value_of(group.rank());
        assert_eq!(group.all_gather_value(&own).unwrap(), [value_of(0), value_of(1)]);
        let on_root = (group.rank() == 1).then_some(&own);
        assert_eq!(group.broadcast_value(on_root, 1).unwrap(), value_of(1));
        group.destroy().unwrap();
    }

    pub fn a_bad_value_leaves_the_group_usable(
        group: &ProcessGroup<impl CommBackend>,
        _: &Barrier,
    ) {
        assert_error(
            group.broadcast_value::<u8>(None, group.rank()),
            InvalidArgument,
            "must give a value",
        );
        assert_error(group.broadcast_value(Some(&1), 2), InvalidArgument, "root 2");
        if group.rank() == 0 {
            group.broadcast_value(Some(&"text".to_owned()), 0).unwrap();
        } else {
            assert_error(
                group.broadcast_value::<u32>(None, 0),
                Mismatch,
                "rank 0 cannot be read as a u32; all ranks must use one type: invalid type: string",
            );
        }
        assert_eq!(group.all_gather_value(&group.rank()).unwrap(), [0, 1]);
        group.destroy().unwrap();
    }
}
