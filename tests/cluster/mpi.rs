//! The `mpi` plugin on both MPIs, within one machine.

use std::sync::Arc;
use std::time::Duration;

use rankwise::ErrorKind::{Mismatch, PeerLost, Timeout};
use rankwise::{AnyBackend, CommBackend, DType, Device, Env, ProcessGroup, RawBuffer, ReduceOp};
use rankwise::{Result, Store, Stream};
use rankwise_backend::{Deadline, Init, KeyValue, Launch, Op};
use rankwise_tests::{DEADLINE, assert_error, raise};
use rustix::process::Signal;

use crate::shell::*;

fn world() -> ProcessGroup {
    let group = ProcessGroup::from_env(Device::host()).unwrap();
    assert_eq!(group.backend_info().name, "mpi");
    group
}

/// Runs `body` in each of `ranks` processes, once for each MPI.
fn on_both_mpis(ranks: usize, body: impl FnOnce()) {
    if is_rank() {
        body();
        println!("the body has passed");
        return;
    }
    for mpi in [OPEN_MPI, MPICH] {
        let output = run(&format!("{} {} -n {ranks} {THIS_TEST}", mpi.backend(), mpi.run()));
        output.succeeded().assert_count("the body has passed", ranks);
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn the_mpi_backend_conforms() {
    for mpi in [OPEN_MPI, MPICH] {
        let script = format!(r#"{} {} -n 3 "$BIN/rankwise" check"#, mpi.backend(), mpi.run());
        let output = run(&script).succeeded();
        // The cases that kill and freeze need child processes, and those are no part of the MPI job.
        output.assert_count(" passed, 0 failed, 6 skipped", 1);
        output.assert_count("are not as many processes of one MPI job", 6);
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn counts_go_past_two_to_the_31() {
    on_both_mpis(2, || {
        let group = world();
        let len = (1 << 31) + 5;
        let mut data = vec![group.rank() as u8 + 1; len];
        let is_all =
            |data: &[u8], value| data.chunks(4096).all(|run| *run == [value; 4096][..run.len()]);
        group.broadcast(&mut data, 1).unwrap();
        data[len - 1] += group.rank() as u8;
        group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(is_all(&data[..len - 1], 4) && data[len - 1] == 5);
        data.fill(group.rank() as u8);
        match group.rank() {
            0 => group.send(&data, 1).unwrap(),
            _ => group.recv(&mut data, 0).unwrap(),
        }
        assert!(is_all(&data, 0));
    });
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn links_between_all_ranks_connect_at_once() {
    on_both_mpis(3, || {
        let group = world();
        for round in 0..5 {
            let group = group.subgroup(&[0, 1, 2]).unwrap();
            let peers = [1, 2].map(|distance| (group.rank() + distance) % 3);
            let links = peers.map(|peer| group.link(peer).unwrap());
            for link in &links {
                link.send(&vec![(group.rank() + round) as u64; 100_000]).unwrap();
            }
            for link in links {
                let mut data = vec![0_u64; 100_000];
                link.recv(&mut data).unwrap();
                assert_eq!(data, [(link.peer() + round) as u64; 100_000]);
            }
            group.destroy().unwrap();
        }
    });
}

/// The keys of one communicator, in the job's store.
struct PrefixedKeys {
    store: Arc<dyn Store>,
    prefix: &'static str,
}

impl KeyValue for PrefixedKeys {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(&format!("{}/{key}", self.prefix), value)
    }

    fn wait(&self, key: &str) -> Result<Vec<u8>> {
        self.store.wait(&format!("{}/{key}", self.prefix), DEADLINE).map(Option::unwrap)
    }
}

/// This calls the backend directly, because a group would stop the late rank from making its call.
#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_collective_that_completes_after_its_abort_leaves_the_buffer_alone() {
    on_both_mpis(2, || {
        let env = Env::read().unwrap();
        let mpi = AnyBackend::open(Some("mpi".as_ref())).unwrap();
        let [aborted, other] = ["given up", "other"].map(|name| {
            let keys = PrefixedKeys { store: env.store(DEADLINE).unwrap(), prefix: name };
            let deadline = Deadline::new(Some(DEADLINE));
            mpi.create(&Init::new(name, env.rank(), &[0, 1], &keys, &deadline)).unwrap()
        });
        let launch = |comm, op: Op<'_>, timeout| {
            let deadline = Deadline::new(Some(timeout));
            // SAFETY: `data` is the only buffer, and outlives every launch. The launches block, so
            // they never overlap, and `data` is read only after the last has returned.
            unsafe {
                mpi.launch(comm, &Launch::new(&op, 1, 0, &deadline, Stream(std::ptr::null_mut())))
            }
        };
        let mut data = vec![env.rank() as u8; 200_000];
        let buffer = RawBuffer::new(data.as_mut_ptr(), data.len(), DType::U8);
        let broadcast = Op::Broadcast { buffer, root: 1 };
        if env.rank() == 0 {
            assert_error(launch(&aborted, broadcast, Duration::from_millis(100)), Timeout, "");
            mpi.abort(&aborted);
        }
        launch(&other, Op::Barrier, DEADLINE).unwrap();
        if env.rank() == 1 {
            // Too large to be buffered, so this returns only once rank 0's MPI has taken it.
            launch(&aborted, broadcast, DEADLINE).unwrap();
        }
        launch(&other, Op::Barrier, DEADLINE).unwrap();
        assert!(data.iter().all(|&byte| byte == env.rank() as u8));
    });
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_mismatch_names_the_rank() {
    on_both_mpis(3, || {
        let group = world();
        for odd_len in [1, 100] {
            let group = group.subgroup(&[0, 1, 2]).unwrap();
            let mut data = vec![1.0_f32; if group.rank() == 2 { odd_len } else { 10 }];
            let result = group.all_reduce(&mut data, ReduceOp::Sum).and_then(|()| group.destroy());
            let error = assert_error(result, Mismatch, "disagree");
            assert_eq!(error.ranks(), [2]);
        }
    });
}

/// By default either launcher kills the others before they can hear of it.
#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_killed_rank_is_named_where_the_launcher_lets_the_others_live() {
    if is_rank() {
        let group = world();
        // Rank 1 may leave the barrier and die while a peer is still in it, so that can fail too.
        let barrier = group.barrier();
        if group.rank() == 1 {
            raise(Signal::KILL);
        }
        let all_reduce = |_| group.all_reduce(&mut [1], ReduceOp::Max);
        let result = barrier.and_then(|()| (0..).try_for_each(all_reduce));
        println!("blamed {:?}", assert_error(result, PeerLost, "was killed").ranks());
        return;
    }
    for transport in ["self,sm", "self,tcp --mca btl_tcp_if_include lo"] {
        let launcher = OPEN_MPI.run().replace("self,sm", transport);
        let script = format!("{} {launcher} --with-ft ulfm -n 3 {THIS_TEST}", OPEN_MPI.backend());
        run(&script).assert_count("blamed [1]", 2);
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_rank_may_exit_long_before_the_others_and_without_a_destroy() {
    on_both_mpis(2, || {
        let group = world();
        group.barrier().unwrap();
        if group.rank() == 1 {
            println!("the body has passed");
            std::process::exit(0);
        }
        std::thread::sleep(Duration::from_secs(4));
    });
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn under_another_launcher_the_error_names_the_mpirun_to_use() {
    let output = run(&format!("{} {TRAIN} --ranks 2", MPICH.backend()));
    assert!(!output.is_success);
    output.assert_count("start them with the mpirun of MPICH", 2);
}

/// MPICH's launcher ends the job as soon as one process exits without finalising its PMI connection.
#[test]
#[ignore = "`just test-cluster` runs it"]
fn mpichs_launcher_lets_a_rank_outlive_another() {
    let rank = r#"sh -c '"$BIN/rankwise" check abort/ && sleep $PMI_RANK && echo outlived'"#;
    let output = run(&format!("{} {} -n 2 {rank}", MPICH.backend(), MPICH.run()));
    output.succeeded().assert_count("outlived", 2);
}
