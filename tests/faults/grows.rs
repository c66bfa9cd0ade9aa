//! Groups admit newcomers, also after losses, and leave out those that die or do not fit.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rankwise::ErrorKind::{Excluded, InvalidConfig, Mismatch, PeerLost, Timeout};
use rankwise::{Builder, Device, Env, MemoryStore, ProcessGroup, Store};
use rankwise_tests::{DEADLINE, InterceptedStore, Ranks, assert_error, grow_to, raise};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

on_every_backend!(a_killed_rank_comes_back_under_its_old_job_rank);

fn a_killed_rank_comes_back_under_its_old_job_rank(ranks: MakeRanks) {
    ranks(3).respawning(1).run(|| {
        let group = if Env::read().unwrap().is_newcomer() {
            builder().build().unwrap()
        } else {
            let world = world();
            if rank() == 0 {
                raise(Signal::KILL);
            }
            assert_blames(repeat_until_error(|| sum(&world, 1).map(drop)), PeerLost, &[0], &[]);
            let survivors = world.shrink().unwrap();
            let larger = grow_to(survivors.clone(), 3).unwrap();
            assert_eq!(larger.rank(), survivors.rank());
            assert_eq!(sum(&survivors, 1), Ok(2));
            larger
        };
        assert_eq!((group.members(), group.name()), (&[1, 2, 0][..], "world/grow 1"));
        assert_eq!(sum(&group, 1 << rank()), Ok(7));
        assert!(group.grow().unwrap().is_none());
        group.destroy().unwrap();
    });
}

#[test]
fn a_killed_rank_comes_back_on_tcp() {
    a_killed_rank_comes_back_under_its_old_job_rank(|size| {
        shm(size).env("RANKWISE_BACKEND", "tcp")
    });
}

fn host(rank: usize, size: usize, store: &Arc<MemoryStore>) -> Builder {
    ProcessGroup::builder(Device::host()).rank(rank, size, store.clone()).timeout(DEADLINE)
}

#[test]
fn a_job_of_one_rank_grows_past_its_first_size_and_errors_name_the_new_ranks() {
    let store = Arc::new(MemoryStore::new());
    let use_group = |group: ProcessGroup| {
        let group = grow_to(group, 4).unwrap();
        let mut job_ranks = group.members().to_vec();
        job_ranks.sort_unstable();
        let own_job_rank = group.members()[group.rank()];
        // Two newcomers want the 0 that the member has, and get numbers that nobody has had.
        assert!(job_ranks.windows(2).all(|pair| pair[0] < pair[1]) && job_ranks.contains(&9));
        let half = group.split(Some(group.rank() % 2), 0).unwrap().unwrap();
        assert_eq!(sum(&half, 1), Ok(2));
        let result = group.barrier().and_then(|()| match own_job_rank {
            9 => group.barrier(),
            _ => sum(&group, 1).map(drop),
        });
        assert_blames(result, Mismatch, &[9], &["grows.rs"]);
    };
    std::thread::scope(|scope| {
        for wanted_rank in [0, 9, 0] {
            let builder = host(wanted_rank, 0, &store);
            scope.spawn(move || use_group(builder.join().unwrap()));
        }
        use_group(host(0, 1, &store).build().unwrap());
    });
}

#[test]
fn a_newcomer_that_is_set_up_differently_is_told_so_and_the_group_goes_on() {
    let store = Arc::new(MemoryStore::new());
    let group = host(0, 1, &store).build().unwrap();
    for (builder, kind, text) in [
        (host(1, 2, &store).backend("tcp"), Mismatch, "rank 1 has 1 ranks on tcp"),
        (host(1, 2, &store).heartbeat_timeout(Duration::from_secs(7)), InvalidConfig, "7s"),
    ] {
        let newcomer = std::thread::spawn(|| builder.join());
        while !newcomer.is_finished() {
            assert!(group.grow().unwrap().is_none());
        }
        assert_blames(newcomer.join().unwrap(), kind, &[1], &[text]);
    }
    assert_eq!(sum(&group, 1), Ok(1));
}

