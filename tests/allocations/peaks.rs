//! Memory grows no faster than its input. Each test has a process of its own, for the allocator's sake.

use std::ffi::OsStr;
use std::sync::Barrier;
use std::time::Duration;

use rankwise::{CommBackend, Device, Env, ErrorKind, ProcessGroup, ReduceOp, Result};
use rankwise_backend::{BackendInfo, Init, Launch, OpKind};
use rankwise_tests::{Ranks, assert_error, threads};

use crate::allocator::peak_bytes_of_any_thread;

#[test]
fn the_root_of_broadcast_bytes_holds_one_copy_beside_its_own() {
    const LEN: usize = 16 << 20;
    Ranks::processes(&[2]).run(|| {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        let bytes = vec![7; if group.rank() == 0 { LEN } else { 0 }];
        assert_eq!(group.broadcast_bytes(&bytes, 0).unwrap().len(), LEN);
        let copies = peak_bytes_of_any_thread() / LEN;
        assert_eq!(copies, 2);
    });
}

#[test]
fn a_composed_reduction_of_256_mib_adds_at_most_16_mib() {
    const BYTES: usize = 256 << 20;
    Ranks::processes(&[2, 3]).run(|| {
        let builder = ProcessGroup::builder(Device::host()).env(Env::read().unwrap());
        let group = builder.backend("tcp").build().unwrap();
        let size = group.size() as f32;
        assert!(size > 1.0);
        let mut data = vec![1.0_f32; BYTES / 4];
        group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == size));
        group.with_premul_factor(0.5).reduce(&mut data, ReduceOp::PreMulSum, 0).unwrap();
        assert!(group.rank() != 0 || data.iter().all(|&sum| sum == size * size / 2.0));
        let added = peak_bytes_of_any_thread() - BYTES;
        assert!(added <= 16 << 20, "{added}");
    });
}

/// A stand-in for a backend that takes a thousand ranks. Its barrier waits until it is given up.
#[derive(Clone)]
struct NeverCompletes;

impl CommBackend for NeverCompletes {
    type Comm = ();

    fn open(_: Option<&OsStr>) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> BackendInfo {
        BackendInfo::new("never-completes", "1")
            .with_ops([OpKind::Barrier])
            .with_compares_calls(true)
    }

    fn create(&self, _: &Init<'_>) -> Result<()> {
        Ok(())
    }

    fn destroy(&self, (): &()) -> Result<()> {
        Ok(())
    }

    fn abort(&self, (): &()) {}

    unsafe fn launch(&self, (): &(), launch: &Launch<'_>) -> Result<()> {
        loop {
            launch.deadline.check()?;
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

#[test]
fn a_diagnosis_needs_a_few_kilobytes_for_each_rank() {
    const RANKS: usize = 1024;
    static ALL_RANKS: Barrier = Barrier::new(RANKS);
    Ranks::processes(&[1]).run(|| {
        threads(NeverCompletes, RANKS, |group| {
            ALL_RANKS.wait();
            // Half of the ranks wait for the other half.
            if group.rank() % 2 == 0 {
                let result = group.with_timeout(Duration::from_secs(2)).barrier();
                assert_error(result, ErrorKind::Timeout, "no matching call");
            }
            ALL_RANKS.wait();
        });
        let bytes_per_rank = peak_bytes_of_any_thread() / RANKS;
        assert!(bytes_per_rank < 4000, "{bytes_per_rank}");
    });
}
