//! `rankwise bench`: its figures, its table and its plot.

use crate::{PROGRAM, rankwise};

#[test]
fn every_operation_verifies_and_has_nccl_tests_bus_bandwidth() {
    let divided = 2.0 / 3.0;
    for (op, placements, factor) in [
        ("all_reduce", 2, 4.0 / 3.0),
        ("reduce", 2, 1.0),
        ("broadcast", 1, 1.0),
        ("all_gather", 2, divided),
        ("reduce_scatter", 2, divided),
        ("all_to_all", 1, divided),
        ("gather", 1, divided),
        ("scatter", 1, divided),
        ("sendrecv", 1, 1.0),
    ] {
        let output = rankwise(
            &format!("bench {op} --ranks 3 -b 3K -e 3KiB -n 2 -d half -o max --json"),
            &[],
        );
        assert_eq!(
            (output.code, output.json().len()),
            (Some(0), placements),
            "{op}: {}",
            output.stderr
        );
        for line in output.json() {
            let number = |key: &str| line[key].as_f64().unwrap();
            assert_eq!(
                ["op", "backend", "dtype"].map(|key| line[key].as_str()),
                [op, "shm", "f16"].map(Some)
            );
            assert_eq!(["ranks", "bytes", "wrong"].map(number), [3.0, 3072.0, 0.0]);
            assert!((number("algbw_gbps") * number("median_us") - 3.072).abs() < 1e-6);
            assert!((number("busbw_gbps") / number("algbw_gbps") - factor).abs() < 1e-6, "{line}");
            assert!(line["in_place"].is_boolean() && line.get("enqueue_us").is_none());
        }
    }
}

#[test]
fn as_ranks_of_a_launched_job_it_prints_one_table() {
    let output = rankwise(
        "run --ranks 2 --",
        &[PROGRAM, "bench", "gather", "-b8", "-e200", "-f4", "-n1", "-r1"],
    );
    let rows = output.stdout.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(
        rows.iter().map(|row| row[0]).collect::<Vec<_>>(),
        ["8", "32", "128"],
        "{}",
        output.stderr
    );
    assert_eq!(
        (&rows[2][1..5], &rows[2][8..10]),
        (&["16", "f32", "none", "1"][..], &["0", "N/A"][..])
    );
    assert!(output.stdout.contains("# Out of bounds values : 0 OK"));
}

#[test]
fn the_plot_has_a_point_for_each_result_in_both_panels() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("a & b.SVG");
    let output =
        rankwise("bench all_reduce --ranks 2 -b 1K -e 4K --json --plot", &[file.to_str().unwrap()]);
    assert_eq!((output.code, output.json().len()), (Some(0), 6), "{}", output.stderr);
    let svg = std::fs::read_to_string(file).unwrap();
    assert_eq!(svg.matches("<circle").count(), 2 * 6);
    for text in ["all_reduce, 2 ranks, shm", "f32 sum, in-place", "2 KiB", "Latency", "bandwidth"] {
        assert!(svg.contains(text), "no {text:?} in {svg}");
    }
}

#[test]
fn started_coalesced_and_registered_calls_verify() {
    for flags in ["--started", "-m 3", "-R 1", "--started --agg_iters 2 --local_register 2"] {
        for op in ["all_reduce", "broadcast", "scatter"] {
            let output =
                rankwise(&format!("bench {op} --ranks 2 -b 64K -e 64K -n 2 --json {flags}"), &[]);
            assert_eq!(output.code, Some(0), "{op} {flags}: {}", output.stderr);
            assert_eq!(output.json()[0]["wrong"], 0);
        }
    }
    for (arguments, problem) in [
        ("sendrecv -m 2", "sendrecv cannot be coalesced"),
        ("all_reduce -m 1025", "up to 1024 calls"),
        ("all_reduce -m -1", "a whole number above 0"),
        ("all_reduce -R true", "0, 1, 2"),
    ] {
        let output = rankwise(&format!("bench {arguments}"), &[]);
        assert!(output.code == Some(2) && output.stderr.contains(problem), "{}", output.stderr);
    }
}

#[test]
fn results_say_how_the_calls_were_made() {
    let command = "bench all_reduce --ranks 2 -b 1K -e 1K -n 1 -m 4 -R 1 --started";
    let table = rankwise(command, &[]).stdout;
    assert!(table.contains("all_reduce (4 coalesced, buffers from alloc, started)"), "{table}");
    let line = &rankwise(command, &["--json"]).json()[0];
    assert_eq!(line["calls_per_launch"], 4);
    assert!(line["registered"] == true && line["started"] == true, "{line}");

    let line = &rankwise("bench sendrecv --ranks 2 -b 1K -e 1K -n 1 -m 1 --json", &[]).json()[0];
    assert_eq!(line["calls_per_launch"], 1);
    assert!(line["registered"] == false && line["started"] == false, "{line}");
}

#[test]
fn coalesced_calls_share_the_default_largest_size() {
    let output = rankwise("bench broadcast --ranks 1 -b 1K -f 64 -n 1 -m 1024 --json", &[]);
    let sizes: Vec<_> = output.json().iter().map(|line| line["bytes"].clone()).collect();
    assert_eq!(sizes, [1 << 10, 64 << 10], "{}", output.stderr);
}
