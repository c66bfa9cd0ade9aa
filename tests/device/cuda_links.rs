//! Links between real NCCL ranks.

use std::time::Duration;

use cudarc::driver::CudaContext;
use rankwise::{Device, ProcessGroup};
use rankwise_tests::Ranks;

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
