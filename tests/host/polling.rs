//! Polling never blocks, even while a failure is being diagnosed.

use std::sync::{Arc, RwLock};
use std::task::{Context, Waker};
use std::time::Duration;

use rankwise::{
    CommBackend, Device, DeviceBuffer, ErrorKind, MemoryStore, ProcessGroup, ReduceOp, Shm,
};
use rankwise_sim_accelerator::Sim;
use rankwise_tests::{InterceptedStore, assert_error, block_on, within_deadline};

fn assert_failed_work_is_pending_until_diagnosed<B: CommBackend + Clone>(backend: B) {
    within_deadline(move || {
        // The store answers nothing while this is locked for writing, so no diagnosis can finish.
        let pause = Arc::new(RwLock::new(()));
        let stores_pause = Arc::clone(&pause);
        let store = InterceptedStore::with_hook(Arc::new(MemoryStore::new()), move |_| {
            drop(stores_pause.read());
        });
        let join = |rank| {
            let device = Device::for_backend(&backend, rank).unwrap().with_new_stream().unwrap();
            let builder = ProcessGroup::builder(device);
            builder.rank(rank, 2, store.clone()).build_with(backend.clone()).unwrap()
        };
        let [group, _idle_peer] = std::thread::scope(|scope| {
            [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|rank| rank.join().unwrap())
        });
        let buffer = DeviceBuffer::from_slice(group.device(), &[1_u32]).unwrap();
        let mut work = group.start().all_reduce(buffer, ReduceOp::Sum).unwrap();

        let paused = pause.write().unwrap();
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
