//! What one rank does in a job, and what it must get.

use std::sync::Arc;
use std::time::Duration;

use rankwise::{
    AnyBackend, CommBackend, Device, DeviceBuffer, Env, ErrorKind, ProcessGroup, Result,
};
use rankwise_tests::{DEADLINE, announce, assert_error, grow_to, job_folder, plugin, signal};
use rustix::process::Signal;

use crate::disturbances;
use crate::faults::Injector;
use crate::plan::{Backend, Disturbance, Fault, Place, Plan, Step};

/// For the jobs whose fault only a timeout can detect, or whose disturbance must outlast one.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

pub fn run_rank(plan: &Plan) {
    let env = Env::read().unwrap();
    let rank = env.rank();
    let selection = match plan.backend {
        Backend::Shm => "shm".into(),
        Backend::Tcp => "tcp".into(),
        Backend::SimulatedAccelerator => plugin("sim-accelerator"),
    };
    let mut backend = AnyBackend::open(Some(selection.as_ref())).unwrap();
    let injector = Arc::new(Injector::new(plan, rank));
    if plan.fault == Fault::Cut {
        backend = injector.network.around(backend);
    }
    let store = injector.intercept(env.store(DEADLINE * 2).unwrap());
    let device = Device::for_backend(&backend, rank).unwrap();
    let mut builder = ProcessGroup::builder(device).rank(rank, first_size(plan), store);
    if plan.fault == Fault::Freeze
        || matches!(plan.disturbance, Disturbance::Stop | Disturbance::BlockedOutput)
    {
        builder = builder.heartbeat_timeout(SHORT_TIMEOUT);
    }
    if env.is_newcomer() {
        return go_on(&builder.backend(selection).join().unwrap());
    }
    if rank == plan.disturbed_rank {
        disturbances::before_joining(plan.disturbance);
    }
    let first = if rank < first_size(plan) {
        builder.build_with(backend)
    } else {
        builder.backend(selection).join()
    };
    let result = first.and_then(|group| grow_to(group, plan.size)).and_then(|world| {
        // The groups live out here, so that they are still open during the shrink.
        let mut groups = vec![Some(world.clone())];
        let result = run_steps(plan, &injector, &world, &mut groups);
        announce("has a result");
        if result.is_err() && plan.is_culprit_left_out() {
            // A wrong diagnosis makes the shrink go wrong too, and says more about why.
            assert_expected_result(plan, rank, result.clone());
            shrink_and_go_on(plan, &world);
        }
        result
    });

    // A frozen rank never ends, so the last of the others kills it.
    let folder = job_folder().unwrap();
    std::fs::write(folder.join(format!("over {rank}")), "").unwrap();
    let is_over = |rank| rank == plan.culprit || folder.join(format!("over {rank}")).exists();
    if plan.fault == Fault::Freeze && (0..plan.size).all(is_over) {
        signal(plan.culprit, Signal::KILL);
    }

    assert_expected_result(plan, rank, result);
}

fn first_size(plan: &Plan) -> usize {
    plan.size - usize::from(plan.starts_by_growing)
}

fn shrink_and_go_on(plan: &Plan, world: &ProcessGroup) {
    if world.rank() == plan.culprit {
        assert_error(world.shrink(), ErrorKind::Excluded, "gone on without");
        return;
    }
    let rest = world.shrink().unwrap();
    let others = Vec::from_iter((0..plan.size).filter(|&rank| rank != plan.culprit));
    assert_eq!(rest.members(), others, "after {:?} with {}", world.check(), plan.summary());
    go_on(&if plan.respawns { grow_to(rest, plan.size).unwrap() } else { rest });
}

fn go_on(group: &ProcessGroup) {
    send_around_a_ring(group).unwrap();
    group.destroy().unwrap();
}

