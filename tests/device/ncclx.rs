//! The `ncclx` plugin, and the `nccl` backend, over a stand-in for NCCLX.

use std::path::{Path, PathBuf};

use rankwise::ErrorKind::{Aborted, InvalidConfig, Mismatch, Unavailable};
use rankwise::{AnyBackend, CommBackend, ProcessGroup, ReduceOp, Result};
use rankwise_tests::{Ranks, assert_error, compile_library, within_deadline};

use crate::nccl_stand_in::{
    BLOCK, Member, StandIn, bare_comm, builder, floats, pair, split_bare_comm,
};

/// Builds the stand-in in `folder`, on top of the library `nccl`.
pub fn stand_in_over(nccl: &Path, folder: &Path, flag: &str) -> PathBuf {
    let search = format!("-Wl,--disable-new-dtags,-rpath,{}", nccl.parent().unwrap().display());
    let flags = [
        "-xc++",
        "-std=c++17",
        flag,
        "-Wl,--no-as-needed",
        nccl.to_str().unwrap(),
        &search,
        "-ldl",
    ];
    compile_library(folder, "libncclx.so", include_str!("ncclx_stand_in.cc"), &flags)
}

/// The NCCL stand-in, and the path of an NCCLX stand-in that is built on it with `flag`.
fn stand_in(flag: &str) -> (StandIn, PathBuf) {
    let nccl = StandIn::new(&["-DVERSION=23003"]);
    let path = stand_in_over(&nccl.path, nccl.path.parent().unwrap(), flag);
    (nccl, path)
}

fn open(backend: &str, library: &Path) -> Result<AnyBackend> {
    AnyBackend::open(Some(format!("{backend}:{}", library.display()).as_ref()))
}

fn solo(backend: &str, library: &Path) -> ProcessGroup {
    builder(0).hint("max_ctas", "8").build_with(open(backend, library).unwrap()).unwrap()
}

#[test]
fn ncclx_is_recognised_and_stock_nccl_is_not_taken_for_it() {
    let (nccl, path) = stand_in("-O1");
    let error = assert_error(open("ncclx", &nccl.path), Unavailable, "it is not NCCLX");
    assert!(error.message().contains(nccl.path.to_str().unwrap()));
    assert_eq!(
        open("ncclx", &path).unwrap().info().to_string(),
        format!("ncclx 2.30.3 by Meta (NCCLX) ({})", path.display())
    );
    let on_stock = Member { gpu: 0, backend: open("nccl", &nccl.path).unwrap() };
    let on_ncclx = Member { gpu: 1, backend: open("nccl", &path).unwrap() };
    for result in pair([on_stock, on_ncclx]) {
        assert_error(result, Mismatch, "rank 1 has 2 ranks on nccl 2.30.3 by Meta (NCCLX)");
    }
}

