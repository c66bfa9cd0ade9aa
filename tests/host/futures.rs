//! `Work` as a future, on the host and on the simulated accelerator.

use std::sync::Barrier;
use std::task::{Context, Waker};
use std::time::Duration;

use rankwise::ErrorKind::{Aborted, Panicked, System};
use rankwise::ReduceOp::{Max, Sum};
use rankwise::{
    CommBackend, DeviceBuffer, Error, ProcessGroup, RecvFrom, Result, SendTo, Shm, Work,
};
use rankwise_sim_accelerator::Sim;
use rankwise_tests::{assert_error, block_on, threads};

/// Makes a test of each function, in which two ranks run it on each backend.
macro_rules! on_shm_and_sim {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let barrier = Barrier::new(2);
            threads(Shm::default(), 2, move |group| cases::$name(&group, &barrier));
            let barrier = Barrier::new(2);
            threads(Sim, 2, move |group| cases::$name(&group, &barrier));
        }
    )*};
}

on_shm_and_sim! {
    work_can_be_polled_and_waited_for_in_steps
    work_can_be_awaited_on_any_executor
    a_cancelled_future_still_takes_part
    continuations_run_in_order_on_the_callers_thread
    a_chain_starts_a_further_collective
    a_long_chain_does_not_overflow_the_stack
    several_works_can_be_joined
    errors_and_panics_travel_down_the_chain
}

fn scalar(group: &ProcessGroup<impl CommBackend>, value: u32) -> DeviceBuffer {
    DeviceBuffer::from_slice(group.device(), &[value]).unwrap()
}

fn start_sum(group: &ProcessGroup<impl CommBackend>, value: u32) -> Work<DeviceBuffer> {
    group.start().all_reduce(scalar(group, value), Sum).unwrap()
}

fn read_scalar(buffer: DeviceBuffer) -> u32 {
    buffer.to_vec().unwrap()[0]
}

mod cases {
    use super::*;

    pub fn work_can_be_polled_and_waited_for_in_steps(
        group: &ProcessGroup<impl CommBackend>,
        thread_barrier: &Barrier,
    ) {
        // Rank 1 starts only after the barrier, so rank 0's work cannot complete before it.
        let mut early = None;
        if group.rank() == 0 {
            let mut work = start_sum(group, 1);
            assert_eq!(work.is_complete(), Ok(false));
            assert_eq!(work.wait_for(Duration::from_millis(20)), Ok(false));
            early = Some(work);
        }
        thread_barrier.wait();
        let mut work = early.unwrap_or_else(|| start_sum(group, 2));
        assert_eq!(work.wait_for(Duration::MAX), Ok(true));
        assert_eq!(work.is_complete(), Ok(true));
        assert_eq!(work.wait().map(read_scalar), Ok(3));
    }

    pub fn work_can_be_awaited_on_any_executor(
        group: &ProcessGroup<impl CommBackend>,
        _: &Barrier,
    ) {
        let task = |group: ProcessGroup<_>| async move {
            // Rank 1 is late, so rank 0's future is pending and has to be woken.
            std::thread::sleep(Duration::from_millis(30 * group.rank() as u64));
            let total = start_sum(&group, 2).await?;
            let peer = 1 - group.rank();
            let swap = (SendTo(total, peer), RecvFrom(scalar(&group, 0), peer));
            let (_sent, received) = group.start().batch(swap)?.await?;
            Ok::<_, Error>(read_scalar(received.0))
        };
        let tokio = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        assert_eq!(tokio.block_on(tokio.spawn(task(group.clone()))).unwrap(), Ok(4));
        assert_eq!(block_on(task(group.clone())), Ok(4));
    }

    pub fn a_cancelled_future_still_takes_part(
        group: &ProcessGroup<impl CommBackend>,
        thread_barrier: &Barrier,
    ) {
        if group.rank() == 0 {
            let future = std::pin::pin!(start_sum(group, 1));
            assert!(future.poll(&mut Context::from_waker(Waker::noop())).is_pending());
        }
        thread_barrier.wait();
        if group.rank() == 1 {
            assert_eq!(start_sum(group, 2).wait().map(read_scalar), Ok(3));
        }
        group.destroy().unwrap();
    }