/// Checks that a rank's result has the kind and the blame that the planned fault calls for.
fn assert_expected_result(plan: &Plan, rank: usize, result: Result<()>) {
    let context = format!("rank {rank} got {result:?} with {}", plan.summary());
    let Err(error) = result else {
        assert!(matches!(plan.fault, Fault::None | Fault::KillAfter(_)), "{context}");
        return;
    };
    let mut blamed = vec![plan.culprit];
    // Two ranks have no majority, so both are blamed.
    if let (Fault::Mismatch | Fault::Cut, &[a, b]) = (plan.fault, plan.faulty_group()) {
        blamed = vec![a.min(b), a.max(b)];
    }
    let kind = match plan.fault {
        Fault::None => panic!("{context}"),
        Fault::Mismatch => ErrorKind::Mismatch,
        // In the culprit's other groups, it counts as lost.
        Fault::Cut if error.message().contains("is lost: it is alive") => ErrorKind::PeerLost,
        Fault::Cut => ErrorKind::Unreachable,
        Fault::NeverCalls => ErrorKind::Timeout,
        Fault::Abort => ErrorKind::Aborted,
        _ => ErrorKind::PeerLost,
    };
    // This rank may instead have waited in another group, for a rank that left because of the fault.
    let is_indirect = error.kind() == ErrorKind::PeerLost && error.message().contains("left after");
    assert!(error.ranks() == blamed && (error.kind() == kind || is_indirect), "{context}");
}

/// Sends each rank's number to the next rank, over links.
fn send_around_a_ring(group: &ProcessGroup) -> Result<()> {
    let rank = group.rank();
    let size = group.size();
    if size > 1 {
        let mut value = DeviceBuffer::from_slice(group.device(), &[rank as u32])?;
        let previous = (rank + size - 1) % size;
        let to = group.link((rank + 1) % size)?;
        let from = group.link(previous)?;
        to.send(&value)?;
        from.recv(&mut value)?;
        from.synchronize()?;
        assert_eq!(value.to_vec::<u32>()?, [previous as u32]);
    }
    Ok(())
}

/// Creates the planned subgroups in `groups`, with `None` for those that this rank is not in, and runs
/// the steps.
fn run_steps(
    plan: &Plan,
    injector: &Injector,
    world: &ProcessGroup,
    groups: &mut Vec<Option<ProcessGroup>>,
) -> Result<()> {
    // A link keeps the timeout of the handle that made it, so all calls of such a job get the short one.
    let has_short_timeouts =
        plan.fault == Fault::NeverCalls || plan.disturbance == Disturbance::Stop;
    let world = &if has_short_timeouts { world.with_timeout(SHORT_TIMEOUT) } else { world.clone() };
    groups[0] = Some(world.clone());
    for (index, members) in plan.groups.iter().enumerate().skip(1) {
        groups
            .push(injector.during(Place::Forming(index), world, || derive_group(world, members))?);
    }
    for (index, Step { group, workload }) in plan.steps.iter().enumerate() {
        let Some(group) = &groups[*group] else { continue };
        if world.rank() == plan.disturbed_rank && index == plan.disturbed_step {
            disturbances::before_step(plan.disturbance, world, SHORT_TIMEOUT.mul_f64(1.2))?;
        }
        injector.before(Place::Step(index), group)?;
        let mut trial = workload.prepare(group)?;
        trial.call(group)?;
        group.synchronize()?;
        assert!(trial.wrong(group)?.iter().all(Vec::is_empty), "wrong data from {workload}");
        if workload.seed % 8 == 0 || plan.place == Place::Links(index) {
            injector.during(Place::Links(index), group, || send_around_a_ring(group))?;
        }
    }
    world.barrier()?;
    groups.iter().flatten().try_for_each(ProcessGroup::destroy)
}

/// Forms the group of `members`, with `split` for about half of all groups and `subgroup` for the rest.
fn derive_group(world: &ProcessGroup, members: &[usize]) -> Result<Option<ProcessGroup>> {
    let new_rank = members.iter().position(|&member| member == world.rank());
    let uses_split = members[0].is_multiple_of(2);
    match new_rank {
        Some(new_rank) if uses_split => world.split(Some(0), new_rank),
        None if uses_split => world.split(None, 0),
        Some(_) => world.subgroup(members).map(Some),
        None => Ok(None),
    }
}