#[test]
fn both_backends_pass_ncclx_a_safe_config_and_only_the_plugin_dumps_it() {
    let (nccl, path) = stand_in("-O1");
    for (backend, expected) in [("nccl", None), ("ncclx", Some(r#"[{"opName": "AllReduce"}]"#))] {
        let group = solo(backend, &path);
        group.barrier().unwrap();
        let dump = group.dump();
        assert_eq!(dump.backend_state.as_ref().map(|state| &*state["CT_pastColls"]), expected);
        assert_eq!(dump.operations[0].call, "barrier");
        group.destroy().unwrap();
        assert_eq!(group.dump().backend_state, dump.backend_state);
    }
    assert_eq!(nccl.journal().iter().filter(|line| line.contains("..8 ")).count(), 2);
}

#[test]
fn a_dump_gets_past_a_stuck_call_and_after_an_abort_repeats_the_last() {
    within_deadline(|| {
        let (nccl, path) = stand_in("-O1");
        // SAFETY: the stand-in's constructors only initialise its own statics, and `open_library` never
        // unloads it. This is the function's type in `ncclx_stand_in.cc`.
        let calls: extern "C" fn() -> i32 = unsafe {
            *rankwise_backend::open_library(&path).unwrap().get("stand_in_dumps").unwrap()
        };
        let group = solo("ncclx", &path);
        let dumps = || group.dump().backend_state.unwrap()["dumps"].parse::<i32>().unwrap();
        nccl.inject("all_reduce", BLOCK);
        std::thread::scope(|scope| {
            let stuck = scope.spawn(|| group.all_reduce(&mut floats(&group, 1), ReduceOp::Sum));
            nccl.wait_for("all_reduce count=1 type=7 arg=0");
            assert_eq!([dumps(), dumps()], [1, 2]);
            group.abort("on purpose");
            assert_error(stuck.join().unwrap(), Aborted, "aborted");
        });
        assert_eq!([dumps(), dumps(), calls()], [3; 3]);
    });
}

#[test]
fn a_dump_that_throws_or_hangs_does_not_stop_an_abort() {
    for fault in
        [r#"throw std::runtime_error("no")"#, "std::this_thread::sleep_for(std::chrono::hours(1))"]
    {
        let (nccl, path) = stand_in(&format!("-DDUMP={fault}"));
        let group = solo("ncclx", &path);
        group.abort("on purpose");
        nccl.wait_for("abort");
        assert!(group.dump().backend_state.unwrap_or_default().is_empty());
    }
}

#[test]
fn a_communicator_is_not_freed_under_a_dump_that_is_stuck() {
    let (nccl, path) = stand_in("-DDUMP=std::this_thread::sleep_for(std::chrono::hours(1))");
    let group = solo("ncclx", &path);
    group.abort("on purpose");
    drop(group);
    nccl.wait_for("abort");
    // The end of that group of calls is what would free it.
    assert_eq!(nccl.journal()[2..], ["group {", "abort"]);
}

#[test]
fn the_dump_has_the_groups_name() {
    let (_nccl, path) = stand_in("-O1");
    let backend = open("ncclx", &path).unwrap();
    let group = builder(0).name("trainers").build_with(backend.clone()).unwrap();
    assert_eq!(group.dump().backend_state.unwrap()["commDesc"], "\"trainers\"");
    let child = split_bare_comm(&backend, &bare_comm(&backend, "parent"), "child").unwrap();
    assert_eq!(backend.dump(&child.unwrap()).unwrap()["commDesc"], "\"child\"");
}

#[test]
fn the_dump_of_another_communicator_is_left_out() {
    let (_nccl, path) = stand_in(r#"-DDUMP=map["commHash"] = "\"5ca1e\"""#);
    let state = solo("ncclx", &path).dump().backend_state.unwrap();
    assert_eq!(Vec::from_iter(state.keys()), ["error"]);
    assert!(state["error"].contains("NCCL_COMMSMONITOR_ENABLE=0"));
}

#[test]
fn an_abort_scope_that_would_hang_or_exit_is_refused() {
    Ranks::processes(&[1]).env("NCCL_COMM_ABORT_SCOPE", "job").run(|| {
        let (nccl, path) = stand_in("-O1");
        for backend in ["nccl", "ncclx"] {
            let result = builder(0).build_with(open(backend, &path).unwrap());
            assert_error(result, InvalidConfig, "=job, NCCLX's abort exits the process");
        }
        assert_eq!(nccl.journal(), [""; 0]);
        // NVIDIA's NCCL ignores the variable.
        nccl.solo().destroy().unwrap();
    });
}

#[test]
fn an_abort_scope_is_found_in_nccls_configuration_file_too() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("nccl.conf");
    std::fs::write(&file, "NCCL_DEBUG=WARN\nNCCL_COMM_ABORT_SCOPE=none\n").unwrap();
    Ranks::processes(&[1]).env("NCCL_CONF_FILE", file.to_str().unwrap()).run(|| {
        let (_nccl, path) = stand_in("-O1");
        let result = builder(0).build_with(open("ncclx", &path).unwrap());
        assert_error(result, InvalidConfig, "=none, NCCLX's abort does nothing");
    });
}
