//! The real rendezvous and monitor with many ranks as threads, against our TCP store and PyTorch's.
//!
//! `scale PYTHON [RANKS...]`. Each rank has its own connections, and each server its own process.

mod job;
#[path = "../median.rs"]
mod median;
mod rank;
mod server;

use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rankwise::ErrorKind::{Mismatch, PeerLost, Timeout};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::job::Job;
use crate::median::median;
use crate::server::Server;

const ROUNDS: usize = 5;
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the load on the store is measured for.
const WINDOW: Duration = Duration::from_secs(4);
/// How much more a rank of the largest job may ask of the store than one of the smallest.
const MAX_GROWTH: f64 = 1.5;

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    // With no arguments, this is the process that `Server::ours` starts.
    let Some((python, sizes)) = args.split_first() else { return server::serve() };
    let sizes: Vec<usize> = sizes.iter().map(|size| size.parse().expect("a size")).collect();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();

    let columns: Vec<_> = sizes.iter().map(|&size| measure(python, size)).collect();
    let header = Vec::from_iter(sizes.iter().map(usize::to_string)).join(" | ");
    println!("| Ranks | {header} |\n|---|{}", "--:|".repeat(sizes.len()));
    let mut is_met = true;
    for (row, Figure { name, target, .. }) in columns[0].iter().enumerate() {
        let values = Vec::from_iter(columns.iter().map(|column| column[row].value));
        let holds = values.iter().all(|&value| match target {
            Target::None => true,
            Target::Flat => value <= MAX_GROWTH * values[0],
            Target::AtMost(limit) => value <= *limit,
        });
        let cells = Vec::from_iter(values.iter().map(|value| format!("{value:.2}"))).join(" | ");
        println!("| {name}{} | {cells} |", if holds { "" } else { " (MISSED)" });
        is_met &= holds;
    }
    if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

struct Figure {
    name: &'static str,
    value: f64,
    target: Target,
}

enum Target {
    None,
    /// The value may grow by [`MAX_GROWTH`] from the first job's.
    Flat,
    AtMost(f64),
}

/// What it took one job to join and to leave.
struct Lifecycle {
    seconds_to_join: f64,
    requests_to_join: f64,
    requests_to_leave: f64,
}

/// One job on each server.
struct Round {
    ours: Lifecycle,
    pytorchs: Lifecycle,
}

fn join_and_leave(server: &Server, size: usize) -> Lifecycle {
    let job = Job::join(server, size);
    Lifecycle {
        seconds_to_join: job.seconds_to_join,
        requests_to_join: job.requests_to_join,
        requests_to_leave: job.leave(),
    }
}

/// The table's column for jobs of `size` ranks.
fn measure(python: &str, size: usize) -> Vec<Figure> {
    let ours = Server::ours();
    let pytorchs = Server::pytorchs(python);
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        // The servers alternate in going first.
        if round.is_multiple_of(2) {
            let first = join_and_leave(&ours, size);
            rounds.push(Round { ours: first, pytorchs: join_and_leave(&pytorchs, size) });
        } else {
            let first = join_and_leave(&pytorchs, size);
            rounds.push(Round { ours: join_and_leave(&ours, size), pytorchs: first });
        }
    }
    let over_rounds = |pick: fn(&Round) -> f64| median(rounds.iter().map(pick));

    let job = Job::join(&ours, size);
    std::thread::sleep(Duration::from_secs(1));
    let idle = job.load(&ours, || std::thread::sleep(WINDOW));
    let busy = job.load(&ours, || {
        let start = Instant::now();
        while start.elapsed() < WINDOW {
            for group in &job.groups {
                group.barrier().unwrap();
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    });
    let silent = job.detect_fault(size / 2, PeerLost, |group, meter| {
        meter.is_cut_off.store(group.rank() == size / 2, Relaxed)
    });
    let mismatch = Job::join(&ours, size).detect_fault(size - 1, Mismatch, |group, _| {
        let _ =
            if group.rank() < size - 1 { group.barrier() } else { group.broadcast(&mut [0], 0) };
    });
    let stall = Job::join(&ours, size).detect_fault(size - 1, Timeout, |group, _| {
        if group.rank() < size - 1 {
            // The backend waits for nobody, but a destroy does.
            let _ = group.barrier().and_then(|()| group.with_timeout(STALL_TIMEOUT).destroy());
        }
    });

    let figure = |name, value, target| Figure { name, value, target };
    vec![
        figure("Seconds to join", over_rounds(|round| round.ours.seconds_to_join), Target::None),
        figure(
            "The same with PyTorch's server",
            over_rounds(|round| round.pytorchs.seconds_to_join),
            Target::None,
        ),
        figure(
            "Ratio",
            over_rounds(|round| round.ours.seconds_to_join / round.pytorchs.seconds_to_join),
            Target::AtMost(1.0),
        ),
        figure(
            "Requests per rank to join",
            over_rounds(|round| round.ours.requests_to_join),
            Target::Flat,
        ),
        figure(
            "Requests per rank to leave",
            over_rounds(|round| round.ours.requests_to_leave),
            Target::Flat,
        ),
        figure(
            "Requests per rank and second, idle",
            idle.requests_per_rank_and_second,
            Target::Flat,
        ),
        figure("The same amid collectives", busy.requests_per_rank_and_second, Target::Flat),
        figure("Server's µs per request", busy.server_us_per_request, Target::None),
        figure("Seconds until all name a silent rank", silent.seconds, Target::None),
        figure("The same for one that makes another call", mismatch.seconds, Target::None),
        figure("The same for one that makes none", stall.seconds, Target::None),
        figure(
            "Errors that did not name it alone",
            (silent.wrong_errors + mismatch.wrong_errors + stall.wrong_errors) as f64,
            Target::AtMost(0.0),
        ),
    ]
}
