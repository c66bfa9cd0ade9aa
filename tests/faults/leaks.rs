//! A long job does not accumulate resources, and an idle one uses almost no processor time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rankwise::{Env, ErrorKind, Result, Store};
use rankwise_tests::grow_to;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::harness::*;

/// Counts the bytes in use, which the C library's own caches would blur.
struct CountingAllocator(AtomicUsize);

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator(AtomicUsize::new(0));

// SAFETY: every block comes from `System` and goes back to it unchanged, so `System` upholds the
// trait's contract. The counter neither allocates nor unwinds.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: `System` needs a layout of non-zero size, which this method's caller guarantees.
        unsafe { System.alloc(layout) }
    }
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller got `ptr` from `alloc` with this layout, so `System` allocated it.
        unsafe { System.dealloc(ptr, layout) }
    }
}

/// A store that remembers each key that this rank has written, until that key is found to be gone.
#[derive(Debug)]
struct KeyTrackingStore {
    inner: Arc<dyn Store>,
    written: Mutex<HashSet<String>>,
    /// If set, each key also goes into this file, which outlives a rank that is killed.
    shared_list: Option<File>,
}

impl KeyTrackingStore {
    fn track(&self, key: &str) {
        let is_new = self.written.lock().unwrap().insert(key.into());
        if is_new && let Some(mut list) = self.shared_list.as_ref() {
            list.write_all(format!("{key}\n").as_bytes()).unwrap();
        }
    }

    /// Counts the keys that other processes have listed as this rank's too.
    fn adopt_keys_in(&self, list: &Path) {
        let list = std::fs::read_to_string(list).unwrap();
        self.written.lock().unwrap().extend(list.lines().map(String::from));
    }

    /// How many of this rank's keys are still in the store.
    fn live_keys(&self) -> usize {
        let mut keys = self.written.lock().unwrap();
        keys.retain(|key| self.inner.get(key).unwrap().is_some());
        // The set's spare capacity would count as a leak on the heap.
        keys.shrink_to_fit();
        keys.len()
    }
}

impl Store for KeyTrackingStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.track(key);
        self.inner.set(key, value)
    }
    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.inner.wait(key, timeout)
    }
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.inner.get(key)
    }
    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.track(key);
        self.inner.add(key, amount)
    }
    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.track(key);
        self.inner.compare_set(key, expected, desired)
    }
    fn delete(&self, key: &str) -> Result<bool> {
        self.inner.delete(key)
    }
}

/// The resources that a rank holds.
#[derive(Debug)]
struct Usage {
    threads: usize,
    descriptors: usize,
    keys: usize,
    heap_kib: usize,
}

impl Usage {
    fn measure(store: &KeyTrackingStore) -> Self {
        let count = |folder| std::fs::read_dir(folder).unwrap().count();
        Self {
            threads: count("/proc/self/task"),
            descriptors: count("/proc/self/fd"),
            keys: store.live_keys(),
            heap_kib: HEAP.0.load(Relaxed) >> 10,
        }
    }

    /// Whether nothing has grown since `before`, apart from what is allowed to.
    fn is_flat_since(&self, before: &Self, heap_slack_kib: usize) -> bool {
        // The store's client keeps a connection for each thread that has used it at the same time.
        const DESCRIPTOR_SLACK: usize = 4;
        self.threads <= before.threads
            && self.descriptors <= before.descriptors + DESCRIPTOR_SLACK
            && self.keys <= before.keys
            && self.heap_kib <= before.heap_kib + heap_slack_kib
    }
}

/// A stretch of work, after which the usage must not have grown.
struct Phase {
    /// How many times a group, a split and a link are created, used and destroyed.
    rounds: usize,
    /// How many all-reduces run on the long-lived group.
    operations: usize,
    heap_slack_kib: usize,
}