    pub fn continuations_run_in_order_on_the_callers_thread(
        group: &ProcessGroup<impl CommBackend>,
        _: &Barrier,
    ) {
        let caller = std::thread::current().id();
        let (sender, ran) = std::sync::mpsc::channel();
        let work = start_sum(group, 3).then(move |buffer, _| {
            sender.send(std::thread::current().id()).unwrap();
            Ok(read_scalar(buffer))
        });
        let work = work.then(|sum, _| Ok(sum * 10)).map(|product| product + 1);
        group.synchronize().unwrap();
        if group.device().is_host() {
            // On the host a continuation needs the result, so it runs only during the wait.
            assert_eq!(ran.try_recv().ok(), None);
            assert_eq!(block_on(work), Ok(61));
            assert_eq!(ran.try_recv().ok(), Some(caller));
        } else {
            // On a device it only enqueues work, so it has run already.
            assert_eq!(ran.try_recv().ok(), Some(caller));
            assert_eq!(block_on(work), Ok(61));
            assert_eq!(ran.try_recv().ok(), None);
        }
    }

    pub fn a_chain_starts_a_further_collective(
        group: &ProcessGroup<impl CommBackend>,
        _: &Barrier,
    ) {
        let again = |chain: rankwise::Chain<DeviceBuffer>, op| {
            let group = group.clone();
            chain.and_then(move |buffer, _| Ok(group.start().all_reduce(buffer, op)?))
        };
        let mut first = start_sum(group, 1);
        if group.rank() == 0 {
            assert!(first.wait_for(Duration::MAX).unwrap());
        }
        let chain = [Sum, Max, Sum].into_iter().fold(first.into(), again);
        // The chain's collectives must have the same place in the order of calls on both ranks, although
        // only rank 0 has seen the first one complete.
        assert_eq!(start_sum(group, 100).wait().map(read_scalar), Ok(200));
        assert_eq!(chain.wait().map(read_scalar), Ok(8));
    }

    pub fn a_long_chain_does_not_overflow_the_stack(
        group: &ProcessGroup<impl CommBackend>,
        _: &Barrier,
    ) {
        let mut chain: rankwise::Chain<u32> = start_sum(group, 1).map(|_| 0).into();
        for _ in 0..20_000 {
            chain = chain.and_then(|count, _| Ok(Work::<u32>::ready(count + 1)));
        }
        assert_eq!(chain.wait(), Ok(20_000));
    }

    pub fn several_works_can_be_joined(group: &ProcessGroup<impl CommBackend>, _: &Barrier) {
        let other = group.subgroup(&[1, 0]).unwrap();
        let many = Work::all((0..300).map(|index| start_sum(group, index).map(read_scalar)));
        let both = many.join(start_sum(&other, 7)).join(Work::ready("ready"));
        let ((many, last), word) =
            block_on(both.then(|((many, last), word), _| Ok(((many, read_scalar(last)), word))))
                .unwrap();
        assert_eq!(many, Vec::from_iter((0..600).step_by(2)));
        assert_eq!(last, 14);
        assert_eq!(word, "ready");
    }

    pub fn errors_and_panics_travel_down_the_chain(
        group: &ProcessGroup<impl CommBackend>,
        thread_barrier: &Barrier,
    ) {
        let skipped = |_, _: &_| -> Result<()> { unreachable!() };
        let failing =
            start_sum(group, 1).then(|_, _| Err::<DeviceBuffer, _>(Error::system("scale", "no")));
        assert_error(failing.then(skipped).wait(), System, "cannot scale");
        let panicking =
            start_sum(group, 1).then(|_, _| -> Result<DeviceBuffer> { panic!("on purpose") });
        assert_error(block_on(panicking.then(skipped)), Panicked, "on purpose");
        group.barrier().unwrap();

        thread_barrier.wait();
        let stuck = (group.rank() == 0).then(|| start_sum(group, 1).then(|buffer, _| Ok(buffer)));
        thread_barrier.wait();
        match stuck {
            Some(work) => {
                assert_error(block_on(work.join(Work::ready(()))), Aborted, "enough");
            }
            None => group.abort("enough"),
        }
    }
}
