//! Data-parallel training learns what a single rank does.

use rankwise_tests::Ranks;

use super::*;

const TEXT: &[u8] = include_bytes!("../../LICENSE-APACHE");
const STEPS: usize = 150;

#[derive(Debug)]
struct HookCase {
    hook: Hook,
    bytes_per_step: usize,
    /// How far the loss may be from that of a plain all-reduce.
    loss_margin: f64,
}

const COMPRESSING_HOOKS: [HookCase; 3] = [
    HookCase { hook: Hook::F16, bytes_per_step: 163_840, loss_margin: 0.01 },
    HookCase { hook: Hook::Bf16, bytes_per_step: 163_840, loss_margin: 0.01 },
    HookCase { hook: Hook::Powersgd, bytes_per_step: 51_200, loss_margin: 0.3 },
];

fn settings(hook: Hook) -> Settings {
    Settings { steps: STEPS, hook }
}

/// Compares the job's loss with that of one rank on the CPU. `train` compares the weights.
fn assert_learns_like_one_rank(backend: &str) {
    let group = join(AnyBackend::open(Some(backend.as_ref())).unwrap()).unwrap();
    let together = train(&group, TEXT, settings(Hook::Allreduce)).unwrap().loss;
    if group.size() == 2 {
        for case in COMPRESSING_HOOKS {
            let trained = train(&group, TEXT, settings(case.hook)).unwrap();
            assert!(
                (trained.loss - together).abs() < case.loss_margin,
                "{case:?}: {}",
                trained.loss
            );
            assert_eq!(trained.bytes_per_step, case.bytes_per_step, "{case:?}");
        }
    }
    group.destroy().unwrap();
    if group.rank() == 0 {
        let solo = ProcessGroup::builder(Device::host()).backend("shm").build().unwrap();
        let alone = train(&solo, TEXT, settings(Hook::Allreduce)).unwrap().loss;
        assert!(together < training::bigram_entropy(TEXT), "{together}");
        assert!((together - alone).abs() < 0.01, "{together} against {alone}");
    }
}

#[test]
fn two_and_three_ranks_learn_what_one_does() {
    Ranks::processes(&[2, 3]).run(|| assert_learns_like_one_rank("shm"));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_ranks_learn_what_the_cpu_does() {
    Ranks::sharing_a_gpu(&[1, 2, 3]).run(|| assert_learns_like_one_rank("nccl"));
}

#[test]
fn bigram_entropy_of_known_texts() {
    assert_eq!(training::bigram_entropy(b"abababab"), 0.0);
    assert!((training::bigram_entropy(b"aabba") - std::f64::consts::LN_2).abs() < 1e-12);
}
