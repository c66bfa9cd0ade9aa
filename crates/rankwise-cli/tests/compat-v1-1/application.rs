//! An application that was written against the second release, with a layer of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rankwise::{
    AnyBackend, DType, Device, Env, ErrorKind, Extension, ExtensionCall, F8E4M3, MemoryStore, Mesh,
    OpKind, ProcessGroup, ReduceOp, Result, bf16,
};
use rankwise_backend::{BackendInfo, CommBackend, Init, Launch, Layer, LayerComm, Layered};
use rankwise_ddp::DataParallel;

/// Runs on 4 ranks.
pub fn main() -> Result<()> {
    let group = ProcessGroup::from_env(Device::host())?;
    assert!(!Env::read()?.is_newcomer());
    types_and_reductions(&group)?;
    coalescing(&group)?;
    registered_memory(&group)?;
    if group.backend_info().name == "tally" {
        backends_own_calls(&group)?;
    } else {
        let refusal = group.extension::<TallyCalls>().err().map(|error| error.kind());
        assert_eq!(refusal, Some(ErrorKind::Unsupported));
    }
    messages(&group)?;
    more_groups(&group)?;
    training(&group)?;
    checked_labels();
    growing()?;
    own_layer()?;
    println!("rank {} of {} is done on {}", group.rank(), group.size(), group.backend_info().name);
    group.destroy()
}

fn types_and_reductions(group: &ProcessGroup) -> Result<()> {
    assert!(group.backend_info().can_reduce(OpKind::AllReduce, DType::U16, ReduceOp::BitOr));
    let mut bits = 1_u16 << group.rank();
    group.all_reduce(&mut bits, ReduceOp::BitOr)?;
    assert_eq!(bits, 0b1111);

    let mut any = [group.rank() == 1, false];
    group.all_reduce(&mut any, ReduceOp::Max)?;
    assert_eq!(any, [true, false]);

    let mut small = F8E4M3::from_f32(0.5);
    group.all_reduce(&mut small, ReduceOp::Sum)?;
    assert_eq!(small.to_f32(), 2.0);

    let mut weighted = 1.0_f32;
    let with_factor = group.with_premul_factor(group.rank() as f64 + 1.0);
    with_factor.all_reduce(&mut weighted, ReduceOp::PreMulSum)?;
    assert_eq!(weighted, 10.0);
    Ok(())
}

fn coalescing(group: &ProcessGroup) -> Result<()> {
    let mut tensors = vec![vec![1_i16; 4]; 3];
    let mut step = group.rank();
    group.coalesce(|calls| {
        for tensor in &mut tensors {
            calls.all_reduce(tensor, ReduceOp::Sum);
        }
        calls.broadcast(&mut step, 2);
    })?;
    let work = group.start().coalesce(tensors, |tensors, calls| {
        for tensor in tensors {
            calls.all_reduce(tensor, ReduceOp::Sum);
        }
    })?;
    assert_eq!(work.wait()?, [[16; 4]; 3]);
    assert_eq!(step, 2);
    Ok(())
}

const REGISTERED_LEN: usize = 1 << 16;

fn registered_memory(group: &ProcessGroup) -> Result<()> {
    let mut gradients = group.alloc::<f32>(REGISTERED_LEN)?;
    gradients.as_mut_slice::<f32>()?[1..].fill(1.5);
    group.all_reduce(&mut gradients, ReduceOp::Sum)?;
    assert_eq!(gradients.as_slice::<f32>()?[..2], [0.0, 6.0]);
    Ok(())
}

/// The wrapper for the extension of `plugin.c`.
struct TallyCalls(ProcessGroup);

impl Extension for TallyCalls {
    const NAME: &str = "tally";
    const VERSION: u32 = 2;

    fn new(group: ProcessGroup) -> Self {
        Self(group)
    }
}

impl TallyCalls {
    fn describe(&self, peer: u8) -> Result<String> {
        let local_arguments = [peer];
        let call = ExtensionCall::new(Self::NAME, "describe")
            .with_arguments(b"all")
            .with_local_arguments(&local_arguments)
            .with_uneven(true);
        let mut text = vec![0_u8; 200 + self.0.rank()];
        // SAFETY: the call takes one local argument, and writes no more than its buffer holds.
        unsafe { self.0.call_extension(call, &mut text)? };
        Ok(String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned())
    }
}

/// As in `plugin.c`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Tally {
    coalesced_all_reduces: u64,
    allocated_bytes: u64,
    latest_factor: f64,
}

fn backends_own_calls(group: &ProcessGroup) -> Result<()> {
    let next = (group.rank() + 1) % group.size();
    let labelled = group.with_label("step").with_call_site("train.py", 7);
    assert_eq!(
        labelled.extension::<TallyCalls>()?.describe(next as u8)?,
        format!(
            "tally.describe(all) uneven=1 step at train.py:7 \
             rank={next} address=127.0.0.1 link=0 heartbeat=100000000000"
        )
    );

    // SAFETY: the handle points to a `Tally`, and is only read within the call.
    let tally = unsafe { group.call_native("Tally*", |handle, _stream| *handle.cast::<Tally>())? };
    assert_eq!(tally.coalesced_all_reduces, 6);
    assert_eq!(tally.allocated_bytes, 4 * REGISTERED_LEN as u64);
    assert_eq!(tally.latest_factor, group.rank() as f64 + 1.0);
    Ok(())
}

