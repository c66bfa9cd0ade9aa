//! A backend in Rust that was written against the second release, with the wrapper of its extension. It serves
//! one rank.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use rankwise::{
    Capability, Device, Extension, ExtensionCall, ExtensionInfo, MemoryStore, ProcessGroup,
    Rejected, Work,
};
use rankwise_backend::{
    BackendInfo, CommBackend, DType, Deadline, Error, ErrorKind, Init, Launch, Op, OpKind,
    ReduceOp, RegisteredMemory, Result, RetainedStore,
};

struct Solo;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it is used through a pointer")] [u8; 64]);

impl CommBackend for Solo {
    type Comm = Arc<dyn RetainedStore>;

    fn open(_library: Option<&OsStr>) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> BackendInfo {
        BackendInfo::new("solo", "1")
            .with_ops([OpKind::Coalesced])
            .with_capability([OpKind::AllReduce], &[DType::F32], &[ReduceOp::PreMulSum])
            .with_extension("solo", 1)
            .with_native_handle("NULL")
    }

    fn create(&self, init: &Init<'_>) -> Result<Self::Comm> {
        if init.size() > 1 {
            return Err(Error::new(ErrorKind::Unreachable, "solo reaches no peer"));
        }
        let store = init.store.retain()?;
        store.set("greeting", b"hi")?;
        Ok(store)
    }

    fn destroy(&self, _store: &Self::Comm) -> Result<()> {
        Ok(())
    }

    fn abort(&self, _store: &Self::Comm) {}

    fn is_recv_posted(&self, _store: &Self::Comm, _peer: usize) -> Option<bool> {
        Some(false)
    }

    unsafe fn alloc(
        &self,
        _store: &Self::Comm,
        bytes: usize,
        _deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        let mut lines = vec![CacheLine([0; 64]); bytes.div_ceil(64)];
        // SAFETY: the vector is aligned and long enough, and nothing but its drop touches it.
        Ok(Some(unsafe { RegisteredMemory::new(lines.as_mut_ptr().cast(), bytes, lines) }))
    }

    unsafe fn launch(&self, store: &Self::Comm, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: a launch's buffers are valid host memory of their type, and the wrapper gives the extension
        // two bytes to write. The handle is never read.
        unsafe {
            match *launch.op {
                Op::AllReduce { input, output, .. } => {
                    let factor = launch.premul_factor()? as f32;
                    for index in 0..input.len() {
                        let value = input.ptr().cast::<f32>().add(index).read();
                        output.ptr().cast::<f32>().add(index).write(value * factor);
                    }
                }
                Op::Coalesced(calls) => {
                    let mut one = *launch;
                    for call in calls {
                        one.op = call;
                        self.launch(store, &one)?;
                    }
                }
                Op::Extension { output, .. } => {
                    let greeting = store.wait("greeting", Duration::ZERO)?.unwrap_or_default();
                    output.as_bytes_mut().copy_from_slice(&greeting);
                }
                Op::Native(call) => call.run(std::ptr::null_mut(), launch.stream)?,
                _ => return Err(Error::unsupported(launch.op.kind())),
            }
        }
        Ok(())
    }
}

struct SoloCalls(ProcessGroup);

impl Extension for SoloCalls {
    const NAME: &str = "solo";
    const VERSION: u32 = 1;

    fn new(group: ProcessGroup) -> Self {
        Self(group)
    }
}

impl SoloCalls {
    fn greet(&self) -> Result<[u8; 2]> {
        let mut output = [0; 2];
        // SAFETY: the call writes two bytes.
        unsafe {
            self.0.call_extension_into(ExtensionCall::new("solo", "greet"), &0_u8, &mut output)
        }?;
        Ok(output)
    }

    fn start_greet(&self, output: Vec<u8>) -> Result<Work<Vec<u8>>, Rejected<Vec<u8>>> {
        if output.len() != 2 {
            let error = Error::new(ErrorKind::InvalidArgument, "give two bytes");
            return Err(Rejected::new(error, output));
        }
        // SAFETY: the call writes two bytes.
        unsafe { self.0.start().call_extension(ExtensionCall::new("solo", "greet"), output) }
    }
}

#[test]
fn the_backend_runs() -> Result<()> {
    let builder = ProcessGroup::builder(Device::for_rank(&Solo)?);
    let group = builder.rank(0, 1, Arc::new(MemoryStore::new())).build_with(Solo)?;
    let _: Vec<Capability> = group.backend_info().capabilities();
    let extension: &ExtensionInfo = &group.backend_info().extensions[0];
    assert_eq!((&*extension.name, extension.version), ("solo", 1));

    let mut values = group.alloc::<f32>(3)?;
    values.as_mut_slice::<f32>()?.fill(1.5);
    let doubling = group.with_premul_factor(2.0);
    doubling.coalesce(|calls| calls.all_reduce(&mut values, ReduceOp::PreMulSum))?;
    assert_eq!(values.as_slice::<f32>()?, [3.0; 3]);

    let calls = group.extension::<SoloCalls>()?;
    assert_eq!(&calls.greet()?, b"hi");
    assert_eq!(calls.start_greet(vec![0; 2])?.wait()?, b"hi");
    assert_eq!(calls.start_greet(vec![7]).err().map(Rejected::into_buffers), Some(vec![7]));
    // SAFETY: the handle is not used.
    assert!(unsafe { group.call_native("NULL", |handle, _stream| handle.is_null()) }?);
    group.destroy()
}
