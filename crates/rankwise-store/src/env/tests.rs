//! Reading each launcher's variables, with made-up environments and ancestors.

use std::collections::HashMap;

use rankwise_backend::{ErrorKind, Result};

use super::ancestry::Ancestor;
use super::launch_info::LaunchInfo;
use super::location::{HostedBy, StoreLocation};

const GENERIC: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=[::1] MASTER_PORT=5";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=a@1 \
                        OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3";
const MPICH: &str = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4";
const SLURM: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=0 SLURM_NODEID=1 \
                     SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_NODES=4 \
                     SLURM_STEP_NODELIST=n[01-03,07]";

/// Parses `NAME=value` pairs. A later value for a name replaces an earlier one.
fn variables(settings: &str) -> HashMap<String, String> {
    let pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Reads `settings` as if under `ancestors`: programs with their own settings, the parent first.
fn read_under(settings: &str, ancestors: &[(&str, &str)]) -> Result<LaunchInfo> {
    let ancestor = |&(program, settings): &(&str, &str)| Ancestor {
        program: program.into(),
        identity: program.into(),
        variables: variables(settings),
    };
    let own = variables(settings);
    LaunchInfo::read(&|name| Ok(own.get(name).cloned()), &|| {
        ancestors.iter().map(ancestor).collect()
    })
}

fn parse(settings: &str) -> Result<LaunchInfo> {
    read_under(settings, &[("parent", "")])
}

#[test]
fn no_launcher_means_one_rank() {
    for settings in [
        "",
        "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_ID=9",
        "PMI_RANK=0 PMI_SIZE=1",
        "PBS_VNODENUM=0",
        "JOB_COMPLETION_INDEX=3 RANK=0 WORLD_SIZE=1",
    ] {
        let env = parse(settings).unwrap();
        assert_eq!((env.rank, env.size, env.hosts_store()), (0, 1, false));
    }
}

#[test]
fn other_launchers_join_with_an_address_and_say_what_to_set_without_one() {
    for (settings, local_rank, missing) in [
        ("PMI_RANK=3 PMI_SIZE=4", 3, "set MASTER_ADDR, MASTER_PORT in"),
        ("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1", 1, "set MASTER_ADDR,"),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 LOCAL_RANK=2", 2, "MVAPICH"),
        ("JOB_COMPLETION_INDEX=3", 3, "set WORLD_SIZE, MASTER_ADDR, MASTER_PORT in"),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=0 MASTER_PORT=1", 0, "set WORLD_SIZE, MASTER_ADDR in"),
        ("PBS_VNODENUM=3", 3, "set WORLD_SIZE,"),
        ("LWS_WORKER_INDEX=3 LWS_GROUP_SIZE=4", 3, "LeaderWorkerSet"),
    ] {
        let error = parse(settings).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.message().contains(missing), "{settings}: {error}");
        let env = parse(&format!("{settings} WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1")).unwrap();
        assert_eq!((env.rank, env.size, env.local_rank), (3, 4, local_rank), "{settings}");
    }
    assert!(parse("JOB_COMPLETION_INDEX=0").is_err());
    assert!(
        parse(&format!("{SLURM} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=1 PMI_SIZE=2"))
            .is_err()
    );
}

#[test]
fn rank_zero_hosts_unless_the_launcher_does() {
    let job = format!("{GENERIC} RANK=0");
    assert_eq!(
        parse(&job).unwrap().store,
        StoreLocation::address("::1", 5, HostedBy::RankZero { key_prefix: None }).ok()
    );
    assert!(parse(&job).unwrap().hosts_store());
    assert!(!parse(&format!("{job} TORCHELASTIC_USE_AGENT_STORE=True")).unwrap().hosts_store());
}

