//! A set of operations, each with the element types and reductions that it takes.

use std::fmt;

use crate::{DType, OpKind, ReduceOp};

/// For each operation and type, a bit for each reduction. An operation that does not reduce uses the bit
/// of `Sum`, and a barrier uses the entry of `u8`.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Capabilities([[u16; DType::ALL.len()]; OpKind::ALL.len()]);

const _: () = assert!(ReduceOp::ALL.len() <= u16::BITS as usize);

/// Operations that all take the same types and reductions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capability {
    /// The operations.
    pub ops: Vec<OpKind>,
    /// The element types of each; none for a barrier.
    pub dtypes: Vec<DType>,
    /// The reductions of each, on the types for which they are defined. It is empty if the operations do
    /// not reduce.
    pub reductions: Vec<ReduceOp>,
}

impl Capabilities {
    pub const NONE: Self = Self([[0; DType::ALL.len()]; OpKind::ALL.len()]);

    pub fn insert(&mut self, op: OpKind, dtypes: &[DType], reductions: &[ReduceOp]) {
        let entries = &mut self.0[op as usize];
        match op {
            // These two are offered by name.
            OpKind::Extension | OpKind::Native => {}
            OpKind::Barrier => entries[DType::U8 as usize] = bit(ReduceOp::Sum),
            _ => {
                let reductions = if op.reduces() { reductions } else { &[ReduceOp::Sum] };
                for &dtype in dtypes {
                    for &reduction in reductions.iter().filter(|one| one.supports(dtype)) {
                        entries[dtype as usize] |= bit(reduction);
                    }
                }
            }
        }
    }

    /// `reduction` is ignored unless `op` reduces, and `dtype` is ignored for a barrier.
    #[inline]
    pub fn contains(&self, op: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        let dtype = if op == OpKind::Barrier { DType::U8 } else { dtype };
        let reduction = if op.reduces() { reduction } else { ReduceOp::Sum };
        self.0[op as usize][dtype as usize] & bit(reduction) != 0
    }

    /// Whether `op` takes all the basic types, with all the basic reductions that are defined on them.
    pub fn contains_basic(&self, op: OpKind) -> bool {
        DType::BASIC.iter().all(|&dtype| {
            let mut defined = ReduceOp::BASIC.iter().filter(|reduction| reduction.supports(dtype));
            defined.all(|&reduction| self.contains(op, dtype, reduction))
        })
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
        for &dtype in DType::ALL.iter().filter(|&&dtype| self.0[op as usize][dtype as usize] != 0) {
            let mut reductions = ReduceOp::ALL.to_vec();
            reductions.retain(|&reduction| op.reduces() && self.contains(op, dtype, reduction));
            let dtypes = if op == OpKind::Barrier { Vec::new() } else { vec![dtype] };
            match list.iter_mut().find(|other| other.reductions == reductions) {
                Some(other) => other.dtypes.push(dtype),
                None => list.push(Capability { ops: vec![op], dtypes, reductions }),
            }
        }
        list
    }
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
