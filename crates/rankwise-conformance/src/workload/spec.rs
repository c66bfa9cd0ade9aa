//! The description of a call, which is the same on all ranks.

use std::fmt;

use rankwise::{BackendInfo, DType, Error, ErrorKind, OpKind, ReduceOp, Result};

use super::operation::{Form, Operation};

/// With a larger tolerance, a sum that leaves out a rank could pass.
const MAX_TOLERANCE: f64 = 0.5;

/// An operation and its arguments.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Workload {
    /// What to call.
    pub operation: Operation,
    /// One of the operation's [forms](Operation::forms).
    pub form: Form,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of elements in the buffer, or in each rank's part if the operation divides it. Uneven
    /// parts have up to twice this many.
    pub count: usize,
    /// The reduction, if the operation takes one.
    pub reduction: ReduceOp,
    /// The root, if the operation takes one.
    pub root: usize,
    /// Picks the data, and the uneven counts.
    pub seed: usize,
    /// The error that a floating-point reduction may have, as `Suite::tolerance` defines it.
    pub tolerance: f64,
    /// Whether the buffers that are equally long on all ranks come from `alloc`. All ranks must then
    /// [`prepare`](Self::prepare) together.
    pub is_registered: bool,
}

impl Workload {
    /// A workload whose reduction is a sum and whose root is 0. Assign to the fields to change those.
    pub fn new(operation: Operation, form: Form, dtype: DType, count: usize) -> Self {
        let reduction = ReduceOp::Sum;
        Self {
            operation,
            form,
            dtype,
            count,
            reduction,
            root: 0,
            seed: count,
            tolerance: 0.0,
            is_registered: false,
        }
    }

    /// Whether a group on `backend` refuses this call, since it can be neither launched nor composed.
    pub fn is_refused_by(&self, backend: &BackendInfo) -> bool {
        let kind = match self.operation {
            Operation::AllReduce => OpKind::AllReduce,
            Operation::Reduce => OpKind::Reduce,
            Operation::ReduceScatter if self.form == Form::Uneven => OpKind::ReduceScatterUneven,
            Operation::ReduceScatter => OpKind::ReduceScatter,
            _ => return false,
        };
        !backend.can_reduce(kind, self.dtype, self.reduction)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?} {}[{}]", self.operation.name(), self.form, self.dtype, self.count)?;
        if self.operation.reduces() {
            write!(f, ", {}", self.reduction)?;
        }
        if self.operation.has_root() {
            write!(f, ", root {}", self.root)?;
        }
        if self.is_registered {
            f.write_str(", registered")?;
        }
        Ok(())
    }
}

/// Refuses a tolerance with which the results would mean nothing.
pub fn check_tolerance(tolerance: f64) -> Result<()> {
    if (0.0..=MAX_TOLERANCE).contains(&tolerance) {
        return Ok(());
    }
    let message = format!(
        "the tolerance is {tolerance}; give a fraction from 0 to {MAX_TOLERANCE}, such as 0.01 for 1%"
    );
    Err(Error::new(ErrorKind::InvalidArgument, message))
}
