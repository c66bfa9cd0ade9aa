//! One collective as data, and the three ways to issue it.

use pyo3::prelude::*;
use rankwise::{Coalesced, DeviceId, ProcessGroup, ReduceOp, Result, Work};

use crate::blocking::to_exception;
use crate::buffer::{Buffer, PlacedBuffer};

/// The methods of the same names in [`ProcessGroup`]. Each is its `_uneven` form if it has counts.
#[derive(Clone)]
enum Kind {
    AllReduce { op: ReduceOp },
    Reduce { op: ReduceOp, root: usize },
    Broadcast { root: usize },
    AllGather { counts: Option<Vec<usize>> },
    AllGatherInPlace,
    ReduceScatter { op: ReduceOp, counts: Option<Vec<usize>> },
    ReduceScatterInPlace { op: ReduceOp },
    AllToAll { counts: Option<AllToAllCounts> },
    Gather { root: usize },
    Scatter { root: usize },
}

#[derive(Clone)]
struct AllToAllCounts {
    input: Vec<usize>,
    output: Vec<usize>,
}

/// An operation in place ignores its input.
#[pyclass(frozen, from_py_object, module = "rankwise._native")]
#[derive(Clone)]
pub(crate) struct Op {
    kind: Kind,
    input: Buffer,
    output: Buffer,
}

fn reduction(name: &str) -> PyResult<ReduceOp> {
    name.parse().map_err(to_exception)
}

#[pymethods]
impl Op {
    #[staticmethod]
    fn all_reduce(buffer: Buffer, op: &str) -> PyResult<Self> {
        Ok(Self::in_place(Kind::AllReduce { op: reduction(op)? }, buffer))
    }

    #[staticmethod]
    fn reduce(buffer: Buffer, op: &str, root: usize) -> PyResult<Self> {
        Ok(Self::in_place(Kind::Reduce { op: reduction(op)?, root }, buffer))
    }

    #[staticmethod]
    fn broadcast(buffer: Buffer, root: usize) -> Self {
        Self::in_place(Kind::Broadcast { root }, buffer)
    }

    #[staticmethod]
    fn all_gather(input: Buffer, output: Buffer, counts: Option<Vec<usize>>) -> Self {
        Self { kind: Kind::AllGather { counts }, input, output }
    }

    #[staticmethod]
    fn all_gather_in_place(buffer: Buffer) -> Self {
        Self::in_place(Kind::AllGatherInPlace, buffer)
    }

    #[staticmethod]
    fn reduce_scatter(
        input: Buffer,
        output: Buffer,
        op: &str,
        counts: Option<Vec<usize>>,
    ) -> PyResult<Self> {
        Ok(Self { kind: Kind::ReduceScatter { op: reduction(op)?, counts }, input, output })
    }

    #[staticmethod]
    fn reduce_scatter_in_place(buffer: Buffer, op: &str) -> PyResult<Self> {
        Ok(Self::in_place(Kind::ReduceScatterInPlace { op: reduction(op)? }, buffer))
    }

    #[staticmethod]
    fn all_to_all(input: Buffer, output: Buffer) -> Self {
        Self { kind: Kind::AllToAll { counts: None }, input, output }
    }

    #[staticmethod]
    fn all_to_all_uneven(
        input: Buffer,
        input_counts: Vec<usize>,
        output: Buffer,
        output_counts: Vec<usize>,
    ) -> Self {
        let counts = Some(AllToAllCounts { input: input_counts, output: output_counts });
        Self { kind: Kind::AllToAll { counts }, input, output }
    }

    #[staticmethod]
    fn gather(input: Buffer, output: Buffer, root: usize) -> Self {
        Self { kind: Kind::Gather { root }, input, output }
    }

    #[staticmethod]
    fn scatter(input: Buffer, output: Buffer, root: usize) -> Self {
        Self { kind: Kind::Scatter { root }, input, output }
    }
}

impl Op {
    fn in_place(kind: Kind, buffer: Buffer) -> Self {
        Self { kind, input: buffer.clone(), output: buffer }
    }

    pub fn on(&self, device: DeviceId) -> PlacedOp {
        PlacedOp {
            kind: self.kind.clone(),
            input: self.input.on(device),
            output: self.output.on(device),
        }
    }
}

pub(crate) struct PlacedOp {
    kind: Kind,
    input: PlacedBuffer,
    output: PlacedBuffer,
}

/// Calls the method of `$target` for `$kind`, and passes its result to `$finish`. A group, its `start()` and
/// `Coalesced` have methods of the same names and arguments, but share no trait.
macro_rules! issue {
    ($target:expr, $kind:expr, $input:expr, $output:expr, $finish:expr) => {
        match *$kind {
            Kind::AllReduce { op } => $finish($target.all_reduce($output, op)),
            Kind::Reduce { op, root } => $finish($target.reduce($output, op, root)),
            Kind::Broadcast { root } => $finish($target.broadcast($output, root)),
            Kind::AllGather { counts: None } => $finish($target.all_gather($input, $output)),
            Kind::AllGather { counts: Some(ref counts) } => {
                $finish($target.all_gather_uneven($input, $output, counts))
            }
            Kind::AllGatherInPlace => $finish($target.all_gather_in_place($output)),
            Kind::ReduceScatter { op, counts: None } => {
                $finish($target.reduce_scatter($input, $output, op))
            }
            Kind::ReduceScatter { op, counts: Some(ref counts) } => {
                $finish($target.reduce_scatter_uneven($input, $output, counts, op))
            }
            Kind::ReduceScatterInPlace { op } => {
                $finish($target.reduce_scatter_in_place($output, op))
            }
            Kind::AllToAll { counts: None } => $finish($target.all_to_all($input, $output)),
            Kind::AllToAll { counts: Some(ref counts) } => {
                $finish($target.all_to_all_uneven($input, &counts.input, $output, &counts.output))
            }
            Kind::Gather { root } => $finish($target.gather($input, $output, root)),
            Kind::Scatter { root } => $finish($target.scatter($input, $output, root)),
        }
    };
}

impl PlacedOp {
    pub fn run(mut self, group: &ProcessGroup) -> Result<()> {
        issue!(group, &self.kind, &self.input, &mut self.output, std::convert::identity)
    }

    pub fn start(self, group: &ProcessGroup) -> Result<Work<()>> {
        issue!(group.start(), &self.kind, self.input, self.output, without_buffers)
    }

    pub fn add_to<'a>(&'a mut self, calls: &mut Coalesced<'a>) {
        issue!(calls, &self.kind, &self.input, &mut self.output, std::convert::identity);
    }
}

/// The package has its own references to the tensors, so it does not need them back.
pub fn without_buffers<T: Send + 'static>(
    started: Result<Work<T>, rankwise::Rejected<T>>,
) -> Result<Work<()>> {
    Ok(started?.map(drop))
}