fn messages(group: &ProcessGroup) -> Result<()> {
    let prompt = (group.rank() == 0).then(|| "Hello".to_owned());
    assert_eq!(group.broadcast_value(prompt.as_ref(), 0)?, "Hello");
    assert_eq!(group.all_gather_value(&group.rank())?, [0, 1, 2, 3]);
    assert_eq!(group.start().broadcast_bytes(&[group.rank() as u8], 3)?.wait()?, [3]);

    let link = group.link(group.rank() ^ 1)?;
    let request = link.start().recv_bytes()?;
    link.send_bytes(b"ping")?;
    assert_eq!(request.wait()?, b"ping");
    Ok(())
}

fn more_groups(group: &ProcessGroup) -> Result<()> {
    let mesh: Mesh = group.mesh(&[("dp", 2), ("tp", 2)])?;
    let mut sum = group.rank();
    mesh.group("tp")?.all_reduce(&mut sum, ReduceOp::Sum)?;
    assert_eq!(sum, [1, 1, 5, 5][group.rank()]);
    mesh.destroy()?;

    let over_tcp = group.on_device(&Device::host(), &AnyBackend::open(Some("tcp".as_ref()))?)?;
    over_tcp.barrier()?;
    assert_eq!(over_tcp.backend_info().name, "tcp");
    over_tcp.destroy()
}

fn training(group: &ProcessGroup) -> Result<()> {
    let mut parallel = DataParallel::builder(group).build([[2]])?;
    let mut gradient = [bf16::from_f32(group.rank() as f32); 2];
    parallel.ready(0, &gradient)?;
    parallel.finish()?;
    parallel.read(0, &mut gradient)?;
    assert_eq!(gradient[1].to_f32(), 1.5);
    Ok(())
}

fn checked_labels() {
    let result = rankwise::local(
        2,
        |_| Ok(Device::host()),
        |group| {
            let labelled = group.with_checked_label(["[2, 3]", "[3, 2]"][group.rank()]);
            labelled.all_reduce(&mut [0_u8; 6], ReduceOp::Sum)?;
            group.destroy()
        },
    );
    assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::Mismatch));
}

fn growing() -> Result<()> {
    let store = Arc::new(MemoryStore::new());
    let builder = || ProcessGroup::builder(Device::host()).backend("shm").interrupt(|| false);
    let alone = builder().rank(0, 1, store.clone()).build()?;
    assert!(alone.grow()?.is_none());

    let newcomer = builder().rank(1, 0, store);
    let newcomer = std::thread::spawn(move || {
        let group = newcomer.join()?;
        group.barrier()?;
        group.destroy_with_reason("it has finished")
    });
    let larger = loop {
        if let Some(larger) = alone.grow()? {
            break larger;
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    assert_eq!(larger.members(), [0, 1]);
    larger.barrier()?;
    newcomer.join().expect("the newcomer does not panic")?;
    larger.destroy()
}

/// Adds the value of its hint to [`COUNTED`] at each launch with the label "counted".
struct Counter;

static COUNTED: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it only adds a hint, and passes each launch on unchanged.
unsafe impl Layer for Counter {
    const NAME: &str = "counter";
    type State = usize;

    fn open() -> Result<Self> {
        Ok(Self)
    }

    fn info(&self, inner: BackendInfo) -> BackendInfo {
        inner.with_hints(["step"])
    }

    fn new_state(&self, init: &Init<'_>) -> Result<usize> {
        assert!(!init.is_link && init.heartbeat_timeout.is_some());
        Ok(init.hint("step").map_or(1, |text| text.parse().expect("the step is a number")))
    }

    unsafe fn launch(
        &self,
        inner: &AnyBackend,
        comm: &LayerComm<usize>,
        launch: &Launch<'_>,
    ) -> Result<()> {
        if launch.site.label == Some("counted") {
            COUNTED.fetch_add(comm.state, Ordering::Relaxed);
        }
        // SAFETY: the launch is passed on unchanged.
        unsafe { inner.launch(&comm.inner, launch) }
    }
}

fn own_layer() -> Result<()> {
    let backend = Layered::new(Counter, AnyBackend::open(Some("shm".as_ref()))?);
    let builder = ProcessGroup::builder(Device::host()).rank(0, 1, Arc::new(MemoryStore::new()));
    let group = builder.hint("step", "5").build_with(backend)?;
    group.with_label("counted").all_reduce(&mut 1_u8, ReduceOp::BitXor)?;
    assert_eq!(COUNTED.load(Ordering::Relaxed), 5);
    group.destroy()
}
