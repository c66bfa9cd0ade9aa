//! Buffers from `alloc` on the host. The suite checks the results of operations on them.

use std::time::Duration;

use rankwise::ErrorKind::{InvalidArgument, Mismatch, System, Timeout};
use rankwise::ReduceOp::{Max, Sum};
use rankwise::{CommBackend, DeviceBuffer, ProcessGroup, Shm, Tcp};
use rankwise_tests::{Ranks, assert_error, threads};

const LEN: usize = 1 << 20;

fn filled(group: &ProcessGroup<impl CommBackend>, value: f32) -> DeviceBuffer {
    let mut buffer = group.alloc::<f32>(LEN).unwrap();
    buffer.as_mut_slice().unwrap().fill(value);
    buffer
}

fn holds_only(buffer: &DeviceBuffer, value: f32) -> bool {
    buffer.as_slice::<f32>().unwrap().iter().all(|&found| found == value)
}

fn swaps(group: &ProcessGroup<Shm>) -> u64 {
    group.dump().backend_state.unwrap()["swaps"].parse().unwrap()
}

#[test]
fn shm_stages_nothing_unless_the_ranks_buffers_come_from_different_calls() {
    threads(Shm::default(), 3, |group| {
        let mut buffers = [filled(&group, 1.0), filled(&group, 1.0), filled(&group, 1.0)];
        let before = swaps(&group);
        group.all_reduce(&mut buffers[0], Sum).unwrap();
        assert!(holds_only(&buffers[0], 3.0));
        assert_eq!(swaps(&group), before + 2);

        let own = 1 + group.rank() % 2;
        group.all_reduce(&mut buffers[own], Sum).unwrap();
        assert!(holds_only(&buffers[own], 3.0) && holds_only(&buffers[3 - own], 1.0));
        assert!(swaps(&group) > before + 10);
    });
}

#[test]
fn a_backend_without_registered_memory_gives_an_ordinary_buffer() {
    threads(Tcp::default(), 2, |group| {
        let mut buffer = filled(&group, 1.0);
        group.all_reduce(&mut buffer, Sum).unwrap();
        assert!(holds_only(&buffer, 2.0));
        assert!(group.alloc::<u16>(0).unwrap().as_mut_slice::<u16>().unwrap().is_empty());
        assert_error(buffer.as_slice::<i32>(), InvalidArgument, "holds f32, not i32");
    });
}

#[test]
fn sizes_that_differ_are_blamed_on_the_odd_rank() {
    threads(Shm::default(), 3, |group| {
        let result = group.alloc::<f32>(if group.rank() == 1 { 5 } else { 4 });
        let error = assert_error(result, Mismatch, "ranks 0,2: 16 bytes\n  rank 1: 20 bytes");
        assert!(error.ranks() == [1] && error.message().contains(file!()), "{error}");
    });
}

#[test]
fn an_absurd_size_is_an_error() {
    threads(Shm::default(), 2, |group| {
        assert_error(group.alloc::<f32>(usize::MAX / 2), InvalidArgument, "too long to allocate");
        assert_error(group.alloc::<u8>(1 << 55), System, "cannot allocate");
    });
}

#[test]
fn a_mismatch_leaves_the_buffer_as_it_was() {
    threads(Shm::default(), 2, |group| {
        let mut buffer = filled(&group, 7.0);
        let result = group.all_reduce(&mut buffer, [Sum, Max][group.rank()]);
        assert_error(result, Mismatch, "all_reduce(max)");
        assert!(holds_only(&buffer, 7.0));
    });
}

#[test]
fn dropped_buffers_give_their_memory_back() {
    Ranks::processes(&[2]).run(|| {
        let group = ProcessGroup::from_env(rankwise::Device::host()).unwrap();
        let windows = || {
            std::fs::read_to_string("/proc/self/maps").unwrap().matches("rankwise-window").count()
        };
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let kept = filled(&group, 1.0);
        let before = descriptors();
        for _ in 0..50 {
            drop(filled(&group, 1.0));
        }
        assert!(windows() == 1 && descriptors() < before + 10);
        drop(kept);
        assert_eq!(windows(), 0);
    });
}

/// These drive `shm` without a group, whose abort would keep the late rank from launching at all.
mod after_a_rank_gives_up {
    use std::collections::HashMap;
    use std::sync::{Arc, Barrier, Mutex};

