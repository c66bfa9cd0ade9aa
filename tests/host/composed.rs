//! What composed collectives promise beyond the conformance suite.

use std::cell::Cell;
use std::ffi::OsStr;

use rankwise::ReduceOp::{Avg, Sum};
use rankwise::{AnyBackend, BackendInfo, CommBackend, ErrorKind, ProcessGroup, Result, Shm, bf16};
use rankwise_backend::{Direction, Init, Launch, Op, PYTORCH_HINT};
use rankwise_tests::threads;

/// What one rank has launched.
#[derive(Clone, Copy, Debug, Default)]
struct Traffic {
    rounds: usize,
    sends: usize,
    sent_bytes: usize,
}

thread_local! {
    static TRAFFIC: Cell<Traffic> = Cell::default();
}

/// `shm` with nothing but send and receive, which it counts.
#[derive(Default)]
struct Counting {
    shm: Shm,
    joins_pytorch: bool,
}

impl CommBackend for Counting {
    type Comm = <Shm as CommBackend>::Comm;

    fn open(_: Option<&OsStr>) -> Result<Self> {
        Ok(Self::default())
    }
    fn info(&self) -> BackendInfo {
        // The claim switches the desync check off, so only the transfers can show a mismatch.
        let info = BackendInfo::new("counting", "1").with_compares_calls(true);
        info.with_hints(self.joins_pytorch.then_some(PYTORCH_HINT))
    }
    fn create(&self, init: &Init<'_>) -> Result<Self::Comm> {
        self.shm.create(init)
    }
    fn destroy(&self, comm: &Self::Comm) -> Result<()> {
        self.shm.destroy(comm)
    }
    fn abort(&self, comm: &Self::Comm) {
        self.shm.abort(comm);
    }
    unsafe fn launch(&self, comm: &Self::Comm, launch: &Launch<'_>) -> Result<()> {
        let Op::Transfers(transfers) = launch.op else { panic!("{:?}", launch.op) };
        let mut traffic = TRAFFIC.get();
        traffic.rounds += 1;
        for send in transfers.iter().filter(|one| one.direction == Direction::Send) {
            traffic.sends += 1;
            traffic.sent_bytes += send.buffer.byte_len();
        }
        TRAFFIC.set(traffic);
        // SAFETY: `comm` and `launch` reach the backend that created `comm` unchanged.
        unsafe { self.shm.launch(comm, launch) }
    }
}

fn counting() -> AnyBackend {
    AnyBackend::new(Counting::default())
}

/// Makes the collective called `name`, whose longest buffer has `len` elements of `f32`.
fn call(group: &ProcessGroup, name: &str, len: usize) -> Result<()> {
    let mut whole = vec![1.0_f32; len];
    let mut part = vec![1.0_f32; len / group.size()];
    match name {
        "barrier" => group.barrier(),
        "all_reduce" => group.all_reduce(&mut whole, Sum),
        "reduce" => group.reduce(&mut whole, Sum, 1),
        "broadcast" => group.broadcast(&mut whole, 1),
        "all_gather" => group.all_gather(&part, &mut whole),
        "reduce_scatter" => group.reduce_scatter(&whole, &mut part, Sum),
        "all_to_all" => group.all_to_all(&whole.clone(), &mut whole),
        _ => panic!("{name}"),
    }
}

fn traffic_of(group: &ProcessGroup, name: &str, len: usize) -> Traffic {
    TRAFFIC.take();
    call(group, name, len).unwrap();
    TRAFFIC.take()
}

