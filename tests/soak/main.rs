//! Seeded jobs with random operations, groups, newcomers, faults and disturbances. `SOAK_JOBS` sets how
//! many, and `SOAK_SEED` the first seed. No process may outlive its job, and segments go with their processes.

mod disturbances;
mod faults;
mod plan;
mod rank;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use rankwise_tests::{Ranks, job_folder};

use crate::plan::Plan;
use crate::rank::run_rank;

const JOBS_AT_ONCE: usize = 6;

fn env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.trim().parse().unwrap())
}

#[test]
fn soak() {
    let first_seed = env_number("SOAK_SEED", 0);
    let is_rank = job_folder().is_some();
    if is_rank {
        Ranks::default().run(|| run_rank(&Plan::new(first_seed)));
        return;
    }
    let end_seed = first_seed + env_number("SOAK_JOBS", 40);
    let next_seed = AtomicU64::new(first_seed);
    let failed = Mutex::new(Vec::new());
    let run_jobs = || loop {
        let seed = next_seed.fetch_add(1, Ordering::Relaxed);
        if seed >= end_seed {
            return;
        }
        let outcome = std::panic::catch_unwind(|| launch_job(seed));
        if outcome.is_err() {
            failed.lock().unwrap().push(seed);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..JOBS_AT_ONCE {
            // `Ranks` takes the name of the test to run from the name of the launching thread.
            std::thread::Builder::new().name("soak".into()).spawn_scoped(scope, run_jobs).unwrap();
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "these seeds failed");
}

fn launch_job(seed: u64) {
    let plan = Plan::new(seed);
    let mut ranks = Ranks::processes(&[plan.size]).env("SOAK_SEED", &seed.to_string());
    if plan.respawns {
        ranks = ranks.respawning(1);
    } else if plan.fault.is_fatal() {
        ranks = ranks.losing(&[plan.culprit]);
    }
    ranks.run(|| unreachable!("only a rank runs the body"));
}
