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
    /// The culprit's backend finds that it can reach none of its peers.
    Cut,
}

impl Fault {
    /// Whether the culprit's process ends without finishing the test.
    pub fn is_fatal(self) -> bool {
        matches!(self, Self::Kill | Self::KillAfter(_) | Self::Exit | Self::Freeze)
    }
}

/// Where the fault happens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// Before the operation of this step.
    Step(usize),
    /// While the links of this step's group connect.
    Links(usize),
    /// In the `split` or `subgroup` that forms this group.
    Forming(usize),
}

/// Something that happens to a job, and must not change how it ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disturbance {
    None,
    /// A rank forks a child that tries to take part.
    Fork,
    /// All ranks are stopped for longer than their timeouts.
    Stop,
    /// A rank's warnings go to a pipe that nobody reads, for longer than the heartbeat timeout.
    BlockedOutput,
    /// A rank's connections to the store break, this many microseconds after it has begun to join.
    BrokenConnections(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Shm,
    Tcp,
    SimulatedAccelerator,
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
    pub backend: Backend,
    /// Each group's members; the first is the whole job.
    pub groups: Vec<Vec<usize>>,
    pub steps: Vec<Step>,
    pub fault: Fault,
    pub place: Place,
    /// While groups form or links connect, the fault comes after this many requests to the store.
    pub after_requests: usize,
    /// The job rank that causes the fault. It is a member of the group at that place.
    pub culprit: usize,
    pub disturbance: Disturbance,
    /// The step before which a disturbance happens, unless it has a time of its own.
    pub disturbed_step: usize,
    /// A member of that step's group.
    pub disturbed_rank: usize,
    /// Whether the last rank is a newcomer, so that all steps run in a group that has grown.
    pub starts_by_growing: bool,
    /// Whether the culprit is killed and started again, and the survivors take it back.
    pub respawns: bool,
}

/// A fixed generator, so that a seed gives the same job on every machine.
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

    fn disturbance(&mut self) -> Disturbance {
        match self.below(20) {
            0 => Disturbance::Stop,
            1 => Disturbance::BlockedOutput,
            2..6 => Disturbance::Fork,
            6..12 => Disturbance::BrokenConnections(self.below(100_000) as u64),
            _ => Disturbance::None,
        }
    }

    fn workload(&mut self, ranks: usize, backend: Backend) -> Workload {
        let operation = self.pick(Operation::ALL);
        // The simulated accelerator has only the basic reductions, and none is composed on a device.
        let is_limited = backend == Backend::SimulatedAccelerator;
        let dtype = self.pick(if is_limited { DType::BASIC } else { DType::ALL });
        let op = self.pick(if is_limited { ReduceOp::BASIC } else { ReduceOp::ALL });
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
        let backend = rng.pick(&[Backend::SimulatedAccelerator, Backend::Shm, Backend::Tcp]);
        let mut steps = Vec::new();
        for _ in 0..1 + rng.below(20) {
            let group = rng.below(groups.len());
            steps.push(Step { group, workload: rng.workload(groups[group].len(), backend) });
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
            Fault::Cut,
        ];
        let disturbance = rng.disturbance();
        // Those two shorten timeouts, so a fault would have more than one right outcome.
        let is_long = matches!(disturbance, Disturbance::Stop | Disturbance::BlockedOutput);
        let fault = if is_long { Fault::None } else { rng.pick(&faults) };

        let at_step = rng.below(steps.len());
        let can_happen_anywhere =
            !matches!(fault, Fault::Mismatch | Fault::KillAfter(_) | Fault::Cut);
        let place = match rng.below(3) {
            0 if can_happen_anywhere && groups.len() > 1 => {
                Place::Forming(1 + rng.below(groups.len() - 1))
            }
            1 if can_happen_anywhere => Place::Links(at_step),
            _ => Place::Step(at_step),
        };
        // A collective against a transfer is reported as a deadlock, not as a mismatch.
        if fault == Fault::Mismatch && steps[at_step].workload.operation == Operation::SendRecv {
            steps[at_step].workload.operation = Operation::AllReduce;
        }
        let faulty_group =
            if let Place::Forming(group) = place { group } else { steps[at_step].group };
        let disturbed_step = rng.below(steps.len());
        Self {
            size,
            backend,
            fault,
            place,
            after_requests: rng.below(if place == Place::Links(at_step) { 24 } else { 9 }),
            culprit: rng.pick(&groups[faulty_group]),
            disturbance,
            disturbed_step,
            disturbed_rank: rng.pick(&groups[steps[disturbed_step].group]),
            // A newcomer opens its backend by name, so it cannot have the layer that makes a cut.
            starts_by_growing: rng.below(3) == 0 && fault != Fault::Cut,
            respawns: fault == Fault::Kill && rng.below(3) > 0,
            groups,
            steps,
        }
    }

    /// The members of the group in which the fault happens, if that is at a step.
    pub fn faulty_group(&self) -> &[usize] {
        match self.place {
            Place::Step(step) => &self.groups[self.steps[step].group],
            Place::Links(_) | Place::Forming(_) => &[],
        }
    }

    /// Whether the others are expected to shrink the job, and go on without the culprit.
    pub fn is_culprit_left_out(&self) -> bool {
        match self.fault {
            Fault::Kill | Fault::Freeze => true,
            Fault::Cut => self.size > 2 && self.faulty_group().len() == self.size,
            _ => false,
        }
    }

    /// The plan without its steps, for a failed assertion.
    pub fn summary(&self) -> String {
        let Self { backend, fault, culprit, place, disturbance, disturbed_rank, groups, .. } = self;
        let grown = if self.starts_by_growing { ", grown" } else { "" };
        format!(
            "{fault:?} by rank {culprit} at {place:?}, {disturbance:?} of rank {disturbed_rank}, in {groups:?} on {backend:?}{grown}"
        )
    }
}
