//! The reference implementation: what each rank's buffers hold before and after an operation.
//!
//! A buffer is described as a list of [`Segment`]s, which say whose data is where. `pattern` turns
//! that description into bytes.

use super::operation::{Form, Operation};
use super::pattern::Source::{Filler, Rank, Reduced};
use super::pattern::{Segment, Source, hash};
use super::spec::Workload;

/// One rank's buffers. For a call in place, the single buffer counts as the output.
#[derive(Debug)]
pub struct Layout {
    pub input: Vec<Segment>,
    pub output_before: Vec<Segment>,
    pub output_after: Vec<Segment>,
    /// How many elements this rank sends to each rank, for an uneven call.
    pub send_counts: Vec<usize>,
    /// How many elements this rank receives from each rank, for an uneven call.
    pub recv_counts: Vec<usize>,
}

impl Layout {
    pub fn new(workload: &Workload, rank: usize, size: usize) -> Self {
        let reference = Reference { workload, rank, size };
        let output = reference.output();
        let mut layout = Self {
            input: reference.input(),
            output_before: output.iter().map(as_filler).collect(),
            output_after: output,
            send_counts: (0..size).map(|peer| reference.part_len(rank, peer)).collect(),
            recv_counts: (0..size).map(|peer| reference.part_len(peer, rank)).collect(),
        };
        if workload.form == Form::InPlace {
            reference.make_in_place(&mut layout);
        }
        layout
    }
}

fn as_filler(segment: &Segment) -> Segment {
    Segment { source: Filler, ..*segment }
}

/// A workload as one rank sees it.
struct Reference<'a> {
    workload: &'a Workload,
    rank: usize,
    size: usize,
}

impl Reference<'_> {
    /// The input of an out-of-place call. It always holds the start of this rank's own data.
    fn input(&self) -> Vec<Segment> {
        let len = match self.workload.operation {
            Operation::Barrier => return Vec::new(),
            Operation::Scatter if !self.is_root() => return Vec::new(),
            Operation::AllReduce
            | Operation::Reduce
            | Operation::Broadcast
            | Operation::SendRecv => self.workload.count,
            Operation::AllGather | Operation::Gather => self.part_len(self.rank, self.rank),
            Operation::ReduceScatter | Operation::AllToAll | Operation::Scatter => {
                (0..self.size).map(|to| self.part_len(self.rank, to)).sum()
            }
        };
        vec![Segment { source: Rank(self.rank), start: 0, len }]
    }

    /// The expected output of an out-of-place call.
    fn output(&self) -> Vec<Segment> {
        let Self { workload, rank, size } = *self;
        let whole = |source| vec![Segment { source, start: 0, len: workload.count }];
        match workload.operation {
            Operation::Barrier => Vec::new(),
            Operation::Reduce | Operation::Gather if !self.is_root() => Vec::new(),
            Operation::AllReduce | Operation::Reduce => whole(Reduced),
            Operation::Broadcast => whole(Rank(workload.root)),
            Operation::SendRecv => whole(Rank((rank + size - 1) % size)),
            Operation::AllGather | Operation::Gather => (0..size)
                .map(|from| Segment {
                    source: Rank(from),
                    start: 0,
                    len: self.part_len(from, rank),
                })
                .collect(),
            Operation::ReduceScatter => vec![self.part(Reduced, rank, rank)],
            Operation::AllToAll => {
                (0..size).map(|from| self.part(Rank(from), from, rank)).collect()
            }
            Operation::Scatter => vec![self.part(Rank(workload.root), workload.root, rank)],
        }
    }

    /// Turns the layout of an out-of-place call into that of the same call in place.
    fn make_in_place(&self, layout: &mut Layout) {
        let input = std::mem::take(&mut layout.input);
        match self.workload.operation {
            // The buffer has room for all parts, and starts with only this rank's filled in.
            Operation::AllGather => {
                layout.output_before[self.rank] = layout.output_after[self.rank]
            }
            // Only this rank's part is replaced by the reduction.
            Operation::ReduceScatter => {
                let reduced = layout.output_after[0];
                layout.output_before = input;
                layout.output_after =
                    (0..self.size).map(|to| self.part(Rank(self.rank), self.rank, to)).collect();
                layout.output_after[self.rank] = reduced;
            }
            // A rank that gets no result, as in a reduce to another root, keeps its input.
            _ if layout.output_after.is_empty() => {
                layout.output_before = input.clone();
                layout.output_after = input;
            }
            _ => layout.output_before = input,
        }
    }

    fn is_root(&self) -> bool {
        self.rank == self.workload.root
    }

    /// The range of `source` that rank `from` sends to rank `to`, out of a divided buffer.
    fn part(&self, source: Source, from: usize, to: usize) -> Segment {
        let start = (0..to).map(|earlier| self.part_len(from, earlier)).sum();
        Segment { source, start, len: self.part_len(from, to) }
    }

    /// The number of elements that rank `from` sends to rank `to`.
    fn part_len(&self, from: usize, to: usize) -> usize {
        let Workload { operation, form, count, seed, .. } = *self.workload;
        if form != Form::Uneven {
            return count;
        }
        // In a gather the length depends only on the sender, and in a scatter only on the receiver.
        let random = match operation {
            Operation::AllGather | Operation::Gather => hash(&[seed, from, 0]),
            Operation::ReduceScatter | Operation::Scatter => hash(&[seed, 0, to]),
            _ => hash(&[seed, from, to]),
        } as usize;
        // One part in five is empty, since backends tend to get those wrong.
        if random.is_multiple_of(5) { 0 } else { (random >> 8) % (2 * count + 1) }
    }
}
