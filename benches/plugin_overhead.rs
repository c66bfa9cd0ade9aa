//! What the plugin boundary adds to a call: `shm` linked and loaded, taking turns in one process.
//! There is one rank, so that no wait for a peer hides the difference.

mod median;

use std::error::Error;
use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use rankwise::{Device, ProcessGroup, ReduceOp, Result};

use crate::median::median;

const TARGET_NS: f64 = 30.0;
const CALLS: u32 = 10_000;
const ROUNDS: usize = 301;

type Call = fn(&ProcessGroup) -> Result<()>;

const OPERATIONS: [(&str, Call); 3] = [
    ("barrier", ProcessGroup::barrier),
    ("all_reduce", |group| group.all_reduce(black_box(&mut [1.0_f32; 2]), ReduceOp::Sum)),
    ("all_to_all_uneven", |group| group.all_to_all_uneven(&[1], &[1], black_box(&mut [0]), &[1])),
];

struct Round {
    linked_ns: f64,
    loaded_ns: f64,
}

/// The mean time of one call, over a batch.
fn nanoseconds(group: &ProcessGroup, call: Call) -> Result<f64> {
    let start = Instant::now();
    (0..CALLS).try_for_each(|_| call(group))?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS))
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let plugin = std::env::args().nth(1).ok_or("usage: plugin-overhead ./libshm_plugin.so")?;
    let group = |backend: &str| ProcessGroup::builder(Device::host()).backend(backend).build();
    let linked = group("shm")?;
    let loaded = group(&plugin)?;
    let mut is_met = true;
    println!("{:20} {:>8} {:>8} {:>8}", "ns a call", "linked", "loaded", "added");
    for (name, call) in OPERATIONS {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            let linked_ns = nanoseconds(&linked, call)?;
            let loaded_ns = nanoseconds(&loaded, call)?;
            rounds.push(Round { linked_ns, loaded_ns });
        }
        let linked = median(rounds.iter().map(|round| round.linked_ns));
        let loaded = median(rounds.iter().map(|round| round.loaded_ns));
        let added = median(rounds.iter().map(|round| round.loaded_ns - round.linked_ns));
        println!("{name:20} {linked:8.1} {loaded:8.1} {added:8.1}");
        is_met &= added <= TARGET_NS;
    }
    println!("at most {TARGET_NS} ns added: {}", if is_met { "met" } else { "MISSED" });
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
