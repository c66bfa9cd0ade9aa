//! Registered memory and coalesced calls on the `nccl` backend, against the stand-in library.

use std::sync::Arc;
use std::time::Duration;

use rankwise::ErrorKind::{Aborted, Backend, InvalidArgument, Mismatch, Timeout};
use rankwise::ReduceOp::{Max, Sum};
use rankwise::{AnyBackend, CommBackend, ProcessGroup, Result};
use rankwise_backend::{DeviceRuntime, Init, Launch, Layer, LayerComm, Layered, Op};
use rankwise_tests::{assert_error, wait_until};

use crate::nccl_stand_in::{BLOCK, IN_PROGRESS, Member, StandIn, floats, pair};

/// The stand-in moves no data, and `alloc` gathers the ranks' arguments. So this layer answers an all-gather
/// as if all ranks had this rank's input.
struct Echo;

// SAFETY: it overrides only `launch`, which fills an output from its input or passes the launch on.
unsafe impl Layer for Echo {
    const NAME: &str = "echo";
    type State = Arc<dyn DeviceRuntime>;

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn new_state(&self, init: &Init<'_>) -> Result<Self::State> {
        Ok(Arc::clone(init.device.unwrap()))
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<Self::State>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let Op::AllGather { input, output, parts } = *launch.op else {
            // SAFETY: the launch is passed on unchanged.
            return unsafe { inner.launch(&comm.inner, launch) };
        };
        for part in parts.split(output, 2) {
            // SAFETY: `alloc` gathers out of place, and the buffers stay valid until the stream has got there.
            unsafe { comm.state.copy(part.ptr(), input.ptr(), input.byte_len(), launch.stream) }?;
        }
        Ok(())
    }
}

const WITH_WINDOWS: &str = "-DVERSION=22907";

type Group = ProcessGroup<Layered<Echo>>;

fn two_ranks(nccl: &StandIn) -> [Group; 2] {
    pair([0, 1].map(|gpu| Member { gpu, backend: Layered::new(Echo, nccl.backend()) }))
        .map(Result::unwrap)
}

/// The calls after both ranks' inits.
fn calls(nccl: &StandIn) -> String {
    nccl.journal()[2..].join("; ")
}

#[test]
fn memory_is_registered_in_the_best_way_that_the_version_has() {
    for (flags, expected) in [
        (&[WITH_WINDOWS][..], "alloc 40; window 40 flags=1"),
        (&[WITH_WINDOWS, "-DDECLINES_WINDOWS"], "alloc 40; window 40 flags=1; register 40"),
        (&["-DVERSION=22809"], "alloc 40; register 40"),
    ] {
        for is_nonblocking in [false, true] {
            let nccl = StandIn::new(flags);
            let [group, _peer] = two_ranks(&nccl);
            if is_nonblocking {
                nccl.inject("window", IN_PROGRESS);
            }
            assert_eq!(group.alloc::<f32>(10).unwrap().to_vec::<f32>().unwrap(), [0.0; 10]);
            assert_eq!(calls(&nccl), expected);
        }
    }
}

#[test]
fn a_version_without_the_allocator_gives_ordinary_memory() {
    let nccl = StandIn::new(&["-DVERSION=21803"]);
    let [group, _peer] = two_ranks(&nccl);
    let before = nccl.journal();
    assert_eq!(group.alloc::<f32>(10).unwrap().len(), 10);
    assert_eq!(nccl.journal(), before);
}

#[test]
fn dropped_memory_is_freed_by_the_next_alloc_and_no_sooner() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, _peer] = two_ranks(&nccl);
    let _kept = group.alloc::<u8>(1).unwrap();
    drop(group.alloc::<u8>(2).unwrap());
    // This lets the stream pass the drop.
    floats(&group, 1).to_vec::<f32>().unwrap();
    assert!(!calls(&nccl).contains("free"));
    let _last = group.alloc::<u8>(3).unwrap();
    assert!(
        calls(&nccl).ends_with("deregister 2; free 2; alloc 3; window 3 flags=1"),
        "{}",
        calls(&nccl)
    );
    assert_eq!(calls(&nccl).matches("free").count(), 1);
}

#[test]
fn memory_that_outlives_its_group_is_deregistered_before_the_finalize_and_freed_with_its_buffer() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, peer] = two_ranks(&nccl);
    let buffers = [group.alloc::<u8>(7).unwrap(), peer.alloc::<u8>(7).unwrap()];
    group.destroy().unwrap();
    drop((group, peer));
    assert!(
        calls(&nccl).ends_with("deregister 7; finalize; destroy; deregister 7; finalize; destroy")
    );
    assert_eq!(buffers[0].to_vec::<u8>().unwrap(), [0; 7]);
    drop(buffers);
    wait_until(|| calls(&nccl).ends_with("destroy; free 7; free 7"));
}

