//! What a job does, and what goes wrong in it, from its seed.

use rankwise::{DType, ReduceOp};
use rankwise_conformance::workload::{Operation, Workload};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    Mismatch,
    Kill,
    /// A kill from another thread, this many microseconds into the step.
    KillAfter(u64),
    Exit,
    Freeze,
    NeverCalls,
    Abort,
}

impl Fault {
    /// Whether the culprit's process ends without finishing the test.
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::KillAfter(_) | Self::Exit | Self::Freeze)
    }
}

/// One operation of a job.
#[derive(Debug)]
pub struct Step {
    /// An index into [`Plan::groups`].
    pub group: usize,
    pub workload: Workload,
}

/// Every rank computes the same plan from the job's seed.
#[derive(Debug)]
pub struct Plan {
    pub size: usize,
    pub is_on_a_device: bool,
    /// Each group's members; the first is the whole job.
    pub groups: Vec<Vec<usize>>,
    pub steps: Vec<Step>,
    pub fault: Fault,
    /// The step before which the fault happens.
    pub at_step: usize,
    /// The global rank that causes the fault. It is a member of that step's group.
    pub culprit: usize,
}

/// A fixed generator, so that a seed gives the same job in every release.
struct Rng(u64);

impl Rng {
    fn below(&mut self, limit: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((self.0 ^ self.0 >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())]
    }

    fn workload(&mut self, ranks: usize) -> Workload {
        let operation = self.pick(Operation::ALL);
        let dtype = self.pick(DType::ALL);
        let op = self.pick(ReduceOp::ALL);
        let max_count = self.pick(&[10, 1000, 100_000]);
        let mut workload =
            Workload::new(operation, self.pick(operation.forms()), dtype, self.below(max_count));
        workload.reduction = if op.supports(dtype) { op } else { ReduceOp::Sum };
        workload.root = self.below(ranks);
        workload.seed = self.below(1 << 20);
        workload
    }
}

impl Plan {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng(seed);
        let size = 2 + rng.below(4);
        let mut groups = vec![Vec::from_iter(0..size)];
        for _ in 0..rng.below(3) {
            let mut candidates = groups[0].clone();
            let mut members = Vec::new();
            for _ in 0..2 + rng.below(size - 1) {
                members.push(candidates.remove(rng.below(candidates.len())));
            }
            groups.push(members);
        }
        let mut steps = Vec::new();
        for _ in 0..1 + rng.below(20) {
            let group = rng.below(groups.len());
            steps.push(Step { group, workload: rng.workload(groups[group].len()) });
        }
        let late_kill = Fault::KillAfter(rng.below(2000) as u64);
        let faults = [
            Fault::None,
            Fault::Mismatch,
            Fault::Kill,
            late_kill,
            Fault::Exit,
            Fault::Freeze,
            Fault::NeverCalls,
            Fault::Abort,
        ];
        let fault = rng.pick(&faults);
        let at_step = rng.below(steps.len());
        // A collective against a transfer is reported as a deadlock, not as a mismatch.
        if fault == Fault::Mismatch && steps[at_step].workload.operation == Operation::SendRecv {
            steps[at_step].workload.operation = Operation::AllReduce;
        }
        let culprit = rng.pick(&groups[steps[at_step].group]);
        Self { size, is_on_a_device: rng.below(3) == 0, groups, steps, fault, at_step, culprit }
    }
}
