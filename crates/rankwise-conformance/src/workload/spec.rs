//! The description of a call, which is the same on all ranks.

use std::fmt;

use rankwise::{DType, ReduceOp};

use super::operation::{Form, Operation};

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
}

impl Workload {
    /// A workload whose reduction is a sum and whose root is 0. Assign to the fields to change those.
    pub fn new(operation: Operation, form: Form, dtype: DType, count: usize) -> Self {
        Self { operation, form, dtype, count, reduction: ReduceOp::Sum, root: 0, seed: count }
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
        Ok(())
    }
}
