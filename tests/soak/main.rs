//! Seeded jobs with random operations, groups and faults. `SOAK_JOBS` sets how many, and
//! `SOAK_SEED` the first seed. No process may outlive its job, and segments go with their processes.

mod plan;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rankwise::{
    AnyBackend, CommBackend, DType, Device, DeviceBuffer, Env, ErrorKind, ProcessGroup, ReduceOp,
    Result,
};
use rankwise_tests::{Ranks, job_folder, plugin, raise, signal};
use rustix::process::Signal;

use crate::plan::{Fault, Plan, Step};

const JOBS_AT_ONCE: usize = 4;
/// For the jobs whose fault only a timeout can detect.
const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

fn env_number(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.trim().parse().unwrap())
}

#[test]
fn soak() {
    let first_seed = env_number("SOAK_SEED", 0);
    let is_rank = job_folder().is_some();
    if is_rank {
        Ranks::default().run(|| run_rank(&Plan::new(first_seed)));
        return;
    }
    let end_seed = first_seed + env_number("SOAK_JOBS", 40);
    let next_seed = AtomicU64::new(first_seed);
    let failed = Mutex::new(Vec::new());
    let run_jobs = || loop {
        let seed = next_seed.fetch_add(1, Ordering::Relaxed);
        if seed >= end_seed {
            return;
        }
        let outcome = std::panic::catch_unwind(|| launch_job(seed));
        if outcome.is_err() {
            failed.lock().unwrap().push(seed);
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..JOBS_AT_ONCE {
            // `Ranks` takes the name of the test to run from the name of the launching thread.
            std::thread::Builder::new().name("soak".into()).spawn_scoped(scope, run_jobs).unwrap();
        }
    });
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "these seeds failed");
}

fn launch_job(seed: u64) {
    let plan = Plan::new(seed);
    let mut ranks = Ranks::processes(&[plan.size]).env("SOAK_SEED", &seed.to_string());
    if plan.fault.is_fatal() {
        ranks = ranks.losing(&[plan.culprit]);
    }
    ranks.run(|| unreachable!("only a rank runs the body"));
}

fn run_rank(plan: &Plan) {
    let env = Env::read().unwrap();
    let rank = env.rank();
    let folder = job_folder().unwrap();
    let backend = if plan.is_on_a_device { plugin("sim-accelerator") } else { "shm".into() };
    let backend = AnyBackend::open(Some(backend.as_ref())).unwrap();
    let mut builder = ProcessGroup::builder(Device::for_backend(&backend, rank).unwrap()).env(env);
    if plan.fault == Fault::Freeze {
        builder = builder.heartbeat_timeout(SHORT_TIMEOUT);
    }
    let result = builder.build_with(backend).and_then(|world| {
        // The groups live out here, so that they are still open during the shrink.
        let mut groups = vec![Some(world.clone())];
        let result = run_steps(plan, &world, &mut groups);
        if result.is_err() && matches!(plan.fault, Fault::Kill | Fault::Freeze) {
            let rest = world.shrink().unwrap();
            assert_eq!(
                rest.members(),
                Vec::from_iter((0..plan.size).filter(|&rank| rank != plan.culprit))
            );
            send_around_a_ring(&rest).unwrap();
            rest.destroy().unwrap();
        }
        result
    });

    // A frozen rank never ends, so the last of the others kills it.
    std::fs::write(folder.join(format!("over {rank}")), "").unwrap();
    let is_over = |rank| rank == plan.culprit || folder.join(format!("over {rank}")).exists();
    if plan.fault == Fault::Freeze && (0..plan.size).all(is_over) {
        signal(plan.culprit, Signal::KILL);
    }

    assert_expected_result(plan, rank, result);
}

/// Checks that a rank's result has the kind and the blame that the planned fault calls for.
fn assert_expected_result(plan: &Plan, rank: usize, result: Result<()>) {
    let context = format!(
        "rank {rank} got {result:?} with {:?} by rank {} at step {} in {:?}",
        plan.fault, plan.culprit, plan.at_step, plan.groups
    );
    let Err(error) = result else {
        assert!(matches!(plan.fault, Fault::None | Fault::KillAfter(_)), "{context}");
        return;
    };
    let mut blamed = vec![plan.culprit];
    let kind = match plan.fault {
        Fault::None => panic!("{context}"),
        Fault::Mismatch => {
            // Two ranks have no majority, so both are blamed.
            if let [a, b] = plan.groups[plan.steps[plan.at_step].group][..] {
                blamed = vec![a.min(b), a.max(b)];
            }
            ErrorKind::Mismatch
        }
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
    world: &ProcessGroup,
    groups: &mut Vec<Option<ProcessGroup>>,
) -> Result<()> {
    for members in &plan.groups[1..] {
        groups.push(derive_group(world, members)?);
    }
    let for_step = |group: &ProcessGroup, index| {
        let needs_timeout = plan.fault == Fault::NeverCalls && index >= plan.at_step;
        if needs_timeout { group.with_timeout(SHORT_TIMEOUT) } else { group.clone() }
    };
    for (index, Step { group, workload }) in plan.steps.iter().enumerate() {
        let Some(group) = &groups[*group] else { continue };
        let group = for_step(group, index);
        if world.rank() == plan.culprit && index == plan.at_step {
            inject_fault(plan.fault, &group)?;
        }
        let mut trial = workload.prepare(&group)?;
        trial.call(&group)?;
        group.synchronize()?;
        assert!(trial.wrong(&group)?.iter().all(Vec::is_empty), "wrong data from {workload}");
        if workload.seed % 8 == 0 {
            send_around_a_ring(&group)?;
        }
    }
    for_step(world, plan.steps.len()).barrier()?;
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

fn inject_fault(fault: Fault, group: &ProcessGroup) -> Result<()> {
    match fault {
        Fault::None => {}
        Fault::Mismatch => {
            let mut odd = DeviceBuffer::zeroed(group.device(), DType::U8, 100_001)?;
            group.all_reduce(&mut odd, ReduceOp::Max)?;
        }
        Fault::Kill => raise(Signal::KILL),
        Fault::KillAfter(delay) => {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_micros(delay));
                raise(Signal::KILL);
            });
        }
        Fault::Exit => std::process::exit(3),
        Fault::Freeze => raise(Signal::STOP),
        Fault::NeverCalls => loop {
            std::thread::sleep(Duration::from_millis(10));
            group.check()?;
        },
        Fault::Abort => group.abort("on purpose"),
    }
    Ok(())
}
