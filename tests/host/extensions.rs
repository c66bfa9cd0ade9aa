//! A backend's own calls, through the example backend's wrapper, and its native handle.

use std::ffi::{OsStr, c_void};
use std::sync::{Arc, Barrier};
use std::time::Duration;

use acme_extras::AcmeExtras;
use rankwise::ErrorKind::{InvalidArgument, Mismatch, Panicked, Timeout, Unsupported};
use rankwise::{AnyBackend, BackendInfo, CommBackend, Extension, ExtensionCall, ProcessGroup};
use rankwise::{ReduceOp, Result, Shm};
use rankwise_backend::{Init, Launch, Layer, LayerComm, Layered, Op};
use rankwise_tests::{assert_error, plugin, threads};

fn open(selection: &str) -> AnyBackend {
    AnyBackend::open(Some(OsStr::new(selection))).unwrap()
}

fn acme() -> AnyBackend {
    open(&plugin("acme"))
}

#[test]
fn a_call_runs_in_the_groups_order_and_is_recorded_even_through_a_layer() {
    for backend in [acme(), open(&format!("{}:{}", plugin("log"), plugin("acme")))] {
        threads(backend, 3, |group| {
            let earlier = group.start().all_reduce(vec![1_u32; 100_000], ReduceOp::Sum).unwrap();
            let extras = group.with_label("grads").extension::<AcmeExtras>().unwrap();
            // The second value has more bits than two bytes keep.
            let mut values = [group.rank() as f32, 257.0];
            let line = line!() + 1;
            extras.compressed_all_reduce(&mut values, 2).unwrap();
            assert_eq!(values, [3.0, 768.0]);
            assert_eq!(earlier.wait().unwrap(), [3; 100_000]);

            let last = group.dump().operations.pop().unwrap();
            let expected =
                format!("acme.compressed_all_reduce f32[2] \"grads\" at {}:{line}", file!());
            assert_eq!(last.to_string(), expected);
            assert_eq!(last.collective, Some(2));
        });
    }
}

#[test]
fn ranks_that_differ_in_arguments_or_lengths_are_named() {
    for (odd_bytes, odd_len, text) in [(3, 4, "different arguments"), (2, 5, "f32[5]")] {
        threads(acme(), 3, move |group| {
            let extras = group.extension::<AcmeExtras>().unwrap();
            let result = match group.rank() {
                1 => extras.compressed_all_reduce(&mut vec![1.0; odd_len], odd_bytes),
                _ => extras.compressed_all_reduce(&mut [1.0; 4], 2),
            };
            assert_eq!(assert_error(result, Mismatch, text).ranks(), [1]);
        });
    }
}

#[test]
fn a_call_is_held_to_the_timeout() {
    let finished = Arc::new(Barrier::new(2));
    threads(acme(), 2, move |group| {
        let extras =
            group.with_timeout(Duration::from_millis(50)).extension::<AcmeExtras>().unwrap();
        let result = (group.rank() == 0).then(|| extras.compressed_all_reduce(&mut [1.0], 2));
        finished.wait();
        if let Some(result) = result {
            assert_eq!(assert_error(result, Timeout, "acme.compressed_all_reduce").ranks(), [1]);
        }
    });
}

#[derive(Debug)]
struct NewerExtras;

impl Extension for NewerExtras {
    const NAME: &str = "acme";
    const VERSION: u32 = 2;

    fn new(_: ProcessGroup) -> Self {
        Self
    }
}

#[test]
fn what_a_backend_lacks_is_refused_and_the_group_stays_usable() {
    threads(acme(), 2, |group| {
        assert_error(group.extension::<NewerExtras>(), Unsupported, "has version 1");
        let extras = group.extension::<AcmeExtras>().unwrap();
        assert_error(extras.compressed_all_reduce(&mut [1.0], 9), InvalidArgument, "not 9");
        group.barrier().unwrap();
    });
    threads(Shm::default(), 2, |group| {
        assert_error(
            group.extension::<AcmeExtras>(),
            Unsupported,
            "has no extension \"acme\", nor any other",
        );
        let call = ExtensionCall::new("acme", "compressed_all_reduce");
        // SAFETY: both calls are refused before they reach the backend.
        unsafe {
            assert_error(group.start().call_extension(call, 1.0_f32), Unsupported, "no extension");
            assert_error(
                group.call_native("ncclComm_t", |_, _| ()),
                Unsupported,
                "lends no handle",
            );
        }
        group.barrier().unwrap();
    });
}

