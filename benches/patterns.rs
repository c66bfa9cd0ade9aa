//! `patterns PATTERN BYTES` is one of two ranks on the host. It times a pattern of calls on `f32` that
//! `rankwise bench` does not have, by that program's method, and checks the result before and after.

mod median;

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use rankwise::ReduceOp::{Max, Sum};
use rankwise::{DType, Device, DeviceBuffer, Link, ProcessGroup};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::median::median;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIN_SAMPLE_SECONDS: f64 = 500e-6;
const SAMPLING_SECONDS: f64 = 0.15;
const MIN_SAMPLES: usize = 7;
const TENSORS: usize = 100;

trait Pattern {
    /// The time is reported for each of this many steps of a call.
    const STEPS: usize = 1;

    fn call(&mut self, group: &ProcessGroup) -> Result<()>;

    /// Makes a call on known data, and returns whether its result is right.
    fn check(&mut self, group: &ProcessGroup) -> Result<bool>;
}

fn value(rank: usize, index: usize) -> f32 {
    (index % 1021 + 1024 * rank + 1) as f32
}

fn sum(index: usize) -> f32 {
    value(0, index) + value(1, index)
}

fn fill(buffer: &mut DeviceBuffer, value: impl Fn(usize) -> f32) -> Result<()> {
    for (index, element) in buffer.as_mut_slice()?.iter_mut().enumerate() {
        *element = value(index);
    }
    Ok(())
}

fn holds(buffer: &DeviceBuffer, value: impl Fn(usize) -> f32) -> Result<bool> {
    Ok(buffer.as_slice::<f32>()?.iter().enumerate().all(|(index, &found)| found == value(index)))
}

/// Starts an all-reduce, computes, and waits.
struct Started {
    /// It is empty while the operation has the buffer.
    buffer: Option<DeviceBuffer>,
    compute_steps: usize,
}

impl Started {
    fn buffer(&mut self) -> &mut DeviceBuffer {
        self.buffer.as_mut().expect("the last call has returned the buffer")
    }
}

impl Pattern for Started {
    fn call(&mut self, group: &ProcessGroup) -> Result<()> {
        let buffer = self.buffer.take().expect("the last call has returned the buffer");
        let work = group.start().all_reduce(buffer, Sum)?;
        // This is the loop of `compute` in mpi_bench.c.
        let mut state = black_box(1_u64);
        for _ in 0..self.compute_steps {
            state ^= state << 13;
            state ^= state >> 7;
        }
        black_box(state);
        self.buffer = Some(work.wait()?);
        Ok(())
    }

    fn check(&mut self, group: &ProcessGroup) -> Result<bool> {
        fill(self.buffer(), |index| value(group.rank(), index))?;
        self.call(group)?;
        let is_right = holds(self.buffer(), sum)?;
        // Repeated sums of zeros stay finite.
        fill(self.buffer(), |_| 0.0)?;
        Ok(is_right)
    }
}

/// Writes the whole buffer, as a program would, and all-reduces it.
struct Rewritten(DeviceBuffer);

impl Pattern for Rewritten {
    fn call(&mut self, group: &ProcessGroup) -> Result<()> {
        self.0.as_mut_slice::<f32>()?.fill(black_box(1.0));
        Ok(group.all_reduce(&mut self.0, Sum)?)
    }

    fn check(&mut self, group: &ProcessGroup) -> Result<bool> {
        fill(&mut self.0, |index| value(group.rank(), index))?;
        group.all_reduce(&mut self.0, Sum)?;
        holds(&self.0, sum)
    }
}

/// All-reduces many tensors.
struct ManyTensors {
    tensors: Vec<DeviceBuffer>,
    is_coalesced: bool,
}

impl Pattern for ManyTensors {
    fn call(&mut self, group: &ProcessGroup) -> Result<()> {
        if self.is_coalesced {
            let tensors = self.tensors.iter_mut();
            group.coalesce(|calls| tensors.for_each(|tensor| calls.all_reduce(tensor, Sum)))?;
        } else {
            self.tensors.iter_mut().try_for_each(|tensor| group.all_reduce(tensor, Sum))?;
        }
        Ok(())
    }

    fn check(&mut self, group: &ProcessGroup) -> Result<bool> {
        for tensor in &mut self.tensors {
            fill(tensor, |index| value(group.rank(), index))?;
        }
        self.call(group)?;
        let mut is_right = true;
        for tensor in &mut self.tensors {
            is_right &= holds(tensor, sum)?;
            fill(tensor, |_| 0.0)?;
        }
        Ok(is_right)
    }
}

