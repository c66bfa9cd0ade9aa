//! What `shm` promises beyond the conformance suite.

use std::os::unix::fs::MetadataExt;

use rankwise::ReduceOp::{Avg, Max, Min, Prod, Sum};
use rankwise::{Device, ErrorKind, ProcessGroup, Shm, bf16, f16};
use rankwise_tests::{Ranks, assert_error, threads};

/// Values of very different sizes, whose sum depends on the order of addition.
fn order_sensitive_values(rank: usize, len: usize) -> Vec<f32> {
    let value = |index: usize| {
        ((index * 7 + rank * 13) as f32).sin() * 10_f32.powi(((index + rank * 3) % 7) as i32 - 3)
    };
    (0..len).map(value).collect()
}

#[test]
fn sums_are_added_in_rank_order_at_every_size_and_on_every_rank() {
    const RANKS: usize = 5;
    threads(Shm::default(), RANKS, |group| {
        for len in [5, 100, 3000, 200_005] {
            let all = (0..RANKS).map(|rank| order_sensitive_values(rank, len));
            let expected =
                all.reduce(|sum, next| sum.iter().zip(next).map(|(a, b)| a + b).collect()).unwrap();
            let own = order_sensitive_values(group.rank(), len);

            let mut sum = own.clone();
            group.all_reduce(&mut sum, Sum).unwrap();
            assert!(sum == expected, "all_reduce of {len}");

            let mut part = vec![0.0; len / RANKS];
            group.reduce_scatter(&own, &mut part, Sum).unwrap();
            assert!(part == expected[group.rank() * part.len()..][..part.len()], "part of {len}");
        }
    });
}

#[test]
fn half_precision_accumulates_in_f32() {
    threads(Shm::default(), 3, |group| {
        for len in [1, 50_000] {
            // In their own types, the ones would be lost and the sum of the large values overflow.
            let mut small = vec![bf16::from_f32([256.0, 1.0, 1.0][group.rank()]); len];
            let mut large = vec![f16::from_f32(60_000.0); len];
            group.all_reduce(&mut small, Sum).unwrap();
            group.all_reduce(&mut large, Avg).unwrap();
            assert!(small.iter().all(|x| x.to_f32() == 258.0));
            assert!(large.iter().all(|x| x.to_f32() == 60_000.0));
        }
    });
}

#[test]
fn a_nan_gives_the_same_bits_whichever_rank_holds_it() {
    threads(Shm::default(), 3, |group| {
        for (op, len) in [Min, Max, Sum, Prod].into_iter().flat_map(|op| [(op, 3), (op, 30_001)]) {
            let nan = f32::from_bits(0xffc0_1234 + group.rank() as u32);
            let mut data: Vec<_> =
                (0..len).map(|index| if index % 3 == group.rank() { nan } else { 1.0 }).collect();
            group.all_reduce(&mut data, op).unwrap();
            assert!(data.iter().all(|x| x.to_bits() == 0x7fc0_0000), "{op} of {len}");
        }
    });
}

#[derive(Debug)]
struct Mapping {
    bytes: u64,
    name: String,
}

/// This process's shared mappings. It also checks that no other user can open them.
fn shared_mappings() -> Vec<Mapping> {
    let mut mappings = Vec::new();
    for line in std::fs::read_to_string("/proc/self/maps").unwrap().lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [range, permissions, _offset, _device, _inode, name @ ..] = &fields[..] else {
            panic!("cannot parse {line}");
        };
        if !permissions.ends_with('s') {
            continue;
        }
        // Following these links takes privileges, so the mode is checked only if the test has them.
        if let Ok(file) = std::fs::metadata(format!("/proc/self/map_files/{range}")) {
            assert!(file.mode() & 0o077 == 0, "{line} is open to others");
        }
        let (start, end) = range.split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
        mappings.push(Mapping { bytes: end - start, name: name.join(" ") });
    }
    mappings
}

/// Memory without a name cannot outlive its last process, however that ends.
#[test]
fn the_segment_is_small_private_and_anonymous_and_is_unmapped_with_the_group() {
    Ranks::processes(&[2]).run(|| {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        group.all_reduce(&mut vec![1_u8; 100 << 20], Sum).unwrap();
        let mappings = shared_mappings();
        let [segment] = &mappings[..] else { panic!("expected one mapping: {mappings:?}") };
        assert!(segment.bytes < 1 << 20, "{segment:?}");
        assert_eq!(segment.name, "/memfd:rankwise (deleted)");
        drop(group);
        // A background thread may still hold the group for a moment.
        while !shared_mappings().is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    });
}

#[test]
fn a_segment_that_cannot_be_allocated_is_an_error_on_every_rank() {
    Ranks::processes(&[2]).run(|| {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        // A limit on the size of files fails only the segment. One on descriptors would fail the store too,
        // whenever two threads need a connection at once.
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let env = rankwise::Env::read().unwrap();
        let before = getrlimit(Resource::Fsize);
        if env.rank() == 0 {
            setrlimit(Resource::Fsize, Rlimit { current: Some(4096), ..before }).unwrap();
        }
        let result = ProcessGroup::builder(Device::host()).env(env).build();
        setrlimit(Resource::Fsize, before).unwrap();
        assert_error(result, ErrorKind::System, "cannot allocate");
    });
}