fn assert_usage_stays_flat(ranks: rankwise_tests::Ranks) {
    ranks.run(|| {
        let inner = Env::read().unwrap().store(rankwise_tests::DEADLINE).unwrap();
        let store =
            Arc::new(KeyTrackingStore { inner, written: Mutex::default(), shared_list: None });
        let build = |name| builder().rank(rank(), 2, store.clone()).name(name).build().unwrap();
        let long_lived = build("lasting");
        let work = |rounds, operations| {
            for _ in 0..rounds {
                let group = build("brief");
                let child = long_lived.split(Some(0), 0).unwrap().unwrap();
                let link = child.link(1 - rank()).unwrap();
                link.send(&[1]).unwrap();
                link.recv(&mut [0]).unwrap();
                group.barrier().unwrap();
                group.destroy().unwrap();
                child.destroy().unwrap();
            }
            for _ in 0..operations {
                assert_eq!(sum(&long_lived, 1), Ok(2));
            }
        };
        let usage_after_a_pause = || {
            sleep_ms(1000);
            Usage::measure(&store)
        };
        work(10, 10);
        let mut before = usage_after_a_pause();

        // Tables keep their capacity, which comes to under 50 bytes a round.
        let tables_kib = 24;
        // Calls that wait for the desync check take up to 2.25 MiB, or about 2 bytes an operation.
        let call_log_kib = if long_lived.backend_info().compares_calls { 0 } else { 2304 };
        for phase in [
            Phase { rounds: 500, operations: 0, heap_slack_kib: tables_kib },
            Phase { rounds: 0, operations: 1_000_000, heap_slack_kib: tables_kib + call_log_kib },
        ] {
            work(phase.rounds, phase.operations);
            let mut after = usage_after_a_pause();
            // Keys are removed in the background, which can take a while.
            for _ in 0..30 {
                if after.is_flat_since(&before, phase.heap_slack_kib) {
                    break;
                }
                after = usage_after_a_pause();
            }
            eprintln!("{before:?}, then {after:?}");
            assert!(after.is_flat_since(&before, phase.heap_slack_kib));
            before = after;
        }
        file_barrier("end");
    });
}

#[test]
fn many_groups_and_operations_leave_nothing_behind() {
    assert_usage_stays_flat(shm(2));
}

#[test]
fn nothing_is_left_behind_when_the_desync_check_uses_the_store() {
    assert_usage_stays_flat(faulty(2, ""));
}

/// Rank 2 is killed in each round, and comes back.
fn assert_rounds_of_recovery_leave_nothing_behind(ranks: rankwise_tests::Ranks, rounds: i32) {
    const WARM_UP_ROUNDS: i32 = 5;
    let last_round = WARM_UP_ROUNDS + rounds;
    ranks.respawning(last_round as usize).run(|| {
        let env = Env::read().unwrap();
        let list = job_file("keys");
        let store = Arc::new(KeyTrackingStore {
            inner: env.store(rankwise_tests::DEADLINE).unwrap(),
            written: Mutex::default(),
            shared_list: Some(File::options().create(true).append(true).open(&list).unwrap()),
        });
        let builder = builder().rank(rank(), 3, store.clone());
        let mut group = if env.is_newcomer() { builder.join() } else { builder.build() }.unwrap();
        let usage_after_a_pause = || {
            sleep_ms(1000);
            store.adopt_keys_in(&list);
            Usage::measure(&store)
        };
        let mut before = None;
        let mut own_round = 0;
        loop {
            let round = sum(&group, if rank() == 0 { own_round } else { 0 }).unwrap();
            if round == WARM_UP_ROUNDS && rank() == 0 {
                before = Some(usage_after_a_pause());
            }
            if round == last_round {
                break;
            }
            // Rank 2 must not die while another is still in that sum.
            match rank() {
                2 => {
                    wait_for_flag(&format!("round {round}"), [0, 1]);
                    rankwise_tests::raise(Signal::KILL);
                }
                _ => set_flag(&format!("round {round}")),
            }
            assert_blames(sum(&group, 0), ErrorKind::PeerLost, &[2], &[]);
            group = group.shrink().unwrap();
            group = grow_to(group, 3).unwrap();
            own_round += 1;
        }
        if let Some(before) = before {
            // Tables keep their capacity.
            const HEAP_SLACK_KIB: usize = 64;
            let mut after = usage_after_a_pause();
            for _ in 0..30 {
                if after.is_flat_since(&before, HEAP_SLACK_KIB) {
                    break;
                }
                after = usage_after_a_pause();
            }
            eprintln!("{before:?}, then {after:?}");
            assert!(after.is_flat_since(&before, HEAP_SLACK_KIB), "{:?}", store.written);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn rounds_of_kill_shrink_and_grow_leave_nothing_behind_on_tcp() {
    assert_rounds_of_recovery_leave_nothing_behind(shm(3).env("RANKWISE_BACKEND", "tcp"), 200);
}

#[test]
fn rounds_of_kill_shrink_and_grow_leave_nothing_behind_on_shm() {
    assert_rounds_of_recovery_leave_nothing_behind(shm(3), 20);
}

#[test]
fn an_idle_group_uses_under_a_hundredth_of_a_core() {
    faulty(3, "").run(|| {
        let _group = world();
        sleep_ms(1000);
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let before = cpu_time();
        sleep_ms(5000);
        let after = cpu_time();
        let share = (after - before).as_secs_f64() / 5.0;
        eprintln!("idle: {:.2}% of a core", 100.0 * share);
        assert!(share < 0.01);
    });
}