/// A message from rank 0 to rank 1, and one back.
struct PingPong {
    link: Option<Link>,
    sent: DeviceBuffer,
    received: DeviceBuffer,
}

impl Pattern for PingPong {
    const STEPS: usize = 2;

    fn call(&mut self, group: &ProcessGroup) -> Result<()> {
        let peer = 1 - group.rank();
        for sender in 0..2 {
            match (&self.link, sender == group.rank()) {
                (Some(link), true) => link.send(&self.sent)?,
                (Some(link), false) => link.recv(&mut self.received)?,
                (None, true) => group.send(&self.sent, peer)?,
                (None, false) => group.recv(&mut self.received, peer)?,
            }
        }
        Ok(())
    }

    fn check(&mut self, group: &ProcessGroup) -> Result<bool> {
        fill(&mut self.sent, |index| value(group.rank(), index))?;
        fill(&mut self.received, |_| -1.0)?;
        self.call(group)?;
        holds(&self.received, |index| value(1 - group.rank(), index))
    }
}

/// The slower rank's value.
fn largest(group: &ProcessGroup, mut seconds: f64) -> Result<f64> {
    group.all_reduce(&mut seconds, Max)?;
    Ok(seconds)
}

/// The seconds that `batch` calls take after a barrier.
fn sample(group: &ProcessGroup, pattern: &mut impl Pattern, batch: usize) -> Result<f64> {
    group.barrier()?;
    let start = Instant::now();
    for _ in 0..batch {
        pattern.call(group)?;
    }
    largest(group, start.elapsed().as_secs_f64())
}

fn median_us<P: Pattern>(group: &ProcessGroup, mut pattern: P) -> Result<f64> {
    let was_right = pattern.check(group)?;
    let mut batch = 1;
    // The second sample keeps one stall from ending the growth.
    while sample(group, &mut pattern, batch)? < MIN_SAMPLE_SECONDS
        || sample(group, &mut pattern, batch)? < MIN_SAMPLE_SECONDS
    {
        batch *= 2;
    }
    let start = Instant::now();
    let mut samples = Vec::new();
    while samples.len() < MIN_SAMPLES
        || largest(group, start.elapsed().as_secs_f64())? < SAMPLING_SECONDS
    {
        samples.push(sample(group, &mut pattern, batch)?);
    }
    if !(pattern.check(group)? && was_right) {
        return Err("the result is wrong".into());
    }
    Ok(median(samples) * 1e6 / (batch * P::STEPS) as f64)
}

/// Gives the rank a core of its own, as `mpirun --bind-to core` does. Its threads share that core.
fn bind_to_core(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let core = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(rank);
    let mut own = CpuSet::new();
    own.set(core.ok_or("this needs two cores")?);
    Ok(sched_setaffinity(None, &own)?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, bytes] = &arguments[..] else { return Err("usage: patterns PATTERN BYTES".into()) };
    let bytes: usize = bytes.parse()?;
    let len = bytes.div_ceil(size_of::<f32>());
    bind_to_core(rankwise::Env::read()?.rank())?;
    let group = ProcessGroup::from_env(Device::host())?;
    let zeros = || DeviceBuffer::zeroed(group.device(), DType::F32, len);

    let us = match name.as_str() {
        "started" => median_us(&group, Started { buffer: Some(zeros()?), compute_steps: 0 })?,
        "overlap" => {
            let compute_steps = 10_000 + bytes / 16;
            median_us(&group, Started { buffer: Some(zeros()?), compute_steps })?
        }
        "send_recv" | "link" => {
            let link = if name == "link" { Some(group.link(1 - group.rank())?) } else { None };
            median_us(&group, PingPong { link, sent: zeros()?, received: zeros()? })?
        }
        "rewritten" => median_us(&group, Rewritten(zeros()?))?,
        "registered" => median_us(&group, Rewritten(group.alloc::<f32>(len)?))?,
        "apart" | "coalesced" => {
            let tensors = (0..TENSORS).map(|_| zeros()).collect::<rankwise::Result<_>>()?;
            median_us(&group, ManyTensors { tensors, is_coalesced: name == "coalesced" })?
        }
        _ => return Err(format!("there is no pattern {name:?}").into()),
    };
    if group.rank() == 0 {
        println!("{{\"median_us\": {us}}}");
    }
    Ok(group.destroy()?)
}
