//! The `tcp` backend across three machines, with the store and the data on separate networks.

use std::time::{Duration, SystemTime};

use rankwise::{Device, Error, ErrorKind, ProcessGroup, ReduceOp};

use crate::shell::*;

/// `across COMMAND` runs ranks 0 to 2 on machines a to c, and fails if any of them does.
const PRELUDE: &str = r#"
    unset RANK LOCAL_RANK LOCAL_WORLD_SIZE TORCHELASTIC_USE_AGENT_STORE
    export WORLD_SIZE=3 MASTER_ADDR=a MASTER_PORT=29500
    across() {
        RANK=0 on a "$@" & local a=$!
        RANK=1 on b "$@" & local b=$!
        RANK=2 on c "$@" & local c=$!
        wait $a && wait $b && wait $c
    }
    received() { on $1 cat /sys/class/net/$2/statistics/rx_bytes; }
"#;
const ON_THE_DATA_NETWORK: &str = "export RANKWISE_BACKEND=tcp RANKWISE_HINTS=interface=data";
const CHECK: &str = r#""$BIN/rankwise" check --backend tcp"#;

fn on_three_machines(script: &str) -> Output {
    run_in(r#""$REPO/scripts/three-machines""#, &format!("{PRELUDE}\n{script}"))
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn check_passes_over_ipv4_on_the_data_network() {
    let script = format!(
        "{ON_THE_DATA_NETWORK}; across {CHECK}; for one in store data; do echo $one=$(received c $one); done"
    );
    let output = on_three_machines(&script).succeeded();
    let received = |network| output.value(network).parse::<u64>().unwrap();
    assert!(received("data") > received("store"), "{}", output.text);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn check_passes_over_ipv6_with_a_secret() {
    let script = format!(
        "for machine in a b c; do for one in store data; do on $machine ip -4 address flush $one; done; done
         export MASTER_ADDR=fd00::1 RANKWISE_SECRET=swordfish RANKWISE_LOG=trace
         across {CHECK} kill; across {CHECK} all_reduce"
    );
    on_three_machines(&script).succeeded().assert_count("swordfish", 0);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_job_with_a_secret_turns_strangers_away_and_then_trains() {
    let script = format!(
        "export WORLD_SIZE=2
         RANKWISE_SECRET=swordfish RANK=0 on a {TRAIN} & first=$!
         RANK=1 on c {TRAIN} && exit 1
         RANKWISE_SECRET=guess RANK=1 on c {TRAIN} && exit 1
         RANKWISE_SECRET=swordfish RANK=1 on b {TRAIN}
         wait $first"
    );
    let output = on_three_machines(&script).succeeded();
    output.assert_count("asks for the job's secret", 1).assert_count("has another secret", 1);
    assert_trained(&output);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn train_runs_under_torchrun_with_no_backend_named() {
    let torchrun =
        r#""$TOOLS/torch/bin/torchrun" --no-python --nnodes 2 --master-addr a --master-port 29500"#;
    for secret in ["", "swordfish"] {
        let output = on_three_machines(&format!(
            "unset WORLD_SIZE MASTER_ADDR MASTER_PORT; export RANKWISE_SECRET={secret}
             on b {torchrun} --node-rank 1 {TRAIN} & second=$!
             on a {torchrun} --node-rank 0 {TRAIN}
             wait $second"
        ));
        let output = output.succeeded();
        let warnings = if secret.is_empty() { 0 } else { 2 };
        assert_trained(output.assert_count("does not guard PyTorch's store", warnings));
    }
}

/// Runs this test as three ranks, and `fault` once they are all at work. Shows the times that they print.
fn run_with_fault(settings: &str, fault: &str) -> Output {
    let output = on_three_machines(&format!(
        "{ON_THE_DATA_NETWORK} {settings}
         across {THIS_TEST} & job=$!
         until [ -e working-0 -a -e working-1 -a -e working-2 ]; do sleep 0.05; done
         touch fault; {fault}
         wait $job || echo a rank failed"
    ));
    for line in output.text.lines().filter(|line| line.contains("after the fault")) {
        println!("{line}");
    }
    output
}

fn print_time(group: &ProcessGroup, event: &str) {
    let fault = std::fs::metadata("fault").unwrap().modified().unwrap();
    let elapsed = SystemTime::now().duration_since(fault).unwrap_or(Duration::ZERO);
    println!("rank {} {event} {elapsed:.2?} after the fault", group.rank());
}

/// All-reduces until that fails, and checks the error.
fn work_until_blaming(group: &ProcessGroup, kind: ErrorKind, ranks: &[usize]) -> Error {
    let mut data = vec![0_f32; 1 << 16];
    group.all_reduce(&mut data, ReduceOp::Sum).unwrap();
    std::fs::write(format!("working-{}", group.rank()), std::process::id().to_string()).unwrap();
    loop {
        if let Err(error) = group.all_reduce(&mut data, ReduceOp::Sum) {
            print_time(group, "has its error");
            assert!(error.kind() == kind && error.ranks() == ranks, "{error:?}");
            return error;
        }
    }
}

fn go_on_without_rank_two(group: &ProcessGroup) {
    let rest = group.shrink().unwrap();
    print_time(group, "has shrunk");
    assert_eq!(rest.members(), [0, 1]);
    rest.barrier().unwrap();
    rest.destroy().unwrap();
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn after_a_kill_shrink_does_not_wait_for_the_heartbeat_timeout() {
    if is_rank() {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        work_until_blaming(&group, ErrorKind::PeerLost, &[2]);
        return go_on_without_rank_two(&group);
    }
    let kill = r#"on c sh -c "kill -KILL $(cat working-2)""#;
    run_with_fault("RANKWISE_HEARTBEAT_TIMEOUT=1h", kill).assert_count("1 passed", 2);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn a_machine_that_is_cut_off_is_named_and_left_out() {
    if is_rank() {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        work_until_blaming(&group, ErrorKind::Unreachable, &[2]);
        if group.rank() == 2 {
            return assert_eq!(group.shrink().unwrap_err().kind(), ErrorKind::Excluded);
        }
        return go_on_without_rank_two(&group);
    }
    let fault = r#"cut-off c; wait $job; "$BIN/rankwise" trace dumps || exit 0"#;
    let output = run_with_fault("RANKWISE_HEARTBEAT_TIMEOUT=10 RANKWISE_DUMP_DIR=dumps", fault);
    output.assert_count("1 passed", 3);
    assert!(output.text.contains("rank 2 is alive, but cut off"), "{}", output.text);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn one_broken_connection_is_blamed_on_both_its_ends() {
    if is_rank() {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        let error = work_until_blaming(&group, ErrorKind::Unreachable, &[0, 2]);
        return assert!(error.message().contains("cannot reach"), "{error}");
    }
    run_with_fault("RANKWISE_HEARTBEAT_TIMEOUT=10", "cut-between a c").assert_count("1 passed", 3);
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn an_end_of_a_broken_connection_that_is_in_no_call_is_not_taken_for_cut_off() {
    if is_rank() {
        let group = ProcessGroup::from_env(Device::host()).unwrap();
        // This connects every pair of ranks.
        group.all_to_all(&[0_u8; 3 << 16][..], &mut [0_u8; 3 << 16][..]).unwrap();
        std::fs::write(format!("working-{}", group.rank()), "").unwrap();
        if group.rank() != 2 {
            rankwise_tests::wait_until(|| group.check().is_err());
        }
        let error = group.recv(&mut [0_u8], (group.rank() + 1) % 3).unwrap_err();
        return assert_eq!(error.ranks(), [0, 2], "{error}");
    }
    run_with_fault("RANKWISE_HEARTBEAT_TIMEOUT=4", "cut-between a c").assert_count("1 passed", 3);
}

#[test]
#[ignore = "`just test-llama` runs it, and fetches the model first"]
fn llama_answers_across_two_machines_as_in_one_process() {
    let script = r#"
        export WORLD_SIZE=2 RAYON_NUM_THREADS=1
        llama=("$BIN/examples/llama" --tokens 4 --stats)
        RANK=1 on b "${llama[@]}" & second=$!
        echo Hello | RANK=0 on a "${llama[@]}" | sed s/^tokens=/across=/
        wait $second
        RANK=0 WORLD_SIZE=1 on a "${llama[@]}" Hello"#;
    let output = on_three_machines(script).succeeded();
    assert_eq!(output.value("across"), output.value("tokens"));
}
