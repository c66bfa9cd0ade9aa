//! What a failure leaves on disk.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::process::Command;

use rankwise::ErrorKind::{InvalidArgument, InvalidConfig, Mismatch, PeerLost, Unsupported};
use rankwise::{Device, GroupDump, ProcessGroup, ReduceOp};
use rankwise_tests::assert_error;
use rustix::fs::inotify;
use rustix::process::Signal;

use crate::harness::*;

/// The line of the all-reduce in [`run_job_with_a_mismatch`].
const MISMATCH_LINE: u32 = line!() + 10;

/// Runs a job in which rank 1 of three has the wrong count, and returns the job's folder. The dumps
/// are in its subfolder `dumps`. In the ranks themselves it returns `None`.
fn run_job_with_a_mismatch() -> Option<tempfile::TempDir> {
    let mut folders = faulty(3, "").run(|| {
        let group = builder().dump_dir(job_file("dumps")).build().unwrap();
        group.barrier().unwrap();
        group.broadcast(&mut [0], 0).unwrap();
        let mut values = vec![1.0_f32; if rank() == 1 { 3 } else { 4 }];
        assert_blames(group.all_reduce(&mut values, ReduceOp::Sum), Mismatch, &[1], &[]);
    });
    folders.pop()
}

#[test]
fn every_rank_writes_a_complete_dump_that_includes_the_backends_state() {
    let Some(folder) = run_job_with_a_mismatch() else { return };
    let dumps = folder.path().join("dumps");
    let read =
        |rank| std::fs::read_to_string(dumps.join(format!("rank-{rank}.world.json"))).unwrap();
    let all = [0, 1, 2].map(|rank| GroupDump::from_json(&read(rank)).unwrap());
    assert_eq!(dumps.read_dir().unwrap().count(), 6);
    for dump in &all {
        assert!(dump.backend_state.as_ref().unwrap()["origin"].starts_with("created"));
    }
    let root_cause = rankwise::__private::diagnose("world", &all).unwrap();
    assert_eq!(root_cause.to_string(), all[0].failure.clone().unwrap());

    assert_error(GroupDump::from_json(&read(0)[..200]), InvalidArgument, "not a whole dump");
    assert_error(GroupDump::from_json(r#"{"version": 2}"#), Unsupported, "use a newer one");
}

#[test]
#[ignore = "needs PyTorch; `just test-torch` installs it"]
fn pytorchs_analyser_names_the_culprit_and_its_line() {
    let Some(folder) = run_job_with_a_mismatch() else { return };
    let dumps = folder.path().join("dumps");
    let python = std::env::var_os("RANKWISE_TEST_PYTHON")
        .expect("RANKWISE_TEST_PYTHON names a Python with PyTorch");
    let mut tool = Command::new("timeout");
    tool.arg("200").arg(PathBuf::from(python).with_file_name("torchfrtrace"));
    let output = tool.arg(&dumps).args(["--prefix", "torch_trace_"]).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    for expected in [
        "Culprit rank 1;",
        "SIZE_OR_SYNTAX_MISMATCH",
        &format!("tests/faults/dumps.rs:{MISMATCH_LINE}"),
    ] {
        assert!(text.contains(expected), "{expected}: {text}");
    }
}

#[test]
fn a_dump_on_request_stays_in_its_folder_whatever_the_groups_name() {
    let folder = tempfile::tempdir().unwrap();
    let builder = ProcessGroup::builder(Device::host());
    let group = builder.clone().name("../a \"b\"").dump_dir(folder.path()).build().unwrap();
    let path = group.save_dump().unwrap();
    assert_eq!(path.parent(), Some(&*folder.path().canonicalize().unwrap()));
    assert_eq!(
        GroupDump::from_json(&std::fs::read_to_string(&path).unwrap()).unwrap().group,
        "../a \"b\""
    );

    assert_error(builder.clone().dump_dir(path).build(), InvalidConfig, "RANKWISE_DUMP_DIR");
    assert_error(builder.build().unwrap().save_dump(), InvalidConfig, "nowhere to go");
}

#[test]
fn a_kill_that_fails_many_groups_has_each_dump_written_once() {
    shm(2).losing(&[1]).run(|| {
        let folder = job_file("dumps");
        let group = builder().dump_dir(&folder).build().unwrap();
        let children = Vec::from_iter((0..30).map(|_| group.subgroup(&[0, 1]).unwrap()));
        if rank() == 1 {
            wait_for_flag("watching", [0]);
            mark_fault_and_raise(Signal::KILL);
        }
        let watch = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
        // The kernel merges equal events that follow each other, so the drafts are watched too.
        let events = inotify::WatchFlags::MOVED_TO | inotify::WatchFlags::CREATE;
        inotify::add_watch(&watch, &folder, events).unwrap();
        set_flag("watching");
        assert_blames(group.barrier(), PeerLost, &[1], &[]);
        drop((children, group));

        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&watch, &mut buffer);
        let mut writes = BTreeMap::new();
        while let Ok(event) = reader.next() {
            if event.events().contains(inotify::ReadFlags::MOVED_TO) {
                *writes.entry(event.file_name().unwrap().to_owned()).or_insert(0) += 1;
            }
        }
        assert!(writes.len() == 32 && writes.values().all(|&count| count == 1), "{writes:?}");
    });
}

#[test]
fn the_error_comes_before_the_dump_and_an_exit_waits_for_that() {
    // The dump waits a second for this backend's part.
    let folders = faulty(1, "dump-blocks").losing(&[0]).run(|| {
        let group = builder().dump_dir(job_file("dumps")).build().unwrap();
        group.abort("on purpose");
        group.check().unwrap_err();
        if !job_file("dumps/rank-0.world.json").exists() {
            std::fs::write(job_file("the error came first"), "").unwrap();
        }
        std::process::exit(0);
    });
    for folder in folders {
        assert!(folder.path().join("the error came first").exists());
        assert!(folder.path().join("dumps/rank-0.world.json").exists());
    }
}

#[test]
fn a_rank_that_exits_with_an_error_of_its_own_writes_its_dump() {
    let folders = shm(3).losing(&[0, 1, 2]).run(|| {
        let group = builder().dump_dir(job_file("dumps")).build().unwrap();
        group.with_label("last").barrier().unwrap();
        // Rank 0 succeeds, rank 1 returns an error from `main`, and rank 2 exits with its group open.
        if rank() < 2 {
            drop(group);
        }
        std::process::exit(rank() as i32);
    });
    for folder in folders {
        let read = |rank| {
            std::fs::read_to_string(folder.path().join(format!("dumps/rank-{rank}.world.json")))
        };
        assert!(read(0).is_err());
        for rank in [1, 2] {
            let dump = GroupDump::from_json(&read(rank).unwrap()).unwrap();
            assert_eq!(dump.operations[0].label.as_deref(), Some("last"));
        }
    }
}
