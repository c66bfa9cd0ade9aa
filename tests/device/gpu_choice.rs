//! Which GPU a rank gets, and what it is told if the driver is not one.

use rankwise::ErrorKind::{InvalidConfig, Unavailable};
use rankwise::{Device, Env, ProcessGroup};
use rankwise_tests::{Ranks, assert_error, compile_library};

#[test]
fn a_rank_that_sees_one_gpu_gets_it_whatever_its_local_rank() {
    Ranks::processes(&[4]).on_the_stand_in_driver().run(|| {
        assert_eq!(Device::cuda_for_rank().unwrap().id().ordinal(), 0);
        assert_error(Device::cuda(3), Unavailable, "Device::cuda_for_rank");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_really_share_a_gpu_are_refused() {
    Ranks::processes(&[2]).env("CUDA_VISIBLE_DEVICES", "0").run(|| {
        assert_eq!(Env::read().unwrap().local_rank(), Env::read().unwrap().rank());
        let result = ProcessGroup::from_env(Device::cuda_for_rank().unwrap());
        assert_eq!(assert_error(result, InvalidConfig, "some share one").ranks(), [0, 1]);
    });
}

#[test]
fn a_toolkits_stub_is_named() {
    // Like the toolkit's stub, this stand-in answers CUDA_ERROR_STUB_LIBRARY.
    let folder = tempfile::tempdir().unwrap();
    let stub = compile_library(
        folder.path(),
        "libcuda.so",
        "int cuInit(unsigned flags) { return 34; }",
        &[],
    );
    std::os::unix::fs::symlink(&stub, folder.path().join("libcuda.so.1")).unwrap();
    let ranks = Ranks::processes(&[1]).env("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    ranks.env("STUB", stub.canonicalize().unwrap().to_str().unwrap()).run(|| {
        let named = format!("{} is the CUDA toolkit's stub", std::env::var("STUB").unwrap());
        let error = assert_error(Device::cuda_for_rank(), Unavailable, &named);
        assert!(error.message().contains("out of LD_LIBRARY_PATH"), "{error}");
    });
}
