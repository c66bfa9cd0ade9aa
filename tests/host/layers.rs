//! Backends that wrap others: linked, as plugins, and written in C.

use std::ffi::OsStr;
use std::sync::{Arc, Mutex};

use rankwise::ErrorKind::{Device as DeviceError, InvalidConfig, Mismatch, Unavailable};
use rankwise::{AnyBackend, CommBackend, Device, ProcessGroup, ReduceOp, Result, Shm};
use rankwise_backend::{Init, Launch, Layer, LayerComm, Layered, Op};
use rankwise_conformance::Suite;
use rankwise_tests::{Ranks, Transparent, assert_error, compile_library, plugin, threads};

fn open(selection: &str) -> Result<AnyBackend> {
    AnyBackend::open(Some(OsStr::new(selection)))
}

/// Notes each launch of rank 0.
#[derive(Clone, Default)]
struct Spy(Arc<Mutex<Vec<String>>>);

// SAFETY: it changes neither the communicators, the info nor a launch.
unsafe impl Layer for Spy {
    const NAME: &str = "spy";
    type State = usize;

    fn open() -> Result<Self> {
        Ok(Self::default())
    }

    fn new_state(&self, init: &Init<'_>) -> Result<usize> {
        Ok(init.rank)
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<usize>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        if comm.state == 0 {
            let input = launch.op.input();
            let seen =
                format!("{} {}[{}] {}", launch.op.kind(), input.dtype(), input.len(), launch.site);
            self.0.lock().unwrap().push(seen);
        }
        // SAFETY: the launch is passed on unchanged.
        unsafe { inner.launch(&comm.inner, launch) }
    }
}

rankwise_backend::register_backend!("transparent", Layered<Transparent>);

#[test]
fn a_layer_sees_the_applications_call_whole_even_if_it_is_composed() {
    let spy = Spy::default();
    let backend = Layered::new(spy.clone(), open(&plugin("acme")).unwrap());
    let line = line!() + 2;
    threads(backend, 3, |group| {
        group.with_label("loss").all_reduce(&mut [1_i16; 7], ReduceOp::BitOr).unwrap();
    });
    let expected = format!("all_reduce i16[7] \"loss\" at {}:{line}", file!());
    assert_eq!(*spy.0.lock().unwrap(), [expected]);
}

#[test]
fn all_else_is_forwarded() {
    let faulty = plugin("faulty");
    let stack = |bug: &str| open(&format!("transparent:{}:{faulty}{bug}", plugin("log"))).unwrap();
    assert_eq!(stack("").info().version, "over log over faulty 1");
    threads(stack(""), 3, |group| {
        let child = group.split(Some(0), group.size() - group.rank()).unwrap().unwrap();
        assert_eq!(child.dump().backend_state.unwrap()["origin"], "split to [2, 1, 0]");
    });
    threads(stack(":fails"), 2, |group| {
        let error = assert_error(group.barrier(), DeviceError, "as\0asked");
        assert_eq!((error.ranks(), error.vendor_code()), (&[1][..], Some(-77)));
    });
}

#[test]
fn a_layer_over_a_device_conforms() {
    let backend = open(&format!("transparent:{}", plugin("sim-accelerator"))).unwrap();
    let report = Suite::new(backend).only("reduce").run_threads(2).unwrap();
    assert!(report.is_success(), "{report}");
}

/// Fails to connect if it is given any hint, since it lists none.
struct RefusesHints;

// SAFETY: it changes neither the communicators, the info nor a launch.
unsafe impl Layer for RefusesHints {
    const NAME: &str = "refuses-hints";
    type State = ();

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn new_state(&self, init: &Init<'_>) -> Result<()> {
        assert_eq!(init.hints, []);
        Ok(())
    }
}

rankwise_backend::register_backend!("test-refuses-hints", Layered<RefusesHints>);

#[test]
fn a_layers_hint_stops_at_the_layer() {
    let builder = ProcessGroup::builder(Device::host())
        .backend(format!("{}:test-refuses-hints", plugin("log")));
    assert_error(builder.clone().hint("log_min_us", "soon").build(), InvalidConfig, "whole number");
    let group = builder.hint("log_min_us", "1000000").build().unwrap();
    group.split(Some(0), 0).unwrap().unwrap().barrier().unwrap();
}

/// The obvious wrapper, which opens whatever the user has selected.
struct OpensTheDefault;

// SAFETY: it changes neither the communicators, the info nor a launch.
unsafe impl Layer for OpensTheDefault {
    const NAME: &str = "obvious";
    type State = ();

    fn open() -> Result<Self> {
        AnyBackend::open(None).map(|_| Self)
    }

    fn new_state(&self, _: &Init<'_>) -> Result<()> {
        Ok(())
    }
}

rankwise_backend::register_backend!("test-obvious", Layered<OpensTheDefault>);

#[test]
fn a_backend_that_opens_itself_is_an_error() {
    Ranks::processes(&[1]).env("RANKWISE_BACKEND", "test-obvious").run(|| {
        assert_error(AnyBackend::open(None), InvalidConfig, "\"test-obvious\" opens itself");
        open("shm").unwrap();
    });
}

#[test]
fn a_bad_stack_says_what_is_wrong() {
    let log = plugin("log");
    assert_error(open(&format!("{log}:smh")), Unavailable, "no backend is named \"smh\"");
    assert_error(open(&("transparent:".repeat(10_000) + "shm")), InvalidConfig, "at most 16");
    assert_error(open(&(format!("{log}:").repeat(100) + "shm")), InvalidConfig, "at most 16");
}

#[test]
fn a_plugin_in_c_wraps_a_linked_backend() {
    let folder = tempfile::tempdir().unwrap();
    let layer = compile_library(
        folder.path(),
        "layer.so",
        include_str!("../../examples/c-plugin/last_call.c"),
        &["-Werror"],
    );
    threads(open(&format!("{}:shm", layer.display())).unwrap(), 2, |group| {
        let mut value = 3_u16;
        let line = line!() + 1;
        group.all_reduce(&mut value, ReduceOp::Sum).unwrap();
        assert_eq!(value, 6);
        let seen = group.dump().backend_state.unwrap();
        assert_eq!(seen["last_call"], format!("2 bytes at {}:{line}", file!()));
        assert!(seen.contains_key("segment_bytes"), "{seen:?}");
        assert_eq!(group.backend_info().name, "last-call");
    });
}

/// Reduces only the first element on rank 2, as a layer might whose hint is set on only some ranks.
#[derive(Clone)]
struct Lopsided;

// SAFETY: it only shortens both buffers of an all-reduce.
unsafe impl Layer for Lopsided {
    const NAME: &str = "lopsided";
    type State = bool;

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn new_state(&self, init: &Init<'_>) -> Result<bool> {
        Ok(init.rank == 2)
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<bool>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let op = match *launch.op {
            Op::AllReduce { input, output, op } if comm.state => {
                Op::AllReduce { input: input.slice(0..1), output: output.slice(0..1), op }
            }
            op => op,
        };
        let mut changed = *launch;
        changed.op = &op;
        // SAFETY: the buffers are those of the launch, or their equally long beginnings.
        unsafe { inner.launch(&comm.inner, &changed) }
    }
}

#[test]
fn a_change_on_only_some_ranks_is_a_mismatch() {
    threads(Layered::new(Lopsided, Shm::default()), 3, |group| {
        let result = group.all_reduce(&mut [1.0_f32; 4], ReduceOp::Sum);
        assert_eq!(assert_error(result, Mismatch, "").ranks(), [2]);
    });
}