#[test]
fn after_an_abort_memory_is_freed_without_touching_the_communicator() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, peer] = two_ranks(&nccl);
    let buffer = group.alloc::<u8>(7).unwrap();
    group.abort("on purpose");
    drop((buffer, group, peer));
    nccl.wait_for("free 7");
    assert!(!calls(&nccl).contains("deregister"));
}

#[test]
fn the_buffers_of_a_failed_group_can_be_read_but_no_other_group_takes_them() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, _peer] = two_ranks(&nccl);
    let mut buffer = group.alloc::<u8>(7).unwrap();
    group.abort("on purpose");
    assert_error(group.all_reduce(&mut buffer, Sum), Aborted, "on purpose");
    let other = nccl.solo();
    assert_error(other.all_reduce(&mut buffer, Sum), InvalidArgument, "a group that has failed");
    assert_eq!((buffer.to_vec::<u8>().unwrap(), other.check()), (vec![0; 7], Ok(())));
}

#[test]
fn freeing_in_an_alloc_is_held_to_the_timeout() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, _peer] = two_ranks(&nccl);
    drop(group.alloc::<u8>(7).unwrap());
    floats(&group, 1).to_vec::<f32>().unwrap();
    nccl.inject("deregister", BLOCK);
    assert_error(group.with_timeout(Duration::from_secs(1)).alloc::<u8>(0), Timeout, "");
    nccl.wait_for("abort");
}

#[test]
fn an_abort_releases_a_registration_that_waits_for_a_peer() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, _peer] = two_ranks(&nccl);
    nccl.inject("window", BLOCK);
    std::thread::scope(|scope| {
        let alloc = scope.spawn(|| group.alloc::<u8>(7));
        nccl.wait_for("window 7 flags=1");
        group.abort("on purpose");
        assert_error(alloc.join().unwrap(), Aborted, "on purpose");
    });
    nccl.wait_for("abort");
}

#[test]
fn a_failed_registration_names_the_call() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, _peer] = two_ranks(&nccl);
    nccl.inject("window", 3);
    let error = assert_error(group.alloc::<u8>(7), Backend, "ncclCommWindowRegister");
    assert!(error.message().contains("alloc at tests/device/nccl_memory.rs"), "{error}");
}

#[test]
fn buffers_from_different_allocs_are_a_mismatch() {
    let nccl = StandIn::new(&[WITH_WINDOWS]);
    let [group, peer] = two_ranks(&nccl);
    let mut own = [(); 2].map(|()| group.alloc::<f32>(4).unwrap());
    let mut peers = [(); 2].map(|()| peer.alloc::<f32>(4).unwrap());
    group.all_reduce(&mut own[0], Sum).unwrap();
    peer.all_reduce(&mut peers[1], Sum).unwrap();
    wait_until(|| group.check().is_err());
    let error = assert_error(group.check(), Mismatch, "f32[4], buffer from alloc 1");
    for text in ["f32[4], buffer from alloc 2", "from the same call of alloc"] {
        assert!(error.message().contains(text), "{error}");
    }
}

#[test]
fn coalesced_calls_are_one_nccl_group_and_what_nccl_lacks_comes_after() {
    for is_nonblocking in [false, true] {
        let nccl = StandIn::new(&["-DVERSION=22703"]);
        let [group, _peer] = nccl.pair([0, 1]).map(Result::unwrap);
        if is_nonblocking {
            nccl.inject("*", IN_PROGRESS);
        }
        let [mut first, mut second, input, mut output] =
            [3, 5, 4, 4].map(|len| floats(&group, len));
        let result = group.coalesce(|calls| {
            calls.all_reduce(&mut first, Max);
            calls.all_to_all(&input, &mut output);
            calls.broadcast(&mut second, 1);
        });
        result.unwrap();
        let expected = "group {; all_reduce count=3 type=7 arg=2; broadcast count=5 type=7 arg=1; }; \
                        group {; send count=2 type=7 peer=1; recv count=2 type=7 peer=1; }";
        assert_eq!(calls(&nccl), expected);
    }
}

#[test]
fn a_coalesced_call_that_nccl_refuses_does_not_leave_the_group_open() {
    let nccl = StandIn::new(&[]);
    let group = nccl.solo();
    nccl.inject("all_reduce", 3);
    let mut buffer = floats(&group, 3);
    assert_error(
        group.coalesce(|calls| calls.all_reduce(&mut buffer, Sum)),
        Backend,
        "ncclAllReduce",
    );
    assert_eq!(nccl.journal()[1..4].join("; "), "group {; all_reduce count=3 type=7 arg=0; }");
}
