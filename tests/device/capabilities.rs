//! A device backend that lacks operations, types or reductions.

use std::sync::Arc;

use rankwise::DType::{F32, U8};
use rankwise::ErrorKind::{Mismatch, Unsupported};
use rankwise::ReduceOp::{Max, Sum};
use rankwise::{
    AnyBackend, BackendInfo, CommBackend, Device, MemoryStore, OpKind, ProcessGroup, Result,
};
use rankwise_backend::{Init, Launch, Layer, LayerComm, Layered, Op};
use rankwise_conformance::Suite;
use rankwise_sim_accelerator::Sim;
use rankwise_tests::{Transparent, assert_error, buffer, threads, within_deadline};

/// A stand-in that lists only the sum and maximum of `f32` and `u8`, for one operation.
#[derive(Clone)]
struct Narrow(OpKind);

// SAFETY: `info` lists a part of what the wrapped backend has, and launches are passed on.
unsafe impl Layer for Narrow {
    const NAME: &str = "narrow";
    type State = ();

    fn open() -> Result<Self> {
        Ok(Self(OpKind::AllReduce))
    }

    fn new_state(&self, _: &Init<'_>) -> Result<()> {
        Ok(())
    }

    fn info(&self, inner: BackendInfo) -> BackendInfo {
        let info = BackendInfo::new("narrow", "1").with_device_kind(inner.device_kind);
        info.with_capability([self.0], &[F32, U8], &[Sum, Max])
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<()>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let is_listed = match *launch.op {
            Op::Transfers(all) => {
                all.iter().all(|one| rankwise::DType::BASIC.contains(&one.buffer.dtype()))
            }
            op => {
                op.kind() == self.0
                    && matches!((op.input().dtype(), op.reduction()), (F32 | U8, Some(Sum | Max)))
            }
        };
        assert!(is_listed, "{:?}", launch.op);
        // SAFETY: the launch is passed on unchanged.
        unsafe { inner.launch(&comm.inner, launch) }
    }
}

#[test]
fn either_reducing_operation_gives_all_the_others() {
    for kind in [OpKind::AllReduce, OpKind::Reduce] {
        let backend = Layered::new(Narrow(kind), Sim);
        assert!(backend.info().can_reduce(OpKind::ReduceScatter, rankwise::DType::Bool, Sum));
        let report = Suite::new(backend).only("/types").run_threads(2).unwrap();
        assert!(report.is_success(), "with only {kind}:\n{report}");
    }
}

#[test]
fn what_cannot_be_composed_is_refused_and_the_group_stays_usable() {
    threads(AnyBackend::new(Layered::new(Narrow(OpKind::AllReduce), Sim)), 2, |group| {
        // Only one rank makes these calls, so they must leave no trace in the group.
        if group.rank() == 0 {
            let text = "has no sum of i16, and rankwise cannot compute on its device; convert the buffer to \
                        one of u8, f32, bool";
            let error = assert_error(
                group.all_reduce(&mut buffer(&group, &[1_i16]), Sum),
                Unsupported,
                text,
            );
            assert!(error.message().starts_with(&format!("all_reduce at {}", file!())), "{error}");
            assert_error(group.start().reduce(buffer(&group, &[1_i16]), Sum, 0), Unsupported, text);
        }
        let mut ones = buffer(&group, &[1.0_f32]);
        group.all_reduce(&mut ones, Sum).unwrap();
        assert_eq!(ones.to_vec::<f32>().unwrap(), [2.0]);
        group.destroy().unwrap();
    });
}

#[test]
fn ranks_that_would_compose_differently_do_not_form_a_group() {
    let store = Arc::new(MemoryStore::new());
    let build = move |rank: usize| {
        let backend = Layered::new(Narrow([OpKind::AllReduce, OpKind::Reduce][rank]), Sim);
        // The layer composes what is missing, so both ranks' infos list the same.
        let backend = Layered::new(Transparent, backend);
        let builder = ProcessGroup::builder(Device::for_backend(&backend, rank).unwrap());
        let result = builder.rank(rank, 2, store.clone()).build_with(backend);
        assert_error(result, Mismatch, "with other capabilities");
    };
    within_deadline(move || {
        std::thread::scope(|scope| {
            scope.spawn(|| build(0));
            build(1);
        })
    });
}