/// A short call takes log p = 3 rounds of one message, and a long one of n bytes sends n (p - 1) / p in
/// each phase.
#[test]
fn eight_ranks_keep_the_textbook_bounds_on_rounds_and_bytes() {
    threads(counting(), 8, |group| {
        let check_short = |name, len, rounds, bytes| {
            let traffic = traffic_of(&group, name, len);
            let is_within =
                traffic.rounds <= rounds && traffic.sends <= rounds && traffic.sent_bytes <= bytes;
            assert!(traffic.rounds > 0 && is_within, "{name} of {len}: {traffic:?}");
        };
        let n = 256;
        check_short("barrier", 0, 3, 3 * 4);
        check_short("broadcast", n / 4, 3, 3 * n);
        check_short("all_gather", n / 4, 3, n * 7 / 8);
        check_short("all_to_all", n / 4, 3, 3 * n / 2);
        check_short("reduce_scatter", n / 4, 3, 3 * n / 2);
        // Rank order needs all operands in one place, so these have the bytes of an all-gather of them.
        check_short("all_reduce", n / 4, 3, 7 * n);
        check_short("reduce", n / 4, 3, 7 * n);
        let n = 16 << 10;
        check_short("all_reduce", n / 4, 6, 3 * n / 2 + n * 7 / 8);

        let n = 8 << 20;
        let check_long = |name, rounds, bytes| {
            let traffic = traffic_of(&group, name, n / 4);
            assert!(traffic.rounds <= rounds && traffic.sent_bytes <= bytes, "{name}: {traffic:?}");
        };
        check_long("all_gather", 1, n * 7 / 8);
        check_long("all_to_all", 1, n * 7 / 8);
        // A reduction of this size has four pieces, and a broadcast 32.
        check_long("reduce_scatter", 4, n * 7 / 8);
        check_long("all_reduce", 4 + 1, 2 * n * 7 / 8);
        check_long("reduce", 4 + 1, n);
        check_long("broadcast", 3 + 32 + 1, n + 3 * 4);
    });
}

#[test]
fn a_backend_that_can_join_pytorch_sends_each_part_of_an_all_to_all_by_itself() {
    let backend = AnyBackend::new(Counting { joins_pytorch: true, ..Counting::default() });
    threads(backend, 8, |group| {
        let Traffic { rounds, sends, sent_bytes } = traffic_of(&group, "all_to_all", 8);
        assert_eq!([rounds, sends, sent_bytes], [1, 7, 7 * 4]);
    });
}

/// The bits of each reduction's result, from values whose sum depends on the order of addition.
fn reduced_bits(group: &ProcessGroup, len: usize) -> Vec<u32> {
    let rank = group.rank();
    let value = |index: usize| {
        ((index * 7 + rank * 13) as f32).sin() * 10_f32.powi(((index + rank * 3) % 7) as i32 - 3)
    };
    let input: Vec<_> = (0..len).map(value).collect();
    let (mut sum, mut on_root) = (input.clone(), input.clone());
    let mut part = vec![0.0; len / group.size()];
    let mut mean: Vec<_> = input.iter().copied().map(bf16::from_f32).collect();
    group.all_reduce(&mut sum, Sum).unwrap();
    group.reduce(&mut on_root, Sum, 1).unwrap();
    group.reduce_scatter(&input, &mut part, Sum).unwrap();
    group.all_reduce(&mut mean, Avg).unwrap();
    let mean = mean.into_iter().map(bf16::to_f32);
    sum.into_iter().chain(on_root).chain(part).chain(mean).map(f32::to_bits).collect()
}

#[test]
fn every_algorithm_gives_the_bits_of_shm() {
    for size in [2, 3, 6] {
        let results = |backend| {
            threads(backend, size, |group| {
                [6, 2400, 30_000, 900_006].map(|len| reduced_bits(&group, len))
            })
        };
        assert!(results(counting()) == results(AnyBackend::new(Shm::default())), "{size} ranks");
    }
}

#[test]
fn ranks_that_choose_different_algorithms_get_a_mismatch() {
    for name in ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
    {
        for [usual_len, odd_len] in [[5, 500_000], [500_000, 5], [2500, 5]] {
            threads(counting(), 5, move |group| {
                let len = if group.rank() == 3 { odd_len } else { usual_len };
                // A rank may be done before the odd one is met.
                let result = call(&group, name, len).and_then(|()| group.barrier());
                assert_eq!(result.unwrap_err().kind(), ErrorKind::Mismatch, "{name} of {len}");
            });
        }
    }
}
