//! The result of an operation that has failed on a device must not reach another rank as data.

use rankwise::ErrorKind::{Aborted, PeerLost};
use rankwise::{Link, ProcessGroup, ReduceOp, Result};
use rustix::process::Signal;

use crate::harness::*;

on_every_device_backend! {
    a_failure_passes_along_a_chain_of_groups_ahead_of_its_void_data
    a_send_that_is_queued_behind_a_failed_operation_fails
    a_send_after_a_failure_that_the_sender_has_not_heard_of_fails
    a_send_that_was_made_while_its_link_connected_fails
    a_link_can_be_used_once_the_failure_has_been_reported
}

fn a_failure_passes_along_a_chain_of_groups_ahead_of_its_void_data(make_ranks: MakeRanks) {
    make_ranks(4).run(|| {
        let group = world();
        // Each rank is in a pair with the rank before it, and in one with the rank after it.
        let mut pairs = Vec::new();
        for first in rank().saturating_sub(1)..=rank().min(2) {
            let pair = group.subgroup(&[first, first + 1]).unwrap();
            assert_eq!(sum(&pair, 1), Ok(2));
            pairs.push(pair);
        }
        if rank() == 0 {
            wait_for_flag("queued", 1..4);
            return pairs[0].abort("on purpose");
        }
        let mut value = buffer(&group, &[1]);
        for pair in &pairs {
            pair.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        }
        set_flag("queued");
        assert_blames(pairs.last().unwrap().synchronize(), Aborted, &[0], &["on purpose"]);
    });
}

fn receive(group: &ProcessGroup, link: &Link) -> Result<i32> {
    let mut value = buffer(group, &[0]);
    link.recv(&mut value)?;
    link.synchronize()?;
    Ok(value.to_vec()?[0])
}

/// Rank 1 queues an all-reduce that rank 0 dies before. It then runs `send` with a function that sends the
/// result to rank 2. Returns what rank 2 receives, on that rank.
fn send_result_of_failed_call(
    send: impl FnOnce(&ProcessGroup, &dyn Fn() -> Result<()>),
) -> Option<Result<i32>> {
    let group = world();
    if rank() == 0 {
        wait_for_flag("queued", [1]);
        mark_fault_and_raise(Signal::KILL);
    }
    let link = group.link(3 - rank()).unwrap();
    let mut value = buffer(&group, &[1]);
    link.send(&value).unwrap();
    assert_eq!(receive(&group, &link), Ok(1));
    if rank() == 2 {
        let received = receive(&group, &link);
        set_flag("received");
        return Some(received);
    }
    group.all_reduce(&mut value, ReduceOp::Sum).unwrap();
    send(&group, &|| link.send(&value));
    wait_for_flag("received", [2]);
    None
}

fn a_send_that_is_queued_behind_a_failed_operation_fails(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[0]).run(|| {
        let received = send_result_of_failed_call(|_, send| {
            send().unwrap();
            set_flag("queued");
        });
        if let Some(received) = received {
            assert_blames(received, PeerLost, &[0], &[]);
        }
    });
}

fn a_send_after_a_failure_that_the_sender_has_not_heard_of_fails(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[0]).run(|| {
        let received = send_result_of_failed_call(|group, send| {
            set_flag("queued");
            wait_until(|| group.dump().failure.is_some());
            // The abort gets time to let the stream drain.
            sleep_ms(1000);
            // A link reports a failed send in a later call.
            let _ = send();
        });
        if let Some(received) = received {
            assert_blames(received, PeerLost, &[0], &[]);
        }
    });
}

fn a_send_that_was_made_while_its_link_connected_fails(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[0]).run(|| {
        let group = world();
        if rank() == 0 {
            wait_for_flag("queued", [1]);
            // The link gets time to connect.
            sleep_ms(2000);
            mark_fault_and_raise(Signal::KILL);
        }
        if rank() == 2 {
            wait_for_flag("queued", [1]);
            assert_blames(receive(&group, &group.link(1).unwrap()), PeerLost, &[0], &[]);
            return set_flag("received");
        }
        let mut value = buffer(&group, &[1]);
        group.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        let link = group.link(2).unwrap();
        let _sending = link.start().send(value).unwrap();
        set_flag("queued");
        wait_for_flag("received", [2]);
    });
}

fn a_link_can_be_used_once_the_failure_has_been_reported(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[0]).run(|| {
        let received = send_result_of_failed_call(|group, send| {
            set_flag("queued");
            assert_blames(group.synchronize(), PeerLost, &[0], &[]);
            send().unwrap();
        });
        if let Some(received) = received {
            received.unwrap();
        }
    });
}
