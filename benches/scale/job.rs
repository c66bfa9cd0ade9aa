//! One job, whose ranks are threads of this process, and the measurements that are taken on it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use rankwise::{Device, ErrorKind, ProcessGroup, TcpStore};

use crate::rank::{CountingStore, Meter, NoData};
use crate::server::Server;

/// Far longer than anything should take.
const TIMEOUT: Duration = Duration::from_secs(120);
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Job {
    pub groups: Vec<ProcessGroup<NoData>>,
    meters: Vec<Arc<Meter>>,
    pub seconds_to_join: f64,
    /// The mean over the ranks.
    pub requests_to_join: f64,
}

/// The load that a job puts on the store.
pub struct Load {
    pub requests_per_rank_and_second: f64,
    pub server_us_per_request: f64,
}

/// How a job reacted to a fault.
pub struct Detection {
    /// The time until every rank but the culprit had failed.
    pub seconds: f64,
    /// How many of those ranks did not blame the culprit alone, with the right kind of error.
    pub wrong_errors: usize,
}

impl Job {
    pub fn join(server: &Server, size: usize) -> Self {
        let meters: Vec<Arc<Meter>> = (0..size).map(|_| Arc::default()).collect();
        let join = |rank: usize| {
            let meter = &meters[rank];
            let store = TcpStore::connect(("127.0.0.1", server.port), TIMEOUT).unwrap();
            let store = Arc::new(CountingStore { store, meter: Arc::clone(meter) });
            let builder = ProcessGroup::builder(Device::host()).rank(rank, size, store);
            let builder = builder.timeout(TIMEOUT).heartbeat_timeout(HEARTBEAT_TIMEOUT);
            let group = builder.build_with(NoData).unwrap();
            (group, meter.requests.load(Relaxed))
        };
        let joined = run_concurrently((0..size).collect(), join);
        let (groups, requests): (_, Vec<_>) = joined.results.into_iter().unzip();
        let requests_to_join = requests.iter().sum::<u64>() as f64 / size as f64;
        Self { groups, meters, seconds_to_join: joined.seconds, requests_to_join }
    }

    fn requests_per_rank(&self) -> f64 {
        let all: u64 = self.meters.iter().map(|meter| meter.requests.load(Relaxed)).sum();
        all as f64 / self.meters.len() as f64
    }

    /// Measures the load on `server` while `activity` runs.
    pub fn load(&self, server: &Server, activity: impl FnOnce()) -> Load {
        let start = Instant::now();
        let requests_before = self.requests_per_rank();
        let server_seconds_before = server.seconds_used();
        activity();
        let requests = self.requests_per_rank() - requests_before;
        let server_seconds = server.seconds_used() - server_seconds_before;
        Load {
            requests_per_rank_and_second: requests / start.elapsed().as_secs_f64(),
            server_us_per_request: 1e6 * server_seconds / (requests * self.meters.len() as f64),
        }
    }

    /// Destroys the group on every rank, and returns the requests per rank that this took.
    pub fn leave(mut self) -> f64 {
        let before = self.requests_per_rank();
        run_concurrently(std::mem::take(&mut self.groups), |group| group.destroy().unwrap());
        self.requests_per_rank() - before
    }

    /// Runs `inject` on every rank, and waits until every rank but `culprit` has failed.
    pub fn detect_fault(
        self,
        culprit: usize,
        kind: ErrorKind,
        inject: impl Fn(&ProcessGroup<NoData>, &Meter) + Sync,
    ) -> Detection {
        let start = Instant::now();
        let ranks = self.groups.iter().zip(&self.meters).collect();
        run_concurrently(ranks, |(group, meter)| inject(group, meter));
        let mut wrong_errors = 0;
        for group in self.groups.iter().filter(|group| group.rank() != culprit) {
            let error = wait_for_error(group, start + TIMEOUT);
            if !error.is_some_and(|error| error.kind() == kind && error.ranks() == [culprit]) {
                wrong_errors += 1;
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        self.meters[culprit].is_cut_off.store(false, Relaxed);
        run_concurrently(self.groups, drop);
        Detection { seconds, wrong_errors }
    }
}

fn wait_for_error(group: &ProcessGroup<NoData>, deadline: Instant) -> Option<rankwise::Error> {
    loop {
        if let Err(error) = group.check() {
            return Some(error);
        }
        if Instant::now() > deadline {
            return None;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

struct Timed<R> {
    results: Vec<R>,
    /// The time until the last thread had finished.
    seconds: f64,
}

/// Runs `work` on a thread for each item. The threads all start at the same moment.
fn run_concurrently<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Timed<R> {
    let gate = Barrier::new(items.len() + 1);
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for item in items {
            threads.push(scope.spawn(|| {
                gate.wait();
                work(item)
            }));
        }
        let start = Instant::now();
        gate.wait();
        let results = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        Timed { results, seconds: start.elapsed().as_secs_f64() }
    })
}
