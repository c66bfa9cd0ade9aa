//! A set of operations, each with the element types and reductions that it takes.

use std::fmt;

use rankwise_util::hash::mix;

use crate::{DType, OpKind, ReduceOp};

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Capabilities {
    /// For each operation and type, a bit for each reduction. An operation that does not reduce uses the
    /// bit of `Sum`, and one without elements of its own uses the entry of `u8`.
    table: [[u16; DType::ALL.len()]; OpKind::ALL.len()],
    /// The bits of the operations that have all basic types and reductions. A backend may ask in each launch.
    basic_ops: u64,
}

const _: () = assert!(ReduceOp::ALL.len() <= u16::BITS as usize);

/// Operations that all take the same types and reductions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capability {
    /// The operations.
    pub ops: Vec<OpKind>,
    /// The element types of each; none for a barrier or for coalesced calls.
    pub dtypes: Vec<DType>,
    /// The reductions of each, on the types for which they are defined. It is empty if the operations do
    /// not reduce.
    pub reductions: Vec<ReduceOp>,
}

impl Capabilities {
    pub const NONE: Self = Self { table: [[0; DType::ALL.len()]; OpKind::ALL.len()], basic_ops: 0 };

    pub fn insert(&mut self, op: OpKind, dtypes: &[DType], reductions: &[ReduceOp]) {
        let entries = &mut self.table[op as usize];
        match op {
            // These two are offered by name.
            OpKind::Extension | OpKind::Native => {}
            _ if !has_elements(op) => entries[DType::U8 as usize] = bit(ReduceOp::Sum),
            _ => {
                let reductions = if op.reduces() { reductions } else { &[ReduceOp::Sum] };
                for &dtype in dtypes {
                    for &reduction in reductions.iter().filter(|one| one.supports(dtype)) {
                        entries[dtype as usize] |= bit(reduction);
                    }
                }
            }
        }
        if self.table_has_basic(op) {
            self.basic_ops |= op.bit();
        }
    }

    pub fn remove(&mut self, op: OpKind) {
        self.table[op as usize].fill(0);
        self.basic_ops &= !op.bit();
    }

    /// `reduction` is ignored unless `op` reduces, and `dtype` unless it has elements of its own.
    #[inline]
    pub fn contains(&self, op: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        let dtype = if has_elements(op) { dtype } else { DType::U8 };
        let reduction = if op.reduces() { reduction } else { ReduceOp::Sum };
        self.table[op as usize][dtype as usize] & bit(reduction) != 0
    }

    /// Whether `op` takes all the basic types, with all the basic reductions that are defined on them.
    #[inline]
    pub fn contains_basic(&self, op: OpKind) -> bool {
        self.basic_ops & op.bit() != 0
    }

    fn table_has_basic(&self, op: OpKind) -> bool {
        DType::BASIC.iter().all(|&dtype| {
            let mut defined = ReduceOp::BASIC.iter().filter(|reduction| reduction.supports(dtype));
            defined.all(|&reduction| self.contains(op, dtype, reduction))
        })
    }

    /// On a device it leaves out the reductions of 8-bit floats. Only newer GPUs have those, and a job may
    /// mix generations as long as it does not use them.
    pub fn hash(&self, is_on_host: bool) -> u64 {
        let mut hash = 0;
        for &op in OpKind::ALL {
            for &dtype in DType::ALL {
                if is_on_host || !op.reduces() || !matches!(dtype, DType::F8E4M3 | DType::F8E5M2) {
                    hash = mix(hash, self.table[op as usize][dtype as usize].into());
                }
            }
        }
        hash
    }

    /// The set as a short list, in which operations and types with the same reductions share an entry.
    pub fn to_list(&self) -> Vec<Capability> {
        let mut list = Vec::<Capability>::new();
        for &op in OpKind::ALL {
            for own in self.list_of(op) {
                let is_same = |other: &&mut Capability| {
                    other.dtypes == own.dtypes && other.reductions == own.reductions
                };
                match list.iter_mut().find(is_same) {
                    Some(other) => other.ops.push(op),
                    None => list.push(own),
                }
            }
        }
        list
    }

    fn list_of(&self, op: OpKind) -> Vec<Capability> {
        let mut list = Vec::<Capability>::new();
        for &dtype in
            DType::ALL.iter().filter(|&&dtype| self.table[op as usize][dtype as usize] != 0)
        {
            let mut reductions = ReduceOp::ALL.to_vec();
            reductions.retain(|&reduction| op.reduces() && self.contains(op, dtype, reduction));
            let dtypes = if has_elements(op) { vec![dtype] } else { Vec::new() };
            match list.iter_mut().find(|other| other.reductions == reductions) {
                Some(other) => other.dtypes.push(dtype),
                None => list.push(Capability { ops: vec![op], dtypes, reductions }),
            }
        }
        list
    }
}

#[inline]
fn has_elements(op: OpKind) -> bool {
    !matches!(op, OpKind::Barrier | OpKind::Coalesced)
}

#[inline]
fn bit(reduction: ReduceOp) -> u16 {
    1 << reduction as u16
}

impl fmt::Debug for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.to_list().iter().map(Capability::to_string)).finish()
    }
}

/// Such as `all_reduce, reduce of f32, f64 by sum, max`.
impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_list(f, "", &self.ops)?;
        write_list(f, " of ", &self.dtypes)?;
        write_list(f, " by ", &self.reductions)
    }
}

fn write_list(
    f: &mut fmt::Formatter<'_>,
    prefix: &str,
    items: &[impl fmt::Display],
) -> fmt::Result {
    for (index, item) in items.iter().enumerate() {
        write!(f, "{}{item}", if index == 0 { prefix } else { ", " })?;
    }
    Ok(())
}