    use rankwise::{DType, ErrorKind, RawBuffer, Result, Stream};
    use rankwise_backend::{Deadline, Init, KeyValue, Launch, Op, Parts, RegisteredMemory};
    use rankwise_tests::{wait_until, within_deadline};

    use super::*;

    #[derive(Default)]
    struct SharedKeys(Mutex<HashMap<String, Vec<u8>>>);

    impl KeyValue for SharedKeys {
        fn set(&self, key: &str, value: &[u8]) -> Result<()> {
            self.0.lock().unwrap().insert(key.into(), value.into());
            Ok(())
        }

        fn wait(&self, key: &str) -> Result<Vec<u8>> {
            wait_until(|| self.0.lock().unwrap().contains_key(key));
            Ok(self.0.lock().unwrap()[key].clone())
        }
    }

    struct Rank {
        number: usize,
        comm: <Shm as CommBackend>::Comm,
        /// It holds ones at first.
        memory: RegisteredMemory,
        barrier: Arc<Barrier>,
    }

    impl Rank {
        fn launch(&self, op: Op<'_>, deadline: &Deadline<'_>) -> Result<()> {
            // SAFETY: each test passes valid operations on memory that only its own thread has.
            unsafe {
                Shm::default()
                    .launch(&self.comm, &Launch::new(&op, 1, 1, deadline, Stream::DEFAULT))
            }
        }

        fn bytes(&mut self) -> &mut [u8] {
            // SAFETY: no launch of this rank is under way, so the backend promises that nothing writes it.
            unsafe { self.memory.buffer().as_bytes_mut() }
        }
    }

    fn two_ranks(body: fn(Rank)) {
        let keys = SharedKeys::default();
        let barrier = Arc::new(Barrier::new(2));
        let run = move |number| {
            let deadline = Deadline::new(None);
            let comm = Shm::default()
                .create(&Init::new("bare", number, &[0, 1], &keys, &deadline))
                .unwrap();
            // SAFETY: both ranks ask for the same size, and nothing else uses the communicator.
            let memory = unsafe { Shm::default().alloc(&comm, LEN, &deadline) }.unwrap().unwrap();
            let mut rank = Rank { number, comm, memory, barrier: Arc::clone(&barrier) };
            rank.bytes().fill(1);
            body(rank);
        };
        within_deadline(move || {
            std::thread::scope(|scope| {
                scope.spawn(|| run(1));
                run(0);
            });
        });
    }

    fn soon() -> Deadline<'static> {
        Deadline::new(Some(Duration::from_millis(50)))
    }

    #[test]
    fn a_late_peer_does_not_write_its_buffer() {
        two_ranks(|mut rank| {
            let buffer = rank.memory.buffer();
            let all_reduce = Op::AllReduce { input: buffer, output: buffer, op: Sum };
            if rank.number == 0 {
                assert_eq!(rank.launch(all_reduce, &soon()).unwrap_err().kind(), Timeout);
                rank.bytes().fill(9);
                rank.barrier.wait();
                rank.barrier.wait();
                assert!(rank.bytes().iter().all(|&byte| byte == 9));
            } else {
                rank.barrier.wait();
                assert_eq!(rank.launch(all_reduce, &soon()).unwrap_err().kind(), Timeout);
                rank.barrier.wait();
            }
        });
    }

    #[test]
    fn a_slow_peer_does_not_succeed_with_an_input_that_has_changed() {
        two_ranks(|mut rank| {
            let mut gathered = vec![0_u8; 2 * LEN];
            let output = RawBuffer::new(gathered.as_mut_ptr(), 2 * LEN, DType::U8);
            let all_gather =
                Op::AllGather { input: rank.memory.buffer(), output, parts: Parts::Even(LEN) };
            if rank.number == 0 {
                // Rank 1 has announced its buffer by now, so this rank does its part and waits for the end.
                rank.barrier.wait();
                assert_eq!(rank.launch(all_gather, &soon()).unwrap_err().kind(), Timeout);
                rank.bytes().fill(9);
                rank.barrier.wait();
                Shm::default().abort(&rank.comm);
            } else {
                // Its first check of the deadline holds it in the first swap until rank 0 has given up.
                let once = std::sync::Once::new();
                let hold = || {
                    once.call_once(|| {
                        rank.barrier.wait();
                        rank.barrier.wait();
                    });
                    Ok(())
                };
                let result = rank.launch(all_gather, &Deadline::new(None).or_when(&hold));
                assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Aborted));
            }
        });
    }
}
