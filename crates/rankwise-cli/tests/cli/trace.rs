//! `rankwise trace`, on the dumps of real jobs.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rankwise::{Device, MemoryStore, ProcessGroup};

use crate::{RunOutput, rankwise};

/// Runs three ranks through twelve barriers, for which rank 2 is late. Each rank then runs `last`.
fn dump_a_job(folder: &Path, last: fn(&ProcessGroup)) {
    let store = Arc::new(MemoryStore::new());
    let run = |rank| {
        let builder = ProcessGroup::builder(Device::host()).rank(rank, 3, store.clone());
        let group = builder.timeout(rankwise_tests::DEADLINE).dump_dir(folder).build().unwrap();
        for _ in 0..12 {
            std::thread::sleep(Duration::from_millis(if rank == 2 { 50 } else { 0 }));
            group.with_label("<\"step\">").barrier().unwrap();
        }
        last(&group);
    };
    std::thread::scope(|scope| {
        for rank in 0..3 {
            scope.spawn(move || run(rank));
        }
    });
}

fn trace(folder: &Path, flags: &str) -> RunOutput {
    rankwise(format!("trace {flags}").trim(), &[folder.to_str().unwrap()])
}

#[test]
fn it_finds_the_first_difference_and_uses_the_rest_of_a_damaged_folder() {
    let folder = tempfile::tempdir().unwrap();
    let file = |rank| folder.path().join(format!("rank-{rank}.world.json"));
    dump_a_job(folder.path(), |group| drop(group.save_dump()));
    let earlier = std::fs::read(file(0)).unwrap();
    dump_a_job(folder.path(), |group| {
        assert!(group.broadcast(&mut [0], group.rank() % 2).is_err())
    });
    let output = trace(folder.path(), "");
    assert!(
        output.stdout.contains("disagree at operation 13")
            && output.stdout.contains("at fault: rank 1"),
        "{}",
        output.stdout
    );
    assert_eq!(output.code, Some(1));

    for (bytes, reason) in [(&earlier[..100], "not a whole dump"), (&earlier, "an earlier run")] {
        std::fs::write(file(0), bytes).unwrap();
        let report = &trace(folder.path(), "--json").json()[0];
        let group = &report["groups"][0];
        let skipped = &report["skipped"][0];
        assert_eq!((&group["missing"], &group["parting"]["ranks"]), (&[0].into(), &[1, 2].into()));
        assert!(
            skipped["file"] == "rank-0.world.json"
                && skipped["reason"].as_str().unwrap().contains(reason)
        );
    }
}

#[test]
fn it_names_a_rank_that_never_called() {
    let folder = tempfile::tempdir().unwrap();
    dump_a_job(folder.path(), |group| {
        while group.rank() == 0 && group.check().is_ok() {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert!(group.with_timeout(Duration::from_secs(2)).barrier().is_err());
    });
    let divergence = &trace(folder.path(), "--json").json()[0]["groups"][0]["parting"];
    assert_eq!(divergence["ranks"], serde_json::json!([0]));
    assert!(divergence["message"].as_str().unwrap().contains("operation 13 of"), "{divergence}");
}

#[test]
fn it_names_the_late_rank_of_a_healthy_job_and_draws_a_timeline() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(trace(folder.path(), "").code, Some(2));
    dump_a_job(folder.path(), |group| drop(group.save_dump()));
    let file = folder.path().join("timeline.json");
    let output = trace(folder.path(), &format!("--perfetto {}", file.display()));
    assert!(
        output.code == Some(0) && output.stdout.contains("rank 2 is habitually late"),
        "{}",
        output.stdout
    );

    let timeline: serde_json::Value =
        serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let tracks = events.iter().filter(|event| event["name"] == "process_name");
    assert_eq!(
        Vec::from_iter(tracks.map(|track| &track["args"]["name"])),
        ["rank 0", "rank 1", "rank 2"]
    );
    assert_eq!(events.iter().filter(|event| event["args"]["label"] == "<\"step\">").count(), 36);
}

#[test]
fn a_timeline_takes_memory_in_proportion_to_its_dumps() {
    const RANKS: usize = 400;
    let folder = tempfile::tempdir().unwrap();
    let group = ProcessGroup::builder(Device::host()).build().unwrap();
    for _ in 0..256 {
        group.barrier().unwrap();
    }
    let mut dump = group.dump();
    dump.members = Vec::from_iter(0..RANKS);
    for rank in 0..RANKS {
        dump.rank = rank;
        std::fs::write(folder.path().join(format!("rank-{rank}.world.json")), dump.to_json())
            .unwrap();
    }
    let limit_kib = 4 * RANKS * dump.to_json().len() / 1024;
    let script = format!(r#"ulimit -d {limit_kib}; exec "$0" trace . --perfetto timeline"#);
    let mut command = std::process::Command::new("sh");
    let output =
        command.args(["-c", &script, crate::PROGRAM]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(folder.path().join("timeline").metadata().unwrap().len() > 10 << 20);
}
