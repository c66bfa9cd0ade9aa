//! A stand-in for a vendor's plugin: `shm`, with the bug that is named in place of a library, as in
//! `./librankwise_faulty.so:wrong-root`. With no bug it is correct, and uses every entry of the ABI.

mod peer_faults;

use std::ffi::OsStr;
use std::sync::{Arc, OnceLock};

use rankwise_backend::{
    BackendInfo, CommBackend, DType, Deadline, Dump, Error, ErrorKind, Init, Launch, Op, Parts,
    RawBuffer, ReduceOp, RegisteredMemory, Result, Split, Transfer,
};
use rankwise_shm::{Shm, ShmComm};

use crate::peer_faults::{Processes, mishandle};

rankwise_backend::export_backend!(Faulty);

struct Faulty {
    bug: String,
    shm: Shm,
}

struct Comm {
    shm: ShmComm,
    processes: Processes,
    /// How it was made, for the dump.
    origin: String,
    first_memory: OnceLock<Arc<RegisteredMemory>>,
}

impl Faulty {
    /// Never returns if `bug` is the selected bug.
    fn hang_if(&self, bug: &str) {
        if self.bug == bug {
            std::thread::sleep(std::time::Duration::MAX);
        }
    }

    fn create_comm(&self, init: &Init<'_>, origin: String) -> Result<Comm> {
        if self.bug == "dies-in-a-create-of-three" && init.rank == 1 && init.size() == 3 {
            std::process::abort();
        }
        if self.bug == "rank-1-cannot-connect" && init.rank == 1 {
            return Err(Error::new(ErrorKind::Backend, "no route"));
        }
        tracing::info!(hints = ?init.hints, "{origin}");
        if self.bug == "needs-a-launcher" && std::env::var_os("PMI_STAND_IN").is_none() {
            return Err(Error::new(ErrorKind::InvalidConfig, "no launcher has started this"));
        }
        let processes = Processes::exchange(&self.bug, init)?;
        Ok(Comm { shm: self.shm.create(init)?, processes, origin, first_memory: OnceLock::new() })
    }

    /// The operation that the selected bug runs in place of `op`.
    fn corrupt<'a>(&self, op: Op<'a>) -> Op<'a> {
        let even_prefix = |buffer: RawBuffer| buffer.slice(0..buffer.len() / 2 * 2);
        let retype = |buffer: RawBuffer, dtype| RawBuffer::new(buffer.ptr(), buffer.len(), dtype);
        match (&*self.bug, op) {
            ("drops-tail", Op::AllReduce { input, output, op }) => {
                Op::AllReduce { input: even_prefix(input), output: even_prefix(output), op }
            }
            ("max-is-min", Op::AllReduce { input, output, op: ReduceOp::Max }) => {
                Op::AllReduce { input, output, op: ReduceOp::Min }
            }
            ("signed-u32", Op::AllReduce { input, output, op }) if input.dtype() == DType::U32 => {
                Op::AllReduce {
                    input: retype(input, DType::I32),
                    output: retype(output, DType::I32),
                    op,
                }
            }
            ("cuts-at-256-mib", Op::AllReduce { input, output, op }) => {
                Op::AllReduce { input: cut_at_256_mib(input), output: cut_at_256_mib(output), op }
            }
            ("wrong-root", Op::Broadcast { buffer, .. }) => Op::Broadcast { buffer, root: 0 },
            ("cuts-large", Op::Broadcast { buffer, root }) => {
                Op::Broadcast { buffer: buffer.slice(0..1 << 20), root }
            }
            ("overwrites-input", Op::Reduce { input, op, root, .. }) if root > 0 => {
                Op::AllReduce { input, output: input, op }
            }
            ("skips-uneven", Op::AllGather { parts: Parts::Uneven(_), .. }) => Op::Barrier,
            ("drops-a-coalesced-call", Op::Coalesced([rest @ .., _])) => Op::Coalesced(rest),
            ("barrier-does-not-wait", Op::Barrier) => Op::Transfers(&[]),
            _ => op,
        }
    }
}

fn cut_at_256_mib(buffer: RawBuffer) -> RawBuffer {
    buffer.slice(0..buffer.len().min((256 << 20) / buffer.dtype().size()))
}

/// Zeroes the low half of each `f32`, as if it had been sent as a `bf16`.
fn cut_to_bf16(floats: &mut [u8]) {
    for float in floats.chunks_exact_mut(4) {
        float[..2].fill(0);
    }
}

impl CommBackend for Faulty {
    type Comm = Comm;

    fn open(bug: Option<&OsStr>) -> Result<Self> {
        let bug = bug.unwrap_or_default().display().to_string();
        assert!(bug != "open-panics", "as asked");
        if bug == "prints" {
            println!("Rust prints at open");
        }
        Ok(Self { bug, shm: Shm::default() })
    }

    fn info(&self) -> BackendInfo {
        let shm = self.shm.info();
        let ops = shm.ops().filter(|_| self.bug != "transfers-only");
        let info = BackendInfo::new("faulty", "1").with_ops(ops).with_hints(["colour"]);
        info.with_compares_calls(matches!(&*self.bug, "claims-to-compare" | "hides-destroy"))
    }

    fn create(&self, init: &Init<'_>) -> Result<Comm> {
        self.create_comm(init, format!("created {:?} of {:?}", init.name, init.members))
    }

