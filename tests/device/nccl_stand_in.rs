//! The `nccl` backend against a stand-in library: the order of its calls, and what it makes of errors.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libloading::Library;
use rankwise::ErrorKind::{self, Timeout};
use rankwise::{
    Builder, CommBackend, DType, Device, DeviceBuffer, DeviceId, MemoryStore, Nccl, ProcessGroup,
    ReduceOp, Result,
};
use rankwise_backend::{Child, Deadline, Init, Split};
use rankwise_sim_accelerator::SimDevice;
use rankwise_tests::{DEADLINE, OneRank, assert_error, compile_library};

/// `ncclInProgress`.
pub const IN_PROGRESS: c_int = 7;
/// Not an NCCL result: it makes a call block until the communicator is aborted.
pub const BLOCK: c_int = -1;
/// Like [`BLOCK`], but only [`StandIn::release`] ends the call.
pub const HANG: c_int = -2;
const SHORT_TIMEOUT: Duration = Duration::from_millis(200);

/// A build of the stand-in with a state of its own.
pub struct StandIn {
    pub path: PathBuf,
    controls: Library,
    _folder: tempfile::TempDir,
}

impl StandIn {
    pub fn new(flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path =
            compile_library(folder.path(), "libnccl.so.2", include_str!("nccl_stand_in.c"), flags);
        // SAFETY: loading a library runs its constructors, and `nccl_stand_in.c` has none.
        let controls = unsafe { rankwise_backend::open_library(&path) }.unwrap();
        Self { path, controls, _folder: folder }
    }

    /// One of the `stand_in_*` functions, through which a test controls the library.
    fn control<F: Copy>(&self, name: &str) -> F {
        // SAFETY: every caller is in this file, and gives as `F` the function's type in
        // `nccl_stand_in.c`. The pointer is called only while `self` keeps the library loaded.
        unsafe { *self.controls.get(name).unwrap() }
    }

    /// Makes the NCCL function `call`, or every one for `*`, return `code`.
    pub fn inject(&self, call: &str, code: c_int) {
        let inject: extern "C" fn(*const c_char, c_int) = self.control("stand_in_inject");
        inject(CString::new(call).unwrap().as_ptr(), code);
    }

    /// Ends every call that is blocked.
    pub fn release(&self) {
        self.control::<extern "C" fn()>("stand_in_release")();
    }

    fn read_lines(&self, function: &str) -> Vec<String> {
        let mut text = vec![0_u8; 1 << 16];
        self.control::<extern "C" fn(*mut u8)>(function)(text.as_mut_ptr());
        let text = CStr::from_bytes_until_nul(&text).unwrap().to_str().unwrap();
        assert!(!text.contains("VIOLATION"), "{text}");
        text.lines().map(Into::into).collect()
    }

    /// The log of the NCCL calls so far. It fails the test if one of them broke NCCL's rules.
    pub fn journal(&self) -> Vec<String> {
        self.read_lines("stand_in_journal")
    }

    /// The `commName` of each config that had one.
    pub fn names(&self) -> Vec<String> {
        self.read_lines("stand_in_names")
    }

