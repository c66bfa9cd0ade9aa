//! Several builds of NCCL in one process, and backends that are NCCL plus extras.

use std::path::Path;

use rankwise::ErrorKind::Mismatch;
use rankwise::{BackendInfo, CommBackend, Nccl, ReduceOp, Result};
use rankwise_backend::{Launch, Op, OpKind};
use rankwise_nccl::{Entered, Library, NcclBased, Variant, ncclComm_t, ncclResult_t};
use rankwise_tests::{Ranks, assert_error};

use crate::nccl_stand_in::{Member, StandIn, builder, floats, pair};

const SONAME: &str = "-Wl,-soname,libnccl.so.2";

fn open(path: &Path) -> Nccl {
    Nccl::open(Some(path.as_os_str())).unwrap()
}

#[test]
fn two_builds_serve_two_groups() {
    let builds = ["-DVERSION=21803", "-DVERSION=23207"].map(|version| StandIn::new(&[version]));
    let groups = builds.each_ref().map(|build| builder(0).build_with(open(&build.path)).unwrap());
    for (len, group) in (1..).zip(&groups) {
        group.all_reduce(&mut floats(group, len), ReduceOp::Sum).unwrap();
    }
    for (len, build) in (1..).zip(&builds) {
        assert_eq!(
            build.journal(),
            ["init of 1".into(), format!("all_reduce count={len} type=7 arg=0")]
        );
    }
    for result in pair([0, 1].map(|gpu| Member { gpu, backend: open(&builds[gpu].path) })) {
        let error = assert_error(result, Mismatch, "rank 0 has 2 ranks on nccl 2.18.3");
        assert!(
            error
                .message()
                .contains(&format!("2.32.7 by NVIDIA from {}", builds[1].path.display()))
        );
    }
}

#[test]
fn a_builds_internal_calls_do_not_bind_to_a_preloaded_build() {
    let [global, own] =
        ["-DVERSION=21803", "-DVERSION=23207"].map(|version| StandIn::new(&[version]));
    let ranks = Ranks::processes(&[1]).env("LD_PRELOAD", global.path.to_str().unwrap());
    ranks.env("OWN", own.path.to_str().unwrap()).run(|| {
        let path = std::env::var("OWN").unwrap();
        assert_eq!(open(path.as_ref()).info().version, "2.32.7");
        // SAFETY: `open` has loaded the library and never unloads it, so no constructor runs and the
        // pointer stays valid. This is the function's type in `nccl_stand_in.c`.
        let own_version: extern "C" fn() -> i32 = unsafe {
            *libloading::Library::new(&path).unwrap().get("stand_in_own_version").unwrap()
        };
        assert_eq!(own_version(), 23207);
    });
}

#[test]
fn a_second_build_is_refused_when_malloc_is_replaced() {
    let [global, own] = [(); 2].map(|()| StandIn::new(&[]));
    let folder = tempfile::tempdir().unwrap();
    let source = "void *__libc_malloc(unsigned long); void *malloc(unsigned long n) { return __libc_malloc(n); }";
    let allocator = rankwise_tests::compile_library(folder.path(), "malloc.so", source, &[]);
    let preload = format!("{}:{}", global.path.display(), allocator.display());
    let ranks = Ranks::processes(&[1]).env("LD_PRELOAD", &preload);
    ranks.env("OWN", own.path.to_str().unwrap()).run(|| {
        let result = Nccl::open(std::env::var_os("OWN").as_deref());
        assert_error(result, rankwise::ErrorKind::Unavailable, "malloc is replaced");
        open(std::env::var("LD_PRELOAD").unwrap().split(':').next().unwrap().as_ref());
    });
}

#[test]
fn the_default_build_does_not_depend_on_what_was_loaded_before() {
    let folder = tempfile::tempdir().unwrap();
    let source = include_str!("nccl_stand_in.c");
    let build = |name, version| {
        rankwise_tests::compile_library(folder.path(), name, source, &[version, SONAME])
    };
    build("libnccl.so.2", "-DVERSION=21803");
    let other = build("other.so", "-DVERSION=23207");
    let ranks = Ranks::processes(&[1]).env("LD_LIBRARY_PATH", folder.path().to_str().unwrap());
    ranks.env("NCCL_HOME", "").env("OTHER", other.to_str().unwrap()).run(|| {
        assert_eq!(open(std::env::var("OTHER").unwrap().as_ref()).info().version, "2.32.7");
        assert_eq!(Nccl::open(None).unwrap().info().version, "2.18.3");
        assert_eq!(open("libnccl.so.2".as_ref()).info().version, "2.18.3");
    });
}

/// A library with a barrier of its own.
struct WithBarrier(unsafe extern "C" fn(ncclComm_t) -> ncclResult_t);

impl Variant for WithBarrier {
    const NAME: &str = "with-barrier";

    fn recognize(library: &Library) -> Result<Self> {
        // SAFETY: the field's type is that of `stand_in_barrier` in `nccl_stand_in.c`.
        Ok(Self(unsafe { library.function("stand_in_barrier") }.unwrap()))
    }

    fn describe(&self, info: BackendInfo) -> BackendInfo {
        info.with_ops([OpKind::Barrier]).with_hints(["warm_up"])
    }

    fn configure(&self, comm: &Entered<'_>, hints: &[(String, String)]) -> Result<()> {
        for _ in hints {
            self.barrier(comm)?;
        }
        Ok(())
    }

    unsafe fn launch(&self, comm: &Entered<'_>, launch: &Launch<'_>) -> Option<Result<()>> {
        match launch.op {
            Op::Barrier => Some(self.barrier(comm)),
            _ => None,
        }
    }
}

impl WithBarrier {
    fn barrier(&self, comm: &Entered<'_>) -> Result<()> {
        // SAFETY: the function needs a live communicator, and `Entered` keeps this one from being freed.
        let status = unsafe { self.0(comm.handle()) };
        comm.settle("barrier", status)
    }
}

#[test]
fn a_variant_adds_an_operation_and_a_hint_and_inherits_the_rest() {
    let nccl = StandIn::new(&[]);
    let backend = NcclBased::<WithBarrier>::open(Some(nccl.path.as_os_str())).unwrap();
    let group = builder(0).hint("warm_up", "1").build_with(backend).unwrap();
    group.barrier().unwrap();
    group.broadcast(&mut floats(&group, 2), 0).unwrap();
    assert_eq!(
        nccl.journal(),
        ["init of 1", "barrier", "barrier", "broadcast count=2 type=7 arg=0"]
    );
}
