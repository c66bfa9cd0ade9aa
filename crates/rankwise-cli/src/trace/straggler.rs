//! Finds the rank that the others keep waiting for.
//!
//! The fuzzer includes this file by its path, so it must not use the rest of this crate.

use std::collections::BTreeMap;
use std::fmt;

use rankwise::GroupDump;
use serde::Serialize;

/// A smaller delay may be only scheduling noise, or the skew between two machines' clocks.
const MIN_DELAY_NS: u64 = 1_000_000;
/// A rank must be late at least this often before it counts as a straggler.
const MIN_TIMES_LATE: usize = 5;

#[derive(Serialize)]
pub struct Straggler {
    rank: usize,
    /// In how many collectives the rank was late.
    times: usize,
    /// How many collectives could be compared.
    collectives: usize,
    /// The median time by which it started after the last of the other ranks.
    median_ms: f64,
}

/// When one rank started a collective. Arrivals sort by their time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Arrival {
    started_ns: u64,
    rank: usize,
}

/// The rank that was last in at least two thirds of the collectives in which any rank was late.
/// `dumps` are those of one group.
pub fn find(dumps: &[&GroupDump]) -> Option<Straggler> {
    let mut arrivals_by_collective = BTreeMap::<u64, Vec<Arrival>>::new();
    for dump in dumps {
        for operation in &dump.operations {
            if let Some(number) = operation.collective {
                let arrival = Arrival { started_ns: operation.started_ns, rank: dump.job_rank() };
                arrivals_by_collective.entry(number).or_default().push(arrival);
            }
        }
    }
    // A dump holds only the latest operations, so some collectives are missing from some dumps.
    arrivals_by_collective.retain(|_, arrivals| arrivals.len() == dumps.len());

    let mut delays_by_rank = BTreeMap::<usize, Vec<u64>>::new();
    for arrivals in arrivals_by_collective.values_mut() {
        arrivals.sort_unstable();
        let [.., second_last, last] = arrivals[..] else { continue };
        let delay_ns = last.started_ns - second_last.started_ns;
        if delay_ns >= MIN_DELAY_NS {
            delays_by_rank.entry(last.rank).or_default().push(delay_ns);
        }
    }

    let total_times: usize = delays_by_rank.values().map(Vec::len).sum();
    for (rank, mut delays) in delays_by_rank {
        let times = delays.len();
        if times >= MIN_TIMES_LATE && 3 * times >= 2 * total_times {
            delays.sort_unstable();
            let median_ms = delays[times / 2] as f64 / 1e6;
            let collectives = arrivals_by_collective.len();
            return Some(Straggler { rank, times, collectives, median_ms });
        }
    }
    None
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, times, collectives, median_ms } = self;
        write!(
            f,
            "rank {rank} is habitually late: by a median of {median_ms:.1} ms, in {times} of {collectives} collectives"
        )
    }
}