    pub fn wait_for(&self, call: &str) {
        let start = Instant::now();
        while !self.journal().iter().any(|line| line == call) {
            assert!(start.elapsed() < DEADLINE, "no {call} in {:?}", self.journal());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn backend(&self) -> Nccl {
        Nccl::open(Some(self.path.as_os_str())).unwrap()
    }

    pub fn solo(&self) -> ProcessGroup<Nccl> {
        builder(0).build_with(self.backend()).unwrap()
    }

    /// Two ranks on these GPUs.
    pub fn pair(&self, gpus: [usize; 2]) -> [Result<ProcessGroup<Nccl>>; 2] {
        pair(gpus.map(|gpu| Member { gpu, backend: self.backend() }))
    }
}

/// What one rank of a [`pair`] runs on.
pub struct Member<B> {
    pub gpu: usize,
    pub backend: B,
}

/// Builds a group of two ranks, and returns each rank's result.
pub fn pair<B: CommBackend>(members: [Member<B>; 2]) -> [Result<ProcessGroup<B>>; 2] {
    let store = Arc::new(MemoryStore::new());
    let spawn = |rank, member: Member<B>| {
        let builder = builder(member.gpu).rank(rank, 2, store.clone());
        std::thread::spawn(|| builder.build_with(member.backend))
    };
    let [first, second] = members;
    let threads = [spawn(0, first), spawn(1, second)];
    threads.map(|thread| thread.join().unwrap())
}

/// A builder on a simulated device that reports itself as that CUDA GPU.
pub fn builder(gpu: usize) -> Builder {
    ProcessGroup::builder(Device::new(Arc::new(SimDevice(DeviceId::new("cuda", gpu)))))
        .timeout(DEADLINE)
}

/// A communicator of one rank, with no group above it. A group's `split` cannot run on the stand-in,
/// since its ranks exchange their colours through NCCL.
pub fn bare_comm<B: CommBackend>(backend: &B, name: &str) -> B::Comm {
    let no_deadline = Deadline::new(None);
    let device = Arc::new(SimDevice(DeviceId::new("cuda", 0))) as _;
    let mut init = Init::new(name, 0, &[0], &OneRank, &no_deadline);
    init.device = Some(&device);
    backend.create(&init).unwrap()
}

/// Splits a [`bare_comm`].
pub fn split_bare_comm<B: CommBackend>(
    backend: &B,
    parent: &B::Comm,
    name: &str,
) -> Result<Option<B::Comm>> {
    let no_deadline = Deadline::new(None);
    let child = Child::new(Init::new(name, 0, &[0], &OneRank, &no_deadline), &[0]);
    backend.split(parent, &Split::new(Some(child), &no_deadline))
}

pub fn floats(group: &ProcessGroup<impl CommBackend>, len: usize) -> DeviceBuffer {
    DeviceBuffer::zeroed(group.device(), DType::F32, len).unwrap()
}

fn assert_normal_call_sequence(nccl: &StandIn) {
    let [group, peer] = nccl.pair([0, 1]).map(Result::unwrap);
    group.all_reduce(&mut floats(&group, 3), ReduceOp::Min).unwrap();
    group.all_reduce(&mut floats(&group, 0), ReduceOp::Sum).unwrap();
    group.send(&floats(&group, 5), 1).unwrap();
    let calls = nccl.journal().len();
    peer.all_reduce(&mut floats(&peer, 3), ReduceOp::Min).unwrap();
    peer.all_reduce(&mut floats(&peer, 0), ReduceOp::Sum).unwrap();
    peer.recv(&mut floats(&peer, 5), 0).unwrap();
    group.destroy().unwrap();
    drop((group, peer));
    let journal = nccl.journal();
    let expected = "init of 2; init of 2; all_reduce count=3 type=7 arg=3; group {; send count=5 type=7 peer=1; }";
    assert_eq!(journal[..calls].join("; "), expected);
    assert_eq!(journal[calls + 4..], ["finalize", "destroy", "finalize", "destroy"]);
}

#[test]
fn nccl_is_called_in_the_expected_order() {
    assert_normal_call_sequence(&StandIn::new(&[]));
}

#[test]
fn a_call_in_progress_is_polled_before_the_next() {
    let nccl = StandIn::new(&[]);
    nccl.inject("*", IN_PROGRESS);
    assert_normal_call_sequence(&nccl);
}

#[test]
fn newer_functions_are_used_where_they_exist() {
    for (version, calls) in [
        ("-DVERSION=22803", "all_to_all count=2 type=7 arg=0"),
        ("-DVERSION=21801", "group {; send count=2 type=7 peer=1; recv count=2 type=7 peer=1; }"),
    ] {
        let nccl = StandIn::new(&[version]);
        let [group, _peer] = nccl.pair([0, 1]).map(Result::unwrap);
        let setup_calls = nccl.journal().len();
        group.all_to_all(&floats(&group, 4), &mut floats(&group, 4)).unwrap();
        assert_eq!(nccl.journal()[setup_calls..].join("; "), calls);
    }
}

#[test]
fn a_one_rank_average_is_a_sum() {
    let nccl = StandIn::new(&[]);
    let group = nccl.solo();
    group.all_reduce(&mut floats(&group, 1), ReduceOp::Avg).unwrap();
    assert_eq!(nccl.journal()[1], "all_reduce count=1 type=7 arg=0");
}

#[test]
fn a_premultiplied_sum_has_an_operator_for_just_its_call() {
    let nccl = StandIn::new(&[]);
    let [group, _peer] = nccl.pair([0, 1]).map(Result::unwrap);
    let setup_calls = nccl.journal().len();
    let halving = group.with_premul_factor(0.5);
    halving.all_reduce(&mut floats(&group, 3), ReduceOp::PreMulSum).unwrap();
    let expected = "operator factor=0.5 type=7 residence=1; all_reduce count=3 type=7 arg=5; destroy operator 5";
    assert_eq!(nccl.journal()[setup_calls..].join("; "), expected);
}

#[test]
fn a_reduction_that_nccl_lacks_is_refused_and_the_group_stays_usable() {
    let nccl = StandIn::new(&["-DVERSION=22304"]);
    let group = nccl.solo();
    for (dtype, op) in
        [(DType::F8E4M3, ReduceOp::Sum), (DType::I16, ReduceOp::Sum), (DType::U32, ReduceOp::BitOr)]
    {
        let mut values = DeviceBuffer::zeroed(group.device(), dtype, 2).unwrap();
        assert_error(group.all_reduce(&mut values, op), ErrorKind::Unsupported, "has no");
    }
    assert_eq!(nccl.journal(), ["init of 1"]);
    group.barrier().unwrap();
}

#[test]
fn a_call_on_the_lent_communicator_is_released_at_the_deadline_and_only_then_freed() {
    let nccl = StandIn::new(&[]);
    let group = nccl.solo();
    let barrier: extern "C" fn(*mut c_void) -> c_int = nccl.control("stand_in_barrier");
    // SAFETY: the closure passes the handle to its own library, and does not keep it.
    let call = |group: &ProcessGroup<Nccl>| unsafe {
        group.call_native("ncclComm_t", |comm, _stream| barrier(comm))
    };
    assert_eq!(call(&group), Ok(0));
    nccl.inject("barrier", BLOCK);
    assert_error(call(&group.with_timeout(SHORT_TIMEOUT)), Timeout, "nccl_stand_in.rs");
    drop(group);
    assert_eq!(nccl.journal()[1..].join("; "), "barrier; barrier; group {; abort; }");
}

#[test]
fn hints_reach_the_config_and_bad_ones_never_reach_nccl() {
    let nccl = StandIn::new(&[]);
    let build =
        |key, value| builder(0).hint(key, value).hint("net_name", "IB").build_with(nccl.backend());
    assert_error(build("speed", "max"), ErrorKind::InvalidConfig, "no hint \"speed\"");
    assert_error(build("min_ctas", "many"), ErrorKind::InvalidConfig, "min_ctas=\"many\"");
    assert_eq!(nccl.journal(), [""; 0]);
    let _group = build("min_ctas", " 4 ").unwrap();
    assert_eq!(nccl.journal()[0], "config ctas=4..32 net=IB");
}

#[test]
fn bad_arguments_never_reach_nccl() {
    let nccl = StandIn::new(&[]);
    let group = nccl.solo();
    let error = group.all_reduce(&mut [1.0_f32], ReduceOp::Sum);
    assert_error(error, ErrorKind::InvalidArgument, "in host memory but the group is on cuda:0");
    assert_eq!(nccl.journal(), ["init of 1"]);
    group.barrier().unwrap();
}

#[test]
fn an_error_closes_the_nccl_group_and_aborts_each_rank_once() {
    let nccl = StandIn::new(&[]);
    let [group, peer] = nccl.pair([0, 1]).map(Result::unwrap);
    nccl.inject("send", 2);
    let error =
        assert_error(group.send(&floats(&group, 1), 1), ErrorKind::Backend, "ncclSend failed");
    assert!(error.message().contains("the stand-in's warning") && error.vendor_code() == Some(2));
    assert_eq!(group.barrier(), Err(error.clone()));
    group.abort("on purpose");
    assert_eq!([group.destroy(), peer.barrier()], [Err(error.clone()), Err(error)]);
    drop((group, peer));
    assert_eq!(
        nccl.journal()[2..].join("; "),
        "group {; send count=1 type=7 peer=1; }; abort; abort"
    );
}

#[test]
fn a_background_error_aborts_an_idle_group() {
    let nccl = StandIn::new(&[]);
    let group = nccl.solo();
    nccl.control::<extern "C" fn(c_int)>("stand_in_fail_in_background")(6);
    nccl.wait_for("abort");
    assert_eq!(
        assert_error(group.check(), ErrorKind::PeerLost, "an asynchronous error").vendor_code(),
        Some(6)
    );
}

#[test]
fn a_failed_init_is_an_error_with_nccls_code() {
    let nccl = StandIn::new(&[]);
    nccl.inject("init", 1);
    let error = assert_error(
        builder(0).build_with(nccl.backend()),
        ErrorKind::Device,
        "ncclCommInitRankConfig",
    );
    assert_eq!(error.vendor_code(), Some(1));
}

#[test]
fn a_stuck_init_ends_at_the_deadline_and_is_aborted_if_it_ever_returns() {
    let nccl = StandIn::new(&[]);
    nccl.inject("init", BLOCK);
    assert_error(
        builder(0).timeout(SHORT_TIMEOUT).build_with(nccl.backend()),
        Timeout,
        "cannot form group",
    );
    nccl.release();
    nccl.wait_for("abort");
}

#[test]
fn a_stuck_connection_or_finalize_ends_at_the_deadline() {
    for (call, described) in [("all_reduce", "all_reduce(sum) f32[1]"), ("finalize", "destroy")] {
        let nccl = StandIn::new(&[]);
        let group = nccl.solo().with_timeout(SHORT_TIMEOUT);
        nccl.inject(call, BLOCK);
        let result =
            group.all_reduce(&mut floats(&group, 1), ReduceOp::Sum).and_then(|()| group.destroy());
        assert_error(result, Timeout, described);
        nccl.wait_for("abort");
    }
}

#[test]
fn a_split_is_polled_for_its_handle_and_bounded_by_the_deadline() {
    let nccl = StandIn::new(&[]);
    let backend = nccl.backend();
    let no_deadline = Deadline::new(None);
    let short_deadline = Deadline::new(Some(SHORT_TIMEOUT));
    let parent = bare_comm(&backend, "parent");
    let child = Child::new(Init::new("child", 1, &[5, 0], &OneRank, &no_deadline), &[5, 0]);

    nccl.inject("split", IN_PROGRESS);
    let comm = backend.split(&parent, &Split::new(Some(child), &no_deadline)).unwrap();
    backend.destroy(&comm.unwrap()).unwrap();
    nccl.inject("split", BLOCK);
    assert_error(backend.split(&parent, &Split::new(None, &short_deadline)), Timeout, "timed out");
    drop(parent);
    let expected =
        "split color=5 key=1; finalize; destroy; split color=-1 key=0; group {; abort; }";
    assert_eq!(nccl.journal()[1..].join("; "), expected);
}

#[test]
fn ranks_on_one_gpu_are_all_told_how_to_share_it() {
    let nccl = StandIn::new(&[]);
    for result in nccl.pair([0, 0]) {
        let error = assert_error(result, ErrorKind::InvalidConfig, "--share-gpu");
        assert_eq!(error.ranks(), [0, 1]);
    }
    assert_eq!(nccl.journal(), [""; 0]);
}
