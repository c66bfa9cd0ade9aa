//! What another rank's fault does to a link.

use rankwise::ErrorKind::{Aborted, PeerLost};
use rankwise::{Link, ProcessGroup, Result};
use rustix::process::Signal;

use crate::harness::*;

on_every_backend! {
    a_link_outlives_the_death_of_a_third_rank
    a_hub_that_leaves_because_one_peer_died_is_not_blamed
}

on_every_device_backend! {
    a_direction_can_first_be_used_after_the_death_of_a_third_rank
    a_peer_that_has_left_before_a_direction_is_first_used_is_named
    a_peer_that_has_died_before_a_direction_is_first_used_is_named
}

fn receive(group: &ProcessGroup, link: &Link) -> Result<u32> {
    let mut value = buffer(group, &[0_u32]);
    link.recv(&mut value)?;
    link.synchronize()?;
    Ok(value.to_vec()?[0])
}

fn a_link_outlives_the_death_of_a_third_rank(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[2]).run(|| {
        let group = world();
        if rank() == 2 {
            wait_for_flag("linked", [0, 1]);
            mark_fault_and_raise(Signal::KILL);
        }
        let link = group.link(1 - rank()).unwrap();
        let exchange = |value: u32| {
            link.send(&buffer(&group, &[value]))?;
            receive(&group, &link)
        };
        assert_eq!(exchange(1), Ok(1));
        set_flag("linked");
        wait_until(|| group.check().is_err());
        assert_blames(group.check(), PeerLost, &[2], &[]);
        // The monitor gets time to fail the link, which it must not do.
        sleep_ms(300);
        assert_eq!(exchange(2), Ok(2));
    });
}

/// Returns once both ends have made the link, and have had time to meet.
fn unused_link(group: &ProcessGroup, peer: usize) -> Link {
    let link = group.link(peer).unwrap();
    set_flag("linked");
    wait_for_flag("linked", [peer]);
    sleep_ms(300);
    link
}

/// The simulated accelerator is left out, since it buffers no message, however small.
mod a_send_completes_before_the_peer_first_uses_the_link {
    use super::a_send_completes_before_the_peer_first_uses_the_link as test;
    use crate::harness::{cuda_ipc, nccl};

