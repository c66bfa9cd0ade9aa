//! How the `nccl` backend sets communicators up, against the stand-ins for NCCL and for the driver.

use std::sync::Arc;

use rankwise::ErrorKind::InvalidConfig;
use rankwise::{Builder, Link, MemoryStore, Nccl, ProcessGroup};
use rankwise_tests::{Ranks, assert_error, within_deadline};

use crate::nccl_stand_in::{StandIn, bare_comm, builder, floats, split_bare_comm};

/// A group with a rank on each of `size` GPUs.
fn groups(
    nccl: &StandIn,
    size: usize,
    configure: impl Fn(Builder) -> Builder,
) -> Vec<ProcessGroup<Nccl>> {
    let store = Arc::new(MemoryStore::new());
    let spawn = |rank| {
        let builder = configure(builder(rank).rank(rank, size, store.clone()));
        let backend = nccl.backend();
        std::thread::spawn(|| builder.build_with(backend).unwrap())
    };
    let threads = Vec::from_iter((0..size).map(spawn));
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

/// Makes both ends of a link, and receives what rank 0 sends.
fn send_one_way(groups: &[ProcessGroup<Nccl>]) -> rankwise::Result<[Link<Nccl>; 2]> {
    let links = [groups[0].link(1)?, groups[1].link(0)?];
    links[0].send(&floats(&groups[0], 5))?;
    links[1].recv(&mut floats(&groups[1], 5))?;
    links[0].synchronize()?;
    Ok(links)
}

fn count(nccl: &StandIn, call: &str) -> usize {
    nccl.journal().iter().filter(|line| *line == call).count()
}

#[test]
fn each_communicator_gets_its_groups_name_where_nccl_takes_one() {
    let nccl = StandIn::new(&[]);
    let backend = nccl.backend();
    let _group = builder(0).name("trainers").build_with(backend.clone()).unwrap();
    split_bare_comm(&backend, &bare_comm(&backend, "parent"), "child").unwrap();
    assert_eq!(nccl.names(), ["trainers", "parent", "child"]);

    let nccl = StandIn::new(&["-DVERSION=22602"]);
    let _group = builder(0).hint("max_ctas", "4").build_with(nccl.backend()).unwrap();
    assert_eq!(nccl.names(), [""; 0]);
}

#[test]
fn each_direction_of_a_link_connects_at_its_first_use() {
    within_deadline(|| {
        let nccl = StandIn::new(&[]);
        let groups = groups(&nccl, 2, |builder| builder);
        let links = send_one_way(&groups).unwrap();
        // The other direction gets time to connect, which it must not do.
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert_eq!(nccl.names()[2..], ["world/link 0 to 1"; 2]);

        links[1].send(&floats(&groups[1], 5)).unwrap();
        links[1].synchronize().unwrap();
        links[0].recv(&mut floats(&groups[0], 5)).unwrap();
        assert_eq!(nccl.names()[4..], ["world/link 1 to 0"; 2]);
    });
}

#[test]
fn a_link_is_small_unless_hints_say_otherwise_and_is_off_nvls_where_it_can_be() {
    struct Case {
        version: &'static str,
        hints: &'static [(&'static str, &'static str)],
        config: &'static str,
    }
    let cases = [
        Case { version: "21803", hints: &[], config: "ctas=1..2 net=any" },
        Case { version: "23102", hints: &[("max_ctas", "16")], config: "ctas=1..2 net=any" },
        Case { version: "23207", hints: &[], config: "ctas=1..2 net=any no nvls" },
        Case { version: "22809", hints: &[("link_max_ctas", "8")], config: "ctas=1..8 net=any" },
        Case { version: "22809", hints: &[("min_ctas", "4")], config: "ctas=4..4 net=any" },
    ];
    within_deadline(move || {
        for Case { version, hints, config } in cases {
            let nccl = StandIn::new(&[&format!("-DVERSION={version}")]);
            let groups = groups(&nccl, 2, |builder| {
                hints.iter().fold(builder, |builder, &(key, value)| builder.hint(key, value))
            });
            let config = format!("config {config}");
            assert_eq!(count(&nccl, &config), 0);
            send_one_way(&groups).unwrap();
            assert_eq!(count(&nccl, &config), 2, "{:?}", nccl.journal());
        }
    });
}

#[test]
fn a_link_is_refused_under_an_implicit_launch_order_and_the_group_stays_usable() {
    Ranks::processes(&[1]).env("NCCL_LAUNCH_ORDER_IMPLICIT", "1").run(|| {
        let nccl = StandIn::new(&[]);
        let refusing = groups(&nccl, 2, |builder| builder);
        assert_error(send_one_way(&refusing), InvalidConfig, "NCCL_LAUNCH_ORDER_IMPLICIT=1");
        assert_eq!(count(&nccl, "init of 2"), 2);
        refusing[0].send(&floats(&refusing[0], 1), 1).unwrap();
        refusing[1].recv(&mut floats(&refusing[1], 1), 0).unwrap();

        let too_old_to_read_it = StandIn::new(&["-DVERSION=22501"]);
        send_one_way(&groups(&too_old_to_read_it, 2, |builder| builder)).unwrap();
    });
}

#[test]
fn preconnect_runs_each_collective_and_for_all_also_each_transfer() {
    for (value, transfers) in [("collectives", 0), ("all", 2)] {
        let nccl = StandIn::new(&[]);
        let _groups = groups(&nccl, 3, |builder| builder.hint("preconnect", value));
        for call in [
            "broadcast count=1 type=7 arg=0",
            "all_reduce count=1 type=7 arg=0",
            "all_reduce count=16777216 type=7 arg=0",
            "all_gather count=2 type=7 arg=0",
            "reduce_scatter count=2 type=7 arg=0",
        ] {
            assert_eq!(count(&nccl, call), 3, "{call}");
        }
        for peer in 0..3 {
            assert_eq!(count(&nccl, &format!("send count=1 type=7 peer={peer}")), transfers);
            assert_eq!(count(&nccl, &format!("recv count=1 type=7 peer={peer}")), transfers);
        }
    }
}

#[test]
fn bad_values_of_preconnect_and_link_max_ctas_fail_the_first_group() {
    let nccl = StandIn::new(&[]);
    let build = |key, value| builder(0).hint(key, value).build_with(nccl.backend());
    assert_error(build("preconnect", "yes"), InvalidConfig, "is not collectives or all");
    assert_error(build("link_max_ctas", "0"), InvalidConfig, "a whole number above 0");
}

#[test]
fn before_2_23_ranks_that_are_threads_get_access_to_each_others_pools() {
    Ranks::processes(&[1]).on_the_stand_in_driver().env("STAND_IN_GPUS", "3").run(|| {
        // SAFETY: this is the stand-in for the driver, whose constructors only allocate.
        let driver = unsafe { libloading::Library::new("libcuda.so.1") }.unwrap();
        // SAFETY: this is the function's type in `cuda_stand_in.cc`, and `driver` outlives its calls.
        let accessors_of: extern "C" fn(i32) -> u32 =
            unsafe { *driver.get("stand_in_pool_access").unwrap() };
        for (version, expected) in [
            ("-DVERSION=22304", [0; 3]),
            // The stand-in's GPUs reach only their neighbours.
            ("-DVERSION=22203", [0b010, 0b101, 0b010]),
        ] {
            let nccl = StandIn::new(&[version]);
            let _groups = groups(&nccl, 3, |builder| builder);
            assert_eq!([0, 1, 2].map(|gpu| accessors_of(gpu)), expected);
        }
    });
}
