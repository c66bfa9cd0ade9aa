//! Cases that move 256 MiB in one operation, which is 2³¹ bits and more than most backends stage.
//!
//! Touching that much new memory takes longer than moving it. So only two ranks take part, and on the
//! host each has a single vector, where a [`Trial`](crate::workload::Trial) would make several copies.

use rankwise::{BufferMut, DType, OpKind, ProcessGroup, ReduceOp, Result};

use super::case::Case;
use crate::context::Context;
use crate::failure::{CaseResult, Failure, ensure};

/// The count has 3 added, so that it is unlikely to be a whole number of chunks.
const COUNT: usize = (256 << 20) / size_of::<u32>() + 3;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("large/all_reduce", 2, |context| large(context, Call::AllReduce)),
        Case::new("large/send", 2, |context| large(context, Call::Send)),
    ]
}

#[derive(Clone, Copy)]
enum Call {
    AllReduce,
    /// From rank 0 to rank 1.
    Send,
}

impl Call {
    fn make(self, pair: &ProcessGroup, buffer: &mut (impl BufferMut + ?Sized)) -> Result<()> {
        match self {
            Self::AllReduce => pair.all_reduce(buffer, ReduceOp::Sum),
            Self::Send if pair.rank() == 0 => pair.send(buffer, 1),
            Self::Send => pair.recv(buffer, 0),
        }
    }

    /// What both ranks hold at `index` afterwards.
    fn result(self, index: usize) -> u32 {
        match self {
            Self::AllReduce => input(0, index) + input(1, index),
            Self::Send => input(0, index),
        }
    }
}

/// No value occurs twice, so a chunk in the wrong place is noticed.
fn input(rank: usize, index: usize) -> u32 {
    (2 * index + rank + 1) as u32
}

fn large(context: &Context, call: Call) -> CaseResult {
    let group = context.group()?;
    let can_sum = group.backend_info().can_reduce(OpKind::AllReduce, DType::U32, ReduceOp::Sum);
    if matches!(call, Call::AllReduce) && !can_sum {
        return Err(Failure::Skip("the backend has no sum of u32".into()));
    }
    // With several machines, the first and the last rank are on different ones.
    let members = [0, group.size() - 1];
    if members.contains(&group.rank()) {
        let pair = group.subgroup(&members)?;
        context.track(pair.clone());
        call_and_check(context, &pair, call)?;
    }
    context.store_barrier()
}

fn call_and_check(context: &Context, pair: &ProcessGroup, call: Call) -> CaseResult {
    let rank = pair.rank();
    let mut values: Vec<_> = (0..COUNT).map(|index| input(rank, index)).collect();
    if pair.device().is_host() {
        call.make(pair, &mut values)?;
    } else {
        let mut buffer = context.upload(&values)?;
        drop(values);
        call.make(pair, &mut buffer)?;
        pair.synchronize()?;
        values = buffer.to_vec()?;
    }
    for (index, &actual) in values.iter().enumerate() {
        let expected = call.result(index);
        ensure!(
            actual == expected,
            "u32[{COUNT}]: wrong data; index {index} holds {actual}, not {expected}"
        );
    }
    Ok(())
}
