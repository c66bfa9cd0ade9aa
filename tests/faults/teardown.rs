//! Backends whose own abort or destroy never returns.

use rankwise::ErrorKind::Aborted;
use rankwise::ReduceOp;

use crate::harness::*;

#[test]
fn waiters_are_released_when_the_backends_abort_hangs() {
    faulty(2, "abort-blocks").run(|| {
        let group = world();
        if rank() == 0 {
            mark_fault();
            group.abort("on purpose");
        }
        assert_blames(group.barrier(), Aborted, &[0], &[]);
        drop(group);
        record_detection_time();
    });
}

#[test]
fn work_fails_when_the_backends_abort_never_releases_the_stream() {
    let backend = format!("{}:abort-blocks", rankwise_tests::plugin("sim-accelerator"));
    shm(2).env("RANKWISE_BACKEND", &backend).run(|| {
        let group = world();
        if rank() == 0 {
            let work = group.start().all_reduce(buffer(&group, &[1]), ReduceOp::Sum).unwrap();
            set_flag("queued");
            assert_blames(work.wait(), Aborted, &[1], &[]);
        } else {
            wait_for_flag("queued", [0]);
            mark_fault();
            group.abort("on purpose");
        }
        drop(group);
        record_detection_time();
    });
}

#[test]
fn destroy_warns_and_succeeds_when_the_backends_destroy_hangs() {
    faulty(2, "destroy-blocks").run(|| {
        let log = capture_logs();
        let group = world();
        mark_fault();
        group.destroy().unwrap();
        drop(group);
        record_detection_time();
        assert!(log().contains("faulty has not destroyed it"), "{}", log());
    });
}