#[test]
fn a_newcomer_that_nobody_admits_times_out_and_leaves_the_list() {
    let store = Arc::new(MemoryStore::new());
    let group = host(0, 1, &store).build().unwrap();
    let result = host(1, 2, &store).timeout(Duration::from_millis(50)).join();
    assert_error(result, Timeout, "members must call grow");
    assert_eq!(waiting_count(&*store), 0);
    assert!(group.grow().unwrap().is_none());
}

#[test]
fn a_newcomer_without_a_store_is_told_what_to_set() {
    Ranks::processes(&[1]).run(|| {
        // SAFETY: no other thread of this process reads the environment yet.
        unsafe { std::env::remove_var("MASTER_ADDR") };
        assert_error(ProcessGroup::builder(Device::host()).join(), InvalidConfig, "MASTER_ADDR");
    });
}

fn waiting_count(store: &dyn Store) -> usize {
    let list = store.get("rankwise/world/newcomers/host").unwrap().unwrap_or_default();
    String::from_utf8(list).unwrap().matches("wanted_rank").count()
}

/// A copy of this rank's process, as a newcomer that wants the job rank `rank`.
struct Newcomer(Child);

impl Newcomer {
    fn start(rank: usize) -> Self {
        let child = Command::new(std::env::current_exe().unwrap())
            .args(std::env::args_os().skip(1))
            .env("RANKWISE_NEWCOMER", "1")
            .env("RANK", rank.to_string())
            .stdout(Stdio::null())
            .spawn();
        Self(child.unwrap())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn assert_succeeds(&mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Newcomer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Has rank 0 start newcomers with the job ranks 2 and 3, and returns once both wait.
fn start_two_newcomers(world: &ProcessGroup) -> Vec<Newcomer> {
    let store = Env::read().unwrap().store(DEADLINE).unwrap();
    let mut newcomers = Vec::new();
    if world.rank() == 0 {
        for rank in [2, 3] {
            newcomers.push(Newcomer::start(rank));
            wait_until(|| waiting_count(&*store) == newcomers.len());
        }
    }
    newcomers
}

/// A newcomer's part: it joins, and stays until the group has `size` ranks.
fn join_and_sum(size: usize) {
    let group = grow_to(builder().build().unwrap(), size).unwrap();
    assert_eq!(sum(&group, 1), Ok(size as i32));
    group.destroy().unwrap();
}

#[test]
fn a_newcomer_that_has_died_while_it_waited_is_left_out() {
    shm(2).run(|| {
        if rank() >= 2 {
            return join_and_sum(3);
        }
        let world = world();
        let mut newcomers = start_two_newcomers(&world);
        if rank() == 0 {
            drop(newcomers.remove(0));
        }
        let group = world.grow().unwrap().unwrap();
        // The members saw that it had ended, and spent no attempt on it.
        assert_eq!((group.members(), group.name()), (&[0, 1, 3][..], "world/grow 1"));
        assert_eq!(sum(&group, 1), Ok(3));
        group.destroy().unwrap();
        newcomers.iter_mut().for_each(Newcomer::assert_succeeds);
    });
}

/// To the members, a newcomer that is frozen looks like one that has died on another machine.
#[test]
fn a_silent_newcomer_is_left_out_and_is_admitted_once_it_runs_again() {
    shm(2).run(|| {
        if rank() >= 2 {
            return join_and_sum(4);
        }
        let world = world();
        let mut newcomers = start_two_newcomers(&world);
        if rank() == 0 {
            newcomers[0].signal(Signal::STOP);
        }
        let group = world.grow().unwrap().unwrap();
        assert_eq!(group.members(), [0, 1, 3]);
        if rank() == 0 {
            newcomers[0].signal(Signal::CONT);
        }
        let group = grow_to(group, 4).unwrap();
        assert_eq!(group.members(), [0, 1, 3, 2]);
        assert_eq!(sum(&group, 1), Ok(4));
        group.destroy().unwrap();
        newcomers.iter_mut().for_each(Newcomer::assert_succeeds);
    });
}

/// A builder whose process is killed at its first write to a key that contains `text`.
fn builder_that_dies_at(text: &str) -> Builder {
    let text = text.to_owned();
    let store = Env::read().unwrap().store(DEADLINE).unwrap();
    let store = InterceptedStore::new(store, move |request| {
        if request.method != "wait" && request.key.contains(&text) {
            raise(Signal::KILL);
        }
        request.send();
        Ok(())
    });
    builder().rank(rank(), 2, store)
}

#[test]
fn a_newcomer_that_dies_at_any_step_of_joining_is_left_out() {
    for key in ["grow 1/rank/", "grow 1/arrived", "grow 1/connected/"] {
        let folders = shm(2).env("DIES_AT", key).run(|| {
            match rank() {
                2 => drop(builder_that_dies_at(&std::env::var("DIES_AT").unwrap()).join()),
                3 => return join_and_sum(3),
                _ => {}
            }
            let world = world();
            let mut newcomers = start_two_newcomers(&world);
            let group = world.grow().unwrap().unwrap();
            assert_eq!(group.members(), [0, 1, 3]);
            assert_eq!([sum(&world, 1), sum(&group, 1)], [Ok(2), Ok(3)]);
            group.destroy().unwrap();
            newcomers.iter_mut().skip(1).for_each(Newcomer::assert_succeeds);
        });
        if folders.is_empty() {
            return;
        }
    }
}

#[test]
fn if_the_leader_dies_with_the_list_the_survivors_still_admit_the_newcomer() {
    shm(2).losing(&[0]).run(|| {
        if rank() == 2 {
            return join_and_sum(2);
        }
        if rank() == 0 {
            let world = builder_that_dies_at("newcomer/").build().unwrap();
            grow_to(world, 3).unwrap();
        }
        let store = Env::read().unwrap().store(DEADLINE).unwrap();
        let world = builder().rank(1, 2, store).build().unwrap();
        let mut newcomer = Newcomer::start(2);
        assert_blames(repeat_until_error(|| world.grow().map(drop)), PeerLost, &[0], &[]);
        let group = grow_to(world.shrink().unwrap(), 2).unwrap();
        assert_eq!((group.members(), sum(&group, 1)), (&[1, 2][..], Ok(2)));
        group.destroy().unwrap();
        newcomer.assert_succeeds();
    });
}

#[test]
fn a_frozen_rank_that_wakes_after_its_jobs_keys_are_gone_is_excluded_and_can_join_again() {
    shm(3).env("RANKWISE_HEARTBEAT_TIMEOUT", "2").run(|| {
        let world = world();
        let group = if rank() == 2 {
            raise(Signal::STOP);
            assert!(repeat_until_error(|| sum(&world, 1).map(drop)).is_err());
            assert_blames(world.shrink(), Excluded, &[2], &[]);
            drop(world);
            builder().join().unwrap()
        } else {
            assert_blames(sum(&world, 1), PeerLost, &[2], &[]);
            drop(world.shrink().unwrap());
            drop(world);
            let store = Env::read().unwrap().store(DEADLINE).unwrap();
            if rank() == 0 {
                wait_until(|| store.get("rankwise/world/left").unwrap().is_none());
                assert_eq!(store.get("rankwise/world/event/0"), Ok(None));
                signal(2, Signal::CONT);
            }
            grow_to(builder().rank(rank(), 2, store).build().unwrap(), 3).unwrap()
        };
        assert_eq!((group.members(), sum(&group, 1)), (&[0, 1, 2][..], Ok(3)));
    });
}

#[test]
fn a_newcomer_to_a_subgroup_gets_no_job_rank_that_is_in_use() {
    let store = Arc::new(MemoryStore::new());
    std::thread::scope(|scope| {
        scope.spawn(|| host(0, 1, &store).join().unwrap().barrier().unwrap());
        scope.spawn(|| host(0, 2, &store).build().unwrap().barrier().unwrap());
        let world = host(1, 2, &store).build().unwrap();
        let group = grow_to(world.subgroup(&[1]).unwrap(), 2).unwrap();
        assert_eq!(group.members(), [1, 2]);
        group.barrier().and_then(|()| world.barrier()).unwrap();
    });
}
