//! Many collectives in one launch. The suite checks their results, and the fault tests their mismatches.

use rankwise::ErrorKind::InvalidArgument;
use rankwise::ReduceOp::{Avg, Sum};
use rankwise::{DeviceId, ProcessGroup, RawSlice, Shm};
use rankwise_tests::{assert_error, threads};

fn swaps(group: &ProcessGroup<Shm>) -> u64 {
    group.dump().backend_state.unwrap()["swaps"].parse().unwrap()
}

#[test]
fn shm_meets_once_for_short_calls_and_the_recorder_shows_one_operation() {
    threads(Shm::default(), 3, |group| {
        let mut tensors = vec![[group.rank() as u32; 8]; 100];
        let mut gathered = [0_usize; 3];
        let rank = group.rank();
        let result = group.coalesce(|calls| {
            tensors.iter_mut().for_each(|tensor| calls.all_reduce(tensor, Sum));
            calls.all_gather(&rank, &mut gathered);
        });
        result.unwrap();
        assert_eq!((tensors, gathered, swaps(&group)), (vec![[3; 8]; 100], [0, 1, 2], 1));
        let operations = group.dump().operations;
        assert_eq!((operations.len(), &*operations[0].call), (1, "coalesce of 101 calls"));
    });
}

#[test]
fn a_bad_call_is_named_and_none_of_the_others_runs() {
    threads(Shm::default(), 2, |group| {
        let mut floats = [1.0_f32];
        let mut integers = [1_i32];
        let line = line!() + 3;
        let result = group.coalesce(|calls| {
            calls.all_reduce(&mut floats, Sum);
            calls.all_reduce(&mut integers, Avg);
        });
        let place = format!("call 2 of 2, all_reduce at {}:{line}: avg needs", file!());
        assert_error(result, InvalidArgument, &place);
        assert_eq!(floats, [1.0]);

        let start = group.start().coalesce((floats, integers), |(floats, integers), calls| {
            calls.all_reduce(floats, Sum);
            calls.broadcast(integers, 2);
        });
        assert_eq!(start.unwrap_err().into_buffers(), ([1.0], [1]));
        group.barrier().unwrap();
    });
}

#[test]
fn calls_may_share_an_input_but_not_an_output() {
    threads(Shm::default(), 2, |group| {
        let mut values = [1_u8; 4];
        let [mut sums, mut gathered] = [vec![0_u8; 4], vec![0; 8]];
        let result = group.coalesce(|calls| {
            calls.all_reduce_into(&values, &mut sums, Sum);
            calls.all_gather(&values, &mut gathered);
        });
        assert_eq!((result, sums, gathered), (Ok(()), vec![2; 4], vec![1; 8]));

        let start = values.as_mut_ptr();
        // SAFETY: both lie within `values`, and the call that would write them is refused.
        let [mut first, mut second] =
            [0, 2].map(|at| unsafe { RawSlice::new(start.add(at), 4 - at, DeviceId::HOST) });
        let result = group.coalesce(|calls| {
            calls.all_reduce(&mut first, Sum);
            calls.all_reduce(&mut second, Sum);
        });
        assert_error(result, InvalidArgument, "overlaps a buffer of another");
    });
}

#[test]
fn the_longest_list_fits_a_threads_stack_and_a_longer_one_is_refused() {
    threads(Shm::default(), 2, |group| {
        let start = |count| {
            group.start().coalesce(vec![(vec![1_u32], vec![0_u32]); count], |pairs, calls| {
                for (input, output) in pairs {
                    calls.all_reduce_into(input, output, Sum);
                }
            })
        };
        assert!(start(1024).unwrap().wait().unwrap().iter().all(|(_, output)| *output == [2]));
        assert_error(start(100_000), InvalidArgument, "up to 1024 calls, not 100000");
    });
}
