//! Links on a real GPU, over the backend in `RANKWISE_BACKEND` or else `nccl`.

use std::time::Duration;

use cudarc::driver::CudaContext;
use rankwise::{Device, ProcessGroup};
use rankwise_tests::{Ranks, announce, await_news, buffer};

use crate::cuda_streams::Copier;

const LEN: usize = 8;
const TOKEN: [u32; LEN] = [7; LEN];

/// Rank 0's receive depends on its own send, which is still waiting for its link.
#[test]
#[ignore = "needs a GPU"]
fn a_kernel_can_be_loaded_while_links_connect() {
    Ranks::sharing_a_gpu(&[2, 3]).run(|| {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let world = ProcessGroup::from_env(Device::cuda_stream(&stream).unwrap()).unwrap();
        let rank = world.rank();
        let size = world.size();
        // Between two ranks either direction may connect first, so that case is repeated.
        let repetitions = if size == 2 { 4 } else { 1 };
        for _ in 0..repetitions {
            let group =
                world.split(Some(0), 0).unwrap().unwrap().with_timeout(Duration::from_secs(30));
            let [mut token, mut copy] = [(); 2].map(|()| stream.alloc_zeros::<u32>(LEN).unwrap());
            if rank == 1 && size == 3 {
                std::thread::sleep(Duration::from_secs(2));
            }
            let [previous, next] =
                [size - 1, 1].map(|step| group.link((rank + step) % size).unwrap());
            if rank == 0 {
                next.send(&stream.clone_htod(&TOKEN).unwrap()).unwrap();
            }
            previous.recv(&mut token).unwrap();
            Copier::new(&context).copy(&stream, &mut copy, &token, Duration::ZERO);
            if rank > 0 {
                next.send(&copy).unwrap();
            }
            assert_eq!(stream.clone_dtoh(&copy).unwrap(), TOKEN);
            group.destroy().unwrap();
        }
        world.destroy().unwrap();
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_direction_connects_while_a_receive_that_depends_on_it_is_on_the_device() {
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let device = Device::cuda(0).unwrap().with_new_stream().unwrap();
        let world = ProcessGroup::from_env(device).unwrap();
        // Which streams share a hardware queue changes from one round to the next.
        for _ in 0..6 {
            let group = world.subgroup(&[0, 1]).unwrap().with_timeout(Duration::from_secs(10));
            let link = group.link(1 - group.rank()).unwrap();
            let [request, mut received] = [TOKEN, [0; LEN]].map(|values| buffer(&group, &values));
            if group.rank() == 0 {
                link.recv(&mut received).unwrap();
                link.synchronize().unwrap();
                let reply = link.start().recv(buffer(&group, &[0_u32; LEN])).unwrap();
                link.send(&request).unwrap();
                assert_eq!(reply.wait().unwrap().to_vec::<u32>().unwrap(), TOKEN);
            } else {
                link.send(&received).unwrap();
                link.recv(&mut received).unwrap();
                link.send(&received).unwrap();
            }
            group.destroy().unwrap();
        }
        world.destroy().unwrap();
    });
}

/// It measures the whole GPU, so nothing else may be using that.
#[test]
#[ignore = "needs a GPU"]
fn a_link_that_is_used_both_ways_costs_a_rank_at_most_128_mib() {
    const LONG_LEN: usize = 1 << 22;
    Ranks::sharing_a_gpu(&[2]).run(|| {
        let context = CudaContext::new(0).unwrap();
        let device = Device::cuda_stream(&context.new_stream().unwrap()).unwrap();
        let group = ProcessGroup::from_env(device).unwrap();
        let rank = group.rank();
        let outgoing = buffer(&group, &vec![7_u32; LONG_LEN]);
        let mut incoming = buffer(&group, &vec![0_u32; LONG_LEN]);
        group.barrier().unwrap();
        let free_mib_of_a_rank = |step: &str| {
            announce(step);
            await_news(step, 0..2);
            let free_bytes = context.mem_get_info().unwrap().0;
            announce(&format!("measured {step}"));
            await_news(&format!("measured {step}"), 0..2);
            (free_bytes >> 20) / 2
        };

        let before = free_mib_of_a_rank("before");
        let link = group.link(1 - rank).unwrap();
        let sending = link.start().send(outgoing).unwrap();
        link.recv(&mut incoming).unwrap();
        let _outgoing = sending.wait().unwrap();
        link.synchronize().unwrap();
        let cost = before.saturating_sub(free_mib_of_a_rank("after"));
        eprintln!("a link costs rank {rank} {cost} MiB on {}", group.backend_info());
        assert!(cost <= 128);
        assert!(incoming.to_vec::<u32>().unwrap() == vec![7; LONG_LEN]);
        group.destroy().unwrap();
    });
}
