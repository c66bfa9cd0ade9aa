//! Two network namespaces as two machines.

use crate::shell::*;

const ADDRESS: &str = "env MASTER_ADDR=a MASTER_PORT=29500";
const LINK_STATISTICS: &str = "/sys/class/net/eth0/statistics";

fn on_two_machines(script: &str) -> Output {
    let script = format!(
        "unset RANK WORLD_SIZE LOCAL_RANK MASTER_ADDR MASTER_PORT TORCHELASTIC_USE_AGENT_STORE; {script}"
    );
    run_in(r#""$REPO/scripts/two-machines""#, &script)
}

/// A monitor looks for its neighbours' processes wherever it can see them, which no cut would prevent.
#[test]
#[ignore = "`just test-cluster` runs it"]
fn the_machines_do_not_share_process_ids() {
    let show = "readlink /proc/self/ns/pid";
    let output = on_two_machines(&format!("echo a=$({show}); echo b=$($SSH b {show})")).succeeded();
    assert_ne!(output.value("a"), output.value("b"));
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn train_sends_its_gradients_over_the_link() {
    for mpi in [OPEN_MPI, MPICH] {
        let launcher = mpi.run_across();
        let backend = mpi.backend();
        let output = on_two_machines(&format!(
            "{launcher} -n 2 {ADDRESS} {backend} {TRAIN}
             for way in rx tx; do echo $way=$(cat {LINK_STATISTICS}/${{way}}_bytes); done"
        ));
        let output = output.succeeded();
        assert_trained(&output);
        let number = |key| output.value(key).parse::<u64>().unwrap();
        let payload = 40 * number("bytes_sent_per_step");
        assert!(number("rx").min(number("tx")) >= payload, "{}", output.text);
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn after_a_cut_each_rank_logs_an_error_and_ends() {
    for mpi in [OPEN_MPI, MPICH] {
        let launcher = mpi.run_across();
        let backend = mpi.backend();
        let train = TRAIN.replace("40", "1000000");
        // The logs go into files, since output from the far side of the cut is lost. The shell outlives its rank,
        // so that the launcher, which hangs by then, has no reason to end the other.
        let output = on_two_machines(&format!(
            r#"{launcher} -n 2 {ADDRESS} {backend} RANKWISE_HEARTBEAT_TIMEOUT=5 sh -c \
                 '"$@" 2> log-$(hostname); echo $? > status-$(hostname); sleep 600' sh {train} > /dev/null &
               until [ $(cat {LINK_STATISTICS}/rx_bytes) -gt 5000000 ]; do sleep 0.1; done
               ip link set eth0 down
               until [ -s status-a -a -s status-b ]; do sleep 0.1; done
               for machine in a b; do echo "$machine=$(cat status-$machine) $(grep ^train: log-$machine)"; done"#
        ));
        for (machine, blamed) in [("a", "rank 1"), ("b", "rank 0")] {
            let line = output.value(machine);
            let is_right = line.starts_with("1 train: ") && line.contains("cut off");
            assert!(
                is_right && line.ends_with(&format!("(at fault: {blamed})")),
                "{}",
                output.text
            );
        }
    }
}

#[test]
#[ignore = "`just test-cluster` runs it"]
fn without_an_address_the_error_says_what_to_set() {
    for mpi in [OPEN_MPI, MPICH] {
        let output = on_two_machines(&format!("{} -n 2 {TRAIN}", mpi.run_across()));
        let says = output.text.contains("set MASTER_ADDR to rank 0's machine");
        assert!(says && !output.is_success, "{}", output.text);
    }
}

/// A rank can get this error only after the rendezvous has succeeded.
#[test]
#[ignore = "`just test-cluster` runs it"]
fn the_rendezvous_works_at_any_kind_of_address_and_shm_suggests_tcp() {
    for address in ["10.0.0.1", "fd00::1", "[fd00::1]", "a", "a6"] {
        let output = on_two_machines(&format!(
            r#"export WORLD_SIZE=2 MASTER_ADDR='{address}' MASTER_PORT=29500 RANKWISE_BACKEND=shm
               RANK=1 $SSH b '{TRAIN}' &
               sleep 0.3
               ! RANK=0 {TRAIN} && ! wait $!"#
        ));
        output.succeeded().assert_count("has ranks on a and on b; use the tcp backend", 2);
    }
}