/// A stand-in for a vendor's library. Its native handle is the rank, and its one call writes the length of
/// its input and its local argument to its output. Neither communicates.
#[derive(Clone)]
struct Local;

// SAFETY: `launch` runs the two operations that `info` adds, and passes the others on.
unsafe impl Layer for Local {
    const NAME: &str = "local";
    type State = usize;

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn new_state(&self, init: &Init<'_>) -> Result<usize> {
        Ok(init.rank)
    }

    fn info(&self, inner: BackendInfo) -> BackendInfo {
        inner.with_extension("local", 1).with_native_handle("size_t *")
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<usize>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        // SAFETY: the output is the launch's, the handle is a `usize` that outlives the call, and anything
        // else is passed on unchanged.
        unsafe {
            match *launch.op {
                Op::Extension { call, input, output } => {
                    output
                        .as_bytes_mut()
                        .copy_from_slice(&[input.len() as u8, call.local_arguments[0]]);
                    Ok(())
                }
                Op::Native(call) => {
                    call.run((&raw const comm.state).cast_mut().cast(), launch.stream)
                }
                _ => inner.launch(&comm.inner, launch),
            }
        }
    }
}

rankwise_backend::register_backend!("test-local", Layered<Local>);

/// The stand-in linked, and behind a plugin, where each call crosses the ABI both ways.
fn local_backends() -> [AnyBackend; 2] {
    [open("test-local"), open(&format!("{}:test-local", plugin("log")))]
}

#[test]
fn local_arguments_and_their_lengths_may_differ() {
    for backend in local_backends() {
        threads(backend, 2, |group| {
            let rank = group.rank() as u8;
            let local_arguments = [10 + rank];
            let call = ExtensionCall::new("local", "echo")
                .with_local_arguments(&local_arguments)
                .with_uneven(true);
            let input = vec![0.0_f64; rank.into()];
            // SAFETY: the call takes any input, one local argument, and an output of two bytes.
            let work = unsafe { group.start().call_extension_into(call, input, [0_u8; 2]) };
            assert_eq!(work.unwrap().wait().unwrap().1, [rank, 10 + rank]);
            group.destroy().unwrap();
        });
    }
}

#[test]
fn the_native_handle_is_lent_by_its_type() {
    for backend in local_backends() {
        threads(backend, 2, |group| {
            // SAFETY: the handle points to a `usize`, which is only read.
            let read = |handle: *mut c_void, _| unsafe { handle.cast::<usize>().read() };
            // SAFETY: the closure neither keeps the handle nor calls the group.
            unsafe {
                assert_error(group.call_native("MPI_Comm", read), Unsupported, "lends size_t *");
                assert_eq!(group.call_native("size_t *", read), Ok(group.rank()));
            }
            assert_eq!(group.dump().operations.pop().unwrap().call, "call_native");
            group.destroy().unwrap();
        });
    }
}

#[test]
fn a_panic_with_the_native_handle_fails_the_group() {
    for backend in local_backends() {
        threads(backend, 1, |group| {
            // SAFETY: the closure does not use the handle.
            let result = unsafe { group.call_native("size_t *", |_, _| panic!("as asked")) };
            assert_error(result, Panicked, "as asked");
            assert_error(group.barrier(), Panicked, "as asked");
        });
    }
}

#[test]
fn a_call_that_ends_in_a_layer_is_compared_with_its_output() {
    threads(open("test-local"), 3, |group| {
        let call = ExtensionCall::new("local", "echo").with_local_arguments(&[0]);
        // SAFETY: the call takes any input, one local argument, and an output of two bytes.
        let result = unsafe {
            match group.rank() {
                2 => group.call_extension_into(call, &1_u8, &mut 0_u16),
                _ => group.call_extension_into(call, &1_u8, &mut [0_u8; 2]),
            }
        };
        let error = assert_error(result.and_then(|()| group.destroy()), Mismatch, "or outputs");
        assert_eq!(error.ranks(), [2]);
    });
}