    #[test]
    fn on_cuda_ipc_over_a_stand_in() {
        test(|size| cuda_ipc(size).on_the_stand_in_driver());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn on_cuda_ipc() {
        test(cuda_ipc);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn on_nccl() {
        test(nccl);
    }
}

fn a_send_completes_before_the_peer_first_uses_the_link(make_ranks: MakeRanks) {
    make_ranks(2).run(|| {
        let group = world();
        let link = unused_link(&group, 1 - rank());
        if rank() == 0 {
            link.send(&buffer(&group, &[7_u32])).unwrap();
            link.synchronize().unwrap();
            set_flag("sent");
        } else {
            wait_for_flag("sent", [0]);
            assert_eq!(receive(&group, &link), Ok(7));
        }
        group.destroy().unwrap();
    });
}

fn a_direction_can_first_be_used_after_the_death_of_a_third_rank(make_ranks: MakeRanks) {
    make_ranks(3).losing(&[2]).run(|| {
        let group = world();
        if rank() == 2 {
            wait_for_flag("met", [0, 1]);
            mark_fault_and_raise(Signal::KILL);
        }
        let link = unused_link(&group, 1 - rank());
        set_flag("met");
        wait_until(|| group.check().is_err());
        link.send(&buffer(&group, &[7_u32])).unwrap();
        assert_eq!(receive(&group, &link), Ok(7));
        set_flag("received");
        wait_for_flag("received", [0, 1]);
    });
}

/// Rank 1 runs `go_away` and exits. Then rank 0 uses each direction for the first time.
fn use_link_after_peer_has_gone(make_ranks: MakeRanks, go_away: fn(ProcessGroup), text: &str) {
    make_ranks(2).losing(&[1]).run(|| {
        let group = world();
        let link = unused_link(&group, 1 - rank());
        if rank() == 1 {
            drop(link);
            set_flag("going");
            return go_away(group);
        }
        wait_for_flag("going", [1]);
        sleep_ms(500);
        assert_blames(receive(&group, &link), PeerLost, &[1], &[text]);
        let sent = link.send(&buffer(&group, &[7_u32])).and_then(|()| link.synchronize());
        assert_blames(sent, PeerLost, &[1], &[text]);
    });
}

fn a_peer_that_has_left_before_a_direction_is_first_used_is_named(make_ranks: MakeRanks) {
    use_link_after_peer_has_gone(make_ranks, drop, "left");
}

fn a_peer_that_has_died_before_a_direction_is_first_used_is_named(make_ranks: MakeRanks) {
    use_link_after_peer_has_gone(make_ranks, |_| mark_fault_and_raise(Signal::KILL), "rank 1");
}

#[test]
fn a_peer_that_has_exited_without_dropping_an_unused_link_is_named() {
    use_link_after_peer_has_gone(simulated, |_| std::process::exit(0), "");
}

#[test]
fn a_hub_is_not_blamed_for_a_direction_that_its_peer_connected_after_the_failure() {
    simulated(3).losing(&[1]).run(|| {
        let group = world();
        if rank() == 1 {
            wait_for_flag("met", [0, 2]);
            mark_fault_and_raise(Signal::KILL);
        }
        let link = unused_link(&group, 2 - rank());
        set_flag("met");
        wait_until(|| group.check().is_err());
        set_flag("failed");
        wait_for_flag("failed", [0, 2]);
        if rank() == 0 {
            // The direction gets time to connect.
            return sleep_ms(1500);
        }
        assert_blames(receive(&group, &link), PeerLost, &[1], &["rank 1 is lost"]);
    });
}

#[test]
fn a_direction_can_first_be_used_after_the_stores_host_has_finished() {
    simulated(3).with_the_store_in_rank_zero().run(|| {
        let group = world();
        if rank() == 0 {
            wait_for_flag("met", [1, 2]);
            drop(group);
            return set_flag("finished");
        }
        let link = unused_link(&group, 3 - rank());
        set_flag("met");
        wait_for_flag("finished", [0]);
        // Rank 0's process gets time to exit.
        sleep_ms(1000);
        link.send(&buffer(&group, &[7_u32])).unwrap();
        assert_eq!(receive(&group, &link), Ok(7));
    });
}

fn a_hub_that_leaves_because_one_peer_died_is_not_blamed(make_ranks: MakeRanks) {
    make_ranks(4).losing(&[1]).run(|| {
        let group = world();
        let peers = if rank() == 0 { vec![1, 2, 3] } else { vec![0] };
        let links: Vec<_> = peers.into_iter().map(|peer| group.link(peer).unwrap()).collect();
        if rank() == 1 {
            kill_self_after_ms(1000);
        }
        let result = repeat_until_error(|| {
            for link in &links {
                link.send(&buffer(&group, &[1_u32]))?;
                receive(&group, link)?;
            }
            Ok(())
        });
        assert_blames(result, PeerLost, &[1], &["rank 1 is lost"]);
    });
}

#[test]
fn a_hub_is_not_blamed_by_peers_that_have_dropped_the_group() {
    // The hub's exit and the monitor's news race, so one job could pass by luck.
    rankwise_tests::Ranks::processes(&[4; 6]).losing(&[1]).run(|| {
        let group = world();
        let peers = if rank() == 0 { vec![1, 2, 3] } else { vec![0] };
        let links: Vec<_> = peers.into_iter().map(|peer| group.link(peer).unwrap()).collect();
        file_barrier("linked");
        // The other ranks keep only their link, so the group's failure tells them nothing.
        let _group = (rank() == 0).then_some(group);
        if rank() == 1 {
            kill_self_after_ms(200);
        }
        let result = repeat_until_error(|| {
            for link in &links {
                link.send(&[1])?;
                link.recv(&mut [0])?;
            }
            Ok(())
        });
        assert_blames(result, PeerLost, &[1], &["rank 1 is lost"]);
    });
}

#[test]
fn a_direction_that_is_first_used_after_an_abort_has_the_aborts_reason() {
    // The backend's own error and the monitor's news race, so one job would often pass by luck.
    let ranks = rankwise_tests::Ranks::processes(&[2; 20]);
    ranks.run(|| {
        let group = world();
        let link = group.link(1 - rank()).unwrap();
        file_barrier("linked");
        if rank() == 0 {
            sleep_ms(100);
            group.abort("on purpose");
            wait_for_flag("checked", [1]);
            return;
        }
        assert_blames(receive(&group, &link), Aborted, &[0], &["on purpose"]);
        let sent = link.send(&[1]).and_then(|()| link.synchronize());
        assert_blames(sent, Aborted, &[0], &["on purpose"]);
        set_flag("checked");
    });
}

/// Rank 2 dies while rank 0 waits to receive from rank 1, which never sends. `release` runs on rank 1.
fn kill_third_rank_during_a_receive(
    is_linked_by_both: bool,
    release: fn(&ProcessGroup),
    check: fn(&ProcessGroup, Result<u32>),
) {
    simulated(3).losing(&[2]).run(|| {
        let group = world();
        match rank() {
            0 => check(&group, receive(&group, &group.link(1).unwrap())),
            1 => {
                let _link = is_linked_by_both.then(|| group.link(0).unwrap());
                wait_until(|| group.check().is_err());
                release(&group);
            }
            _ => {
                sleep_ms(1000);
                mark_fault_and_raise(Signal::KILL);
            }
        }
        set_flag("done");
        wait_for_flag("done", [0, 1]);
    });
}

fn assert_shrinks(group: &ProcessGroup) {
    assert_eq!(group.shrink().unwrap().members(), [0, 1]);
}

fn assert_released_and_shrinks(group: &ProcessGroup, received: Result<u32>) {
    assert_blames(received, PeerLost, &[2], &[]);
    assert_shrinks(group);
}

#[test]
fn a_link_that_the_peer_can_no_longer_make_fails_with_its_group() {
    kill_third_rank_during_a_receive(false, assert_shrinks, assert_released_and_shrinks);
}

#[test]
fn a_shrink_releases_a_peer_that_waits_in_a_link() {
    kill_third_rank_during_a_receive(true, assert_shrinks, assert_released_and_shrinks);
}

#[test]
fn an_abort_of_a_group_that_has_failed_still_fails_its_links() {
    kill_third_rank_during_a_receive(
        true,
        |group| group.abort("on purpose"),
        |_, received| drop(assert_blames(received, Aborted, &[1], &["on purpose"])),
    );
}