    fn split(&self, _: &Comm, split: &Split<'_>) -> Result<Option<Comm>> {
        let Some(child) = split.child else { return Ok(None) };
        let mut init = child.init;
        if self.bug == "split-ignores-keys" {
            init.rank =
                init.members.iter().filter(|&&other| other < init.members[init.rank]).count();
        }
        self.create_comm(&init, format!("split to {:?}", child.parent_ranks)).map(Some)
    }

    fn shrink(&self, _: &Comm, split: &Split<'_>) -> Result<Comm> {
        let child = split.child.ok_or_else(|| Error::unsupported("no child"))?;
        self.create_comm(&child.init, format!("shrunk to {:?}", child.parent_ranks))
    }

    fn destroy(&self, comm: &Comm) -> Result<()> {
        self.hang_if("destroy-blocks");
        if self.bug == "hides-destroy" {
            return Ok(());
        }
        self.shm.destroy(&comm.shm)
    }

    fn abort(&self, comm: &Comm) {
        self.hang_if("abort-blocks");
        assert!(self.bug != "panics", "as asked");
        if self.bug != "ignores-abort" {
            self.shm.abort(&comm.shm);
        }
    }

    fn dump(&self, comm: &Comm) -> Result<Dump> {
        self.hang_if("dump-blocks");
        Ok(Dump::from([("origin".into(), comm.origin.clone())]))
    }

    fn health(&self, comm: &Comm) -> Result<()> {
        self.shm.health(&comm.shm).or_else(|error| mishandle(&self.bug, error))
    }

    fn is_recv_posted(&self, comm: &Comm, peer: usize) -> Option<bool> {
        Some(self.bug == "always-posted" || self.shm.is_recv_posted(&comm.shm, peer)?)
    }

    unsafe fn alloc(
        &self,
        comm: &Comm,
        bytes: usize,
        deadline: &Deadline<'_>,
    ) -> Result<Option<RegisteredMemory>> {
        // SAFETY: `shm` has this method's conditions, and gets the same arguments.
        let memory = unsafe { self.shm.alloc(&comm.shm, bytes, deadline) }?;
        if self.bug != "reuses-registered-memory" {
            return Ok(memory);
        }
        let Some(first) = memory.map(|memory| comm.first_memory.get_or_init(|| Arc::new(memory)))
        else {
            return Ok(None);
        };
        // SAFETY: the memory lives as long as its owner. Giving it out twice is the bug, and the case that
        // catches it uses one buffer at a time.
        Ok(Some(unsafe {
            RegisteredMemory::new(first.buffer().ptr(), first.buffer().len(), Arc::clone(first))
        }))
    }

    unsafe fn launch(&self, comm: &Comm, launch: &Launch<'_>) -> Result<()> {
        let op = self.corrupt(*launch.op);
        let mut launch = *launch;
        let mut transfers = Vec::new();
        let no_deadline = Deadline::new(None);
        let real_deadline = launch.deadline;
        let check_peers = || comm.processes.check(&self.bug).and_then(|()| real_deadline.check());
        let watching_deadline = Deadline::new(None).or_when(&check_peers);
        let op = match (&*self.bug, op) {
            ("panics", _) => panic!("as asked"),
            ("fails", _) => {
                return Err(Error::new(ErrorKind::Device, "as\0asked")
                    .with_ranks([1])
                    .with_vendor_code(-77));
            }
            ("reverses-batches", Op::Transfers(all)) => {
                // Sends stay first, so that only the order of the receives changes.
                let is_send = |one: &&Transfer| one.direction == rankwise_backend::Direction::Send;
                transfers.extend(
                    all.iter().filter(is_send).chain(all.iter().rev().filter(|one| !is_send(one))),
                );
                Op::Transfers(&transfers)
            }
            ("cuts-at-256-mib", Op::Transfers(all)) => {
                for &(mut one) in all {
                    one.buffer = cut_at_256_mib(one.buffer);
                    transfers.push(one);
                }
                Op::Transfers(&transfers)
            }
            // With every fingerprint zero, `shm` cannot notice a mismatch, just as NCCL cannot.
            ("unchecked" | "claims-to-compare", Op::Transfers(all)) => {
                transfers.extend(
                    all.iter().map(|one| Transfer::new(one.direction, one.peer, one.buffer, 0)),
                );
                Op::Transfers(&transfers)
            }
            ("unchecked" | "claims-to-compare", op) => {
                launch.fingerprint = 0;
                op
            }
            _ => op,
        };
        launch.op = &op;
        // Without a deadline, only `abort` can release a stuck call.
        if self.bug == "ignores-deadline" {
            launch.deadline = &no_deadline;
        } else if self.bug.ends_with("-peer") {
            launch.deadline = &watching_deadline;
        }
        // SAFETY: the caller keeps the operation's buffers valid, as `shm` requires. Each bug only
        // shortens, reorders or reuses those buffers, or retypes them to elements of the same size.
        unsafe { self.shm.launch(&comm.shm, &launch) }
            .or_else(|error| mishandle(&self.bug, error))?;
        if let ("lossy", Op::AllReduce { output, .. }) = (&*self.bug, op)
            && output.dtype() == DType::F32
        {
            // SAFETY: the output is host memory, which only this launch may use until it returns.
            cut_to_bf16(unsafe { output.as_bytes_mut() });
        }
        Ok(())
    }
}
