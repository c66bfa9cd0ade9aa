//! Every operation against the suite's reference, with ranks as threads and as processes.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rankwise::ErrorKind::{InvalidArgument, InvalidConfig};
use rankwise::{
    BackendInfo, CommBackend, DType, Device, Env, MemoryStore, ReduceOp, Result, Shm, Tcp,
};
use rankwise_backend::{Init, Launch, Op, Plugin};
use rankwise_conformance::Suite;
use rankwise_conformance::workload::{Operation, Workload};
use rankwise_tests::{
    DEADLINE, InterceptedStore, Ranks, assert_error, plugin, threads, within_deadline,
};

const SIZES: [usize; 5] = [1, 2, 3, 5, 8];

/// `shm` with nothing but send and receive, so that the group composes the rest.
#[derive(Clone, Copy, Default)]
struct TransfersOnly(Shm);

impl CommBackend for TransfersOnly {
    type Comm = <Shm as CommBackend>::Comm;

    fn open(_: Option<&OsStr>) -> Result<Self> {
        Ok(Self::default())
    }
    fn info(&self) -> BackendInfo {
        BackendInfo::new("transfers-only", "1")
    }
    fn create(&self, init: &Init<'_>) -> Result<Self::Comm> {
        self.0.create(init)
    }
    fn destroy(&self, comm: &Self::Comm) -> Result<()> {
        self.0.destroy(comm)
    }
    fn abort(&self, comm: &Self::Comm) {
        self.0.abort(comm);
    }
    unsafe fn launch(&self, comm: &Self::Comm, launch: &Launch<'_>) -> Result<()> {
        assert!(matches!(launch.op, Op::Transfers([_, ..])), "{:?}", launch.op);
        // SAFETY: the caller keeps the buffers valid for this launch, and `comm` and `launch` reach
        // the backend that created `comm` unchanged.
        unsafe { self.0.launch(comm, launch) }
    }
}

/// Two ranks take part in the large cases whatever the size of the job, so one size is enough.
fn suite(backend: impl CommBackend, ranks: usize) -> Suite {
    let suite = Suite::new(backend);
    if ranks == 3 { suite } else { suite.skip("large/") }
}

fn assert_conforms(backend: impl CommBackend + Copy, sizes: &[usize]) {
    for &ranks in sizes {
        let report = suite(backend, ranks).run_threads(ranks).unwrap();
        assert!(report.is_success(), "with {ranks} ranks:\n{report}");
    }
}

#[test]
fn shm_conforms_between_threads() {
    assert_conforms(Shm::default(), &SIZES);
}

#[test]
fn a_test_program_is_told_that_only_check_kills_processes() {
    let report = Suite::new(Shm::default()).only("kill/").run_threads(2).unwrap();
    assert_eq!((report.is_success(), report.skipped()), (false, 4));
    assert!(report.to_string().contains("run `rankwise check`"), "{report}");
}

#[test]
fn a_mistake_in_the_options_is_an_error_and_runs_no_case() {
    let suite = Suite::new(Shm::default());
    assert_error(suite.clone().tolerance(2.0).run_threads(2), InvalidArgument, "tolerance is 2");
    assert_error(suite.hint("colour", "red").run_threads(2), InvalidConfig, "no hint");
}

#[test]
fn a_stuck_case_is_reported_as_hung_though_the_runner_looks_late() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    let backend = Plugin::load(plugin("faulty").as_ref(), Some("hides-destroy".as_ref())).unwrap();
    let suite = Suite::new(backend).only("mismatch/call_after_a_peers_destroy").timeout(TIMEOUT);
    // The runner polls this key while it waits, so the delay keeps it away until after the timeout.
    let store = InterceptedStore::with_hook(Arc::new(MemoryStore::new()), |key| {
        if key.ends_with("/failure") {
            std::thread::sleep(TIMEOUT * 3 / 2);
        }
    });
    let report = within_deadline(move || {
        let run = |rank| suite.run_rank(rank, 2, store.clone(), Device::host(), |_| {}).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| run(1));
            run(0)
        })
    });
    assert!(report.to_string().contains("it hung for 1s"), "{report}");
}

#[test]
fn shm_conforms_between_processes() {
    Ranks::processes(&SIZES).run(|| {
        let env = Env::read().unwrap();
        let suite = suite(Shm::default(), env.size());
        let store = env.store(DEADLINE).unwrap();
        let report = suite.run_rank(env.rank(), env.size(), store, Device::host(), |_| {}).unwrap();
        assert!(report.is_success(), "{report}");
    });
}

#[test]
fn collectives_composed_from_transfers_conform() {
    assert_conforms(TransfersOnly::default(), &[1, 2, 5]);
}

#[test]
fn tcp_conforms_between_threads() {
    assert_conforms(Tcp::default(), &[2, 3, 8]);
}

fn workloads(ranks: usize) -> impl Strategy<Value = Workload> {
    // Small counts, and counts around the powers of two at which a backend changes its method.
    let near_a_power =
        (3..17_u32, 0..5_usize).prop_map(|(power, offset)| (1 << power) + offset - 2);
    let count = prop_oneof![0..70_usize, near_a_power, 0..100_000_usize];
    let choices =
        (select(Operation::ALL), any::<Index>(), select(DType::ALL), select(ReduceOp::ALL));
    (choices, count, 0..ranks, any::<usize>()).prop_map(
        |((operation, form, dtype, op), count, root, seed)| {
            let mut workload = Workload::new(operation, *form.get(operation.forms()), dtype, count);
            workload.reduction = if op.supports(dtype) { op } else { ReduceOp::Sum };
            workload.root = root;
            workload.seed = seed;
            workload
        },
    )
}

/// Runs whole sequences on one group, to catch state that one operation leaves behind for the next.
fn check_random_sequences(backend: impl CommBackend + Copy, cases: u32) {
    let jobs = select(&SIZES[..])
        .prop_flat_map(|ranks| (Just(ranks), prop::collection::vec(workloads(ranks), 1..12)));
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(2026),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&jobs, |(ranks, sequence)| {
        threads(backend, ranks, move |group| {
            for workload in &sequence {
                let mut trial = workload.prepare(&group).unwrap();
                trial.call(&group).unwrap();
                assert!(trial.wrong(&group).unwrap().iter().all(Vec::is_empty), "{workload}");
            }
        });
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn random_operations_on_shm_are_correct() {
    check_random_sequences(Shm::default(), 200);
}

#[test]
fn random_composed_operations_are_correct() {
    check_random_sequences(TransfersOnly::default(), 60);
}