#[test]
fn the_innermost_launcher_gives_all_values() {
    let launchers = [
        (GENERIC, "python", (1, 2, 1)),
        (OPEN_MPI, "prterun", (2, 3, 2)),
        (MPICH, "hydra_pmi_proxy", (3, 4, 3)),
        (SLURM, "slurmstepd", (4, 5, 0)),
    ];
    for (inner, daemon, expected) in launchers {
        for (outer, outer_daemon, _) in launchers.into_iter().filter(|other| other.0 != inner) {
            let both = format!("{outer} {inner}");
            let env =
                read_under(&both, &[("sh", &both), (daemon, outer), (outer_daemon, "")]).unwrap();
            assert_eq!((env.rank, env.size, env.local_rank), expected, "{both}");
        }
    }
}

#[test]
fn torchrun_counts_even_if_it_was_given_its_workers_rank() {
    let agent = format!("{SLURM} {GENERIC}");
    let worker = format!("{agent} TORCHELASTIC_RUN_ID=x");
    let env = read_under(&worker, &[("python", &agent), ("slurmstepd", "")]).unwrap();
    assert_eq!(env.launcher, "torchrun");
}

#[test]
fn a_tie_goes_to_the_parent_and_then_to_rank() {
    let rank = |settings: [&str; 2], parent| {
        read_under(&settings.join(" "), &[(parent, "")]).unwrap().rank
    };
    assert_eq!(rank([SLURM, GENERIC], "python"), 1);
    assert_eq!(rank([SLURM, GENERIC], "slurmstepd"), 4);
    assert_eq!(rank([SLURM, OPEN_MPI], "slurmstepd"), 4);
    assert_eq!(rank([SLURM, MPICH], "hydra_pmi_proxy"), 3);
}

#[test]
fn on_one_machine_the_job_has_a_name_and_an_inherited_address_is_ignored() {
    for (settings, job) in [
        (OPEN_MPI.into(), "a@1"),
        (MPICH.into(), "hydra_pmi_proxy"),
        (format!("{SLURM} SLURM_STEP_NUM_NODES=1"), "step 9.0"),
    ] {
        let settings = format!("{settings} MASTER_ADDR=a MASTER_PORT=1");
        let env = read_under(&settings, &[("sh", &settings), ("hydra_pmi_proxy", "")]).unwrap();
        assert_eq!(env.store, Some(StoreLocation::Local { job: job.into() }));
    }
}

#[test]
fn across_machines_slurm_gives_an_address_and_each_step_a_port() {
    let address = |more| match parse(&format!("{SLURM} {more}")).unwrap().store {
        Some(StoreLocation::Address { host, port, .. }) => (host, port),
        other => panic!("{other:?}"),
    };
    assert_eq!(address("").0, "n01");
    assert_ne!(address("").1, address("SLURM_STEP_ID=1").1);
    assert_eq!(address("MASTER_ADDR=n01-ib MASTER_PORT=7"), ("n01-ib".into(), 7));
}

#[test]
fn a_bad_environment_names_the_variable() {
    for (settings, expected) in [
        ("RANK=0", "RANK is set but WORLD_SIZE is not"),
        ("MASTER_PORT=1", "MASTER_PORT is set but RANK is not"),
        ("RANK=one WORLD_SIZE=2", "RANK=\"one\""),
        ("RANK=2 WORLD_SIZE=2", "less than WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=-1", "LOCAL_RANK=\"-1\""),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "MASTER_ADDR is not"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=70000", "MASTER_PORT=\"70000\""),
        (&format!("{GENERIC} MASTER_ADDR=a:29500"), "the port in MASTER_PORT"),
        ("OMPI_COMM_WORLD_RANK=0 WORLD_SIZE=2", "but OMPI_COMM_WORLD_SIZE is not"),
        (&format!("{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1"), "-x MASTER_ADDR="),
        (&format!("{MPICH} MPI_LOCALNRANKS=2 MASTER_ADDR=a"), "-genv MASTER_PORT"),
        (&format!("{SLURM} SLURM_STEP_NODELIST=n[1"), "set MASTER_ADDR"),
        (&format!("{SLURM} SLURM_PROCID=0"), "does not start with rank 0's machine"),
    ] {
        let error = parse(settings).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.message().contains(expected), "{settings}: {error}");
    }
}
