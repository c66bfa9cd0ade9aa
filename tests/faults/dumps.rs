//! What a failure leaves on disk.

use std::path::PathBuf;
use std::process::Command;

use rankwise::ErrorKind::{InvalidArgument, InvalidConfig, Mismatch, Unsupported};
use rankwise::{Device, GroupDump, ProcessGroup, ReduceOp};
use rankwise_tests::assert_error;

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
