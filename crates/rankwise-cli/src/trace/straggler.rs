//! Finds the rank that the others keep waiting for.

use std::collections::BTreeMap;
use std::fmt;

use rankwise::GroupDump;
use serde::Serialize;

/// Less than this is the scheduler's noise, or the difference between two machines' clocks.
const LEAST_DELAY_NS: u64 = 1_000_000;
const LEAST_TIMES: usize = 5;

#[derive(Serialize)]
pub struct Latecomer {
    rank: usize,
    times: usize,
    collectives: usize,
    /// Behind the last of the others.
    median_ms: f64,
}

/// The rank that was last in two thirds of the collectives in which any was late.
pub fn find(dumps: &[&GroupDump]) -> Option<Latecomer> {
    let mut arrivals = BTreeMap::<u64, Vec<(u64, usize)>>::new();
    for dump in dumps {
        for operation in &dump.operations {
            if let Some(number) = operation.collective {
                arrivals.entry(number).or_default().push((operation.started_ns, dump.job_rank()));
            }
        }
    }
    arrivals.retain(|_, ranks| ranks.len() == dumps.len());
    let mut delays = BTreeMap::<usize, Vec<u64>>::new();
    for ranks in arrivals.values_mut() {
        ranks.sort_unstable();
        if let [.., (before, _), (last, rank)] = ranks[..]
            && last - before >= LEAST_DELAY_NS
        {
            delays.entry(rank).or_default().push(last - before);
        }
    }
    let all: usize = delays.values().map(Vec::len).sum();
    let (rank, mut own) =
        delays.into_iter().find(|(_, own)| own.len() >= LEAST_TIMES && 3 * own.len() >= 2 * all)?;
    own.sort_unstable();
    let median_ms = own[own.len() / 2] as f64 / 1e6;
    Some(Latecomer { rank, times: own.len(), collectives: arrivals.len(), median_ms })
}

impl fmt::Display for Latecomer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, times, collectives, median_ms } = self;
        write!(
            f,
            "rank {rank} is habitually late: by a median of {median_ms:.1} ms, in {times} of {collectives} collectives"
        )
    }
}
