//! Polling never blocks, even while a failure is being diagnosed.

use std::sync::{Arc, RwLock};
use std::task::{Context, Waker};
use std::time::Duration;

use rankwise::{
    CommBackend, Device, DeviceBuffer, ErrorKind, MemoryStore, ProcessGroup, ReduceOp, Result, Shm,
    Store,
};
use rankwise_sim_accelerator::Sim;
use rankwise_tests::{assert_error, block_on, within_deadline};

/// A store that answers nothing while `pause` is locked for writing. No diagnosis can finish then.
#[derive(Debug, Default)]
struct PausableStore {
    store: MemoryStore,
    pause: RwLock<()>,
}

impl PausableStore {
    fn when_running(&self) -> &MemoryStore {
        drop(self.pause.read().unwrap());
        &self.store
    }
}

impl Store for PausableStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.when_running().set(key, value)
    }

    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.when_running().wait(key, timeout)
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.when_running().add(key, amount)
    }

    fn compare_set(&self, key: &str, expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        self.when_running().compare_set(key, expected, desired)
    }

    fn delete(&self, key: &str) -> Result<bool> {
        self.when_running().delete(key)
    }
}

fn assert_failed_work_is_pending_until_diagnosed<B: CommBackend + Clone>(backend: B) {
    within_deadline(move || {
        let store = Arc::new(PausableStore::default());
        let join = |rank| {
            let builder = ProcessGroup::builder(Device::for_backend(&backend, rank).unwrap());
            builder.rank(rank, 2, store.clone()).build_with(backend.clone()).unwrap()
        };
        let [group, _idle_peer] = std::thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|rank| rank.join().unwrap())
        });
        let buffer = DeviceBuffer::from_slice(group.device(), &[1_u32]).unwrap();
        let mut work = group.start().all_reduce(buffer, ReduceOp::Sum).unwrap();

        let paused = store.pause.write().unwrap();
        group.abort("on purpose");
        // A call that blocked here would give up on the diagnosis in the end, and return an error.
        assert_eq!(work.wait_for(Duration::from_millis(100)), Ok(false));
        assert_eq!(work.is_complete(), Ok(false));
        let poll = std::pin::Pin::new(&mut work).poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll.is_pending());
        drop(paused);
        assert_error(block_on(work), ErrorKind::Aborted, "on purpose");
    });
}

#[test]
fn failed_work_on_the_host_is_pending_until_it_is_diagnosed() {
    assert_failed_work_is_pending_until_diagnosed(Shm::default());
}

#[test]
fn failed_work_on_a_device_is_pending_until_it_is_diagnosed() {
    assert_failed_work_is_pending_until_diagnosed(Sim);
}
