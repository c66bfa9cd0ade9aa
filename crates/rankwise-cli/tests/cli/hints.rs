//! `--hint` and `RANKWISE_HINTS`. The faulty backend logs the hints that it is given.

use rankwise_tests::plugin;

use crate::{PROGRAM, RunOutput, rankwise_with};

fn with_variable(hints: &str, flags: &str, rest: &[&str]) -> RunOutput {
    let faulty = plugin("faulty");
    let variables =
        [("RANKWISE_HINTS", hints), ("RANKWISE_LOG", "info"), ("RANKWISE_BACKEND", &faulty)];
    rankwise_with(&variables.map(|(name, text)| (name, text.as_ref())), flags, rest)
}

#[track_caller]
fn assert_each_group_got(output: &RunOutput, colour: &str) {
    assert_eq!(output.code, Some(0), "{}", output.stderr);
    let groups = output.stderr.matches("hints=").count();
    let expected = format!("hints=[(\"colour\", {colour:?})]");
    assert!(groups > 0 && output.stderr.matches(&expected).count() == groups, "{}", output.stderr);
}

#[test]
fn a_flag_overrides_the_variable_and_its_value_stays_text() {
    for command in ["bench barrier --ranks 2", "check all_reduce/started --ranks 2"] {
        assert_each_group_got(&with_variable("colour=red, colour = 007", command, &[]), "007");
        let flags = ["--hint", "colour=blue", "--hint", r"Faulty:colour=a,b=c\"];
        assert_each_group_got(&with_variable("colour=red", command, &flags), r"a,b=c\");
    }
    let rank = [r"colour=a,b=c\", PROGRAM, "bench", "barrier"];
    assert_each_group_got(&with_variable("colour=red", "run -n 2 --hint", &rank), r"a,b=c\");
    let rank = ["shm:other=1", PROGRAM, "bench", "barrier"];
    assert_each_group_got(&with_variable("colour=red", "run -n 2 --hint", &rank), "red");
}

#[test]
fn a_group_on_another_backend_refuses_a_hint_unless_that_names_its_backend() {
    let on_shm = |hints| with_variable(hints, "bench barrier --ranks 2 --backend shm", &[]);
    let refused = on_shm("colour=red");
    assert_eq!(refused.code, Some(2));
    assert_eq!(refused.stderr.matches("RANKWISE_HINTS").count(), 1, "{}", refused.stderr);
    assert!(refused.stderr.contains("write BACKEND:colour=red"), "{}", refused.stderr);

    let mistyped = on_shm("shmm:colour=red");
    assert_eq!(mistyped.code, Some(0));
    assert!(mistyped.stderr.contains("no backend named \"shmm\""), "{}", mistyped.stderr);

    let for_shm = with_variable("shm:colour=red", "bench barrier", &[]);
    assert_eq!(for_shm.code, Some(0));
    assert!(for_shm.stderr.contains("hints=[]") && !for_shm.stderr.contains("RANKWISE_HINTS"));
}

#[test]
fn a_hint_for_a_backend_reaches_it_under_layers() {
    let backend = format!("{0}:{0}:{1}", plugin("log"), plugin("faulty"));
    let output = with_variable("faulty:colour=red", "bench barrier --backend", &[&backend]);
    assert_each_group_got(&output, "red");
}

#[test]
fn doctor_reports_only_hints_that_no_backend_takes() {
    let problems =
        |hints| with_variable(hints, "doctor --json", &[]).json()[0]["environment"].take();
    assert_eq!(
        problems("colour=red,faulty:colour=red,shm:colour=red"),
        serde_json::json!(["RANKWISE_HINTS has shm:colour=red, which no backend above takes"])
    );
    assert!(problems("colour")[0].as_str().unwrap().contains("RANKWISE_HINTS: \"colour\" is not"));
}
