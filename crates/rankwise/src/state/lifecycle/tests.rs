use rankwise_backend::ErrorKind;

use super::*;

fn error(text: &str) -> Error {
    Error::new(ErrorKind::Backend, text)
}

fn first(text: &str) -> FirstError {
    FirstError { error: error(text), origin: ErrorOrigin::Symptom, unix_ns: 0 }
}

/// Applies the transition with this name.
fn apply(lifecycle: &mut Lifecycle, transition: &str) -> Effects {
    match transition {
        "connected" => return lifecycle.connected(),
        "set_error" => return lifecycle.set_error(first("symptom")),
        "set_root_cause" => return lifecycle.set_root_cause(&error("cause")),
        "cancel_if_on_standby" => return lifecycle.cancel_if_on_standby(Some(error("cancelled"))),
        "begin_destroy" => lifecycle.begin_destroy(None),
        "finish_destroy" => lifecycle.finish_destroy(),
        "finish_dumps" => lifecycle.finish_dumps(),
        "abort_returned" => lifecycle.abort_returned(),
        "leave_standby" => return lifecycle.leave_standby(),
        "allow_abort" => return lifecycle.allow_abort(),
        "release" => lifecycle.release(),
        _ => unreachable!("{transition}"),
    }
    Effects::default()
}

fn after(transitions: &[&str]) -> Lifecycle {
    let mut lifecycle = Lifecycle::new();
    for transition in transitions {
        let _ = apply(&mut lifecycle, transition);
    }
    lifecycle
}

fn phase_name(lifecycle: &Lifecycle) -> String {
    format!("{:?}", lifecycle.phase).chars().take_while(char::is_ascii_alphabetic).collect()
}

const TRANSITIONS: [&str; 11] = [
    "connected",
    "begin_destroy",
    "finish_destroy",
    "set_error",
    "set_root_cause",
    "finish_dumps",
    "allow_abort",
    "abort_returned",
    "leave_standby",
    "cancel_if_on_standby",
    "release",
];

#[test]
fn each_transition_from_each_state_leads_where_the_diagram_says() {
    let paths_to_each_state: [&[&str]; 7] = [
        &[],
        &["connected"],
        &["connected", "begin_destroy"],
        &["connected", "begin_destroy", "finish_destroy"],
        &["connected", "set_error"],
        &["connected", "set_error", "set_root_cause"],
        &["connected", "set_error", "set_root_cause", "finish_dumps"],
    ];
    let mut arrows = Vec::new();
    for path in paths_to_each_state {
        for transition in TRANSITIONS {
            let mut lifecycle = after(path);
            let from = phase_name(&lifecycle);
            let _ = apply(&mut lifecycle, transition);
            let to = phase_name(&lifecycle);
            if from != to {
                arrows.push(format!("{from} {transition} {to}"));
            }
        }
    }
    let diagram = [
        "Connecting connected Active",
        "Connecting set_error Failed",
        "Active begin_destroy Destroying",
        "Active set_error Failed",
        "Destroying finish_destroy Destroyed",
        "Destroying set_error Failed",
        "Failed set_root_cause Diagnosed",
        "Diagnosed finish_dumps Dumped",
    ];
    assert_eq!(arrows, diagram);
}

#[test]
fn in_any_order_a_failed_backend_is_aborted_once_and_a_root_cause_is_logged_once() {
    const LENGTH: u32 = 5;
    let count = TRANSITIONS.len();
    for start in [Lifecycle::new(), Lifecycle::new().with_held_abort(), Lifecycle::on_standby()] {
        for number in 0..count.pow(LENGTH) {
            let path: Vec<_> =
                (0..LENGTH).map(|step| TRANSITIONS[number / count.pow(step) % count]).collect();
            let mut lifecycle = start.clone();
            let effects: Vec<_> = path.iter().map(|step| apply(&mut lifecycle, step)).collect();

            let aborts = effects.iter().filter(|effects| effects.start_abort).count();
            let was_cancelled = lifecycle.is_destroyed() && lifecycle.left_after().is_some();
            let has_ended_early = lifecycle.failure().is_some() || was_cancelled;
            let must_abort = has_ended_early && path.contains(&"connected");
            let held = usize::from(lifecycle.is_abort_held());
            assert_eq!(aborts + held, usize::from(must_abort), "{path:?}");

            let dumps = effects.iter().filter(|effects| effects.log_and_dump.is_some()).count();
            let was_diagnosed = lifecycle.root_cause() == Some(&error("cause"));
            // A root cause that came on standby is not logged.
            assert!(dumps <= usize::from(was_diagnosed), "{path:?}");
            assert!(dumps == usize::from(was_diagnosed) || start.is_on_standby(), "{path:?}");
        }
    }
}

#[test]
fn the_first_error_and_the_first_root_cause_stand() {
    let mut lifecycle = after(&["connected"]);
    let effects = lifecycle.set_error(first("first"));
    let expected =
        Effects { void_results: true, wake_monitor: true, start_abort: true, log_and_dump: None };
    assert_eq!(effects, expected);
    assert_eq!(lifecycle.set_error(first("second")), Effects::default());
    assert_eq!(lifecycle.failure(), Some(&error("first")));

    assert_eq!(lifecycle.set_root_cause(&error("cause")).log_and_dump, Some(error("cause")));
    assert_eq!(lifecycle.set_root_cause(&error("another cause")), Effects::default());
    assert_eq!(lifecycle.failure(), Some(&error("cause")));
    assert_eq!(lifecycle.first_error(), Some(&first("first")));
}

#[test]
fn an_error_while_connecting_aborts_the_backend_when_it_has_connected() {
    let mut lifecycle = Lifecycle::new();
    assert!(!lifecycle.set_error(first("early")).start_abort);
    assert!(lifecycle.connected().start_abort);
    assert!(lifecycle.is_aborting() && lifecycle.needs_diagnosis());
    lifecycle.abort_returned();
    assert!(!lifecycle.is_aborting());
}

#[test]
fn a_held_abort_starts_only_when_it_is_allowed() {
    let mut lifecycle = after(&["connected", "release"]).with_held_abort();
    for transition in ["set_error", "set_root_cause", "finish_dumps"] {
        assert!(!apply(&mut lifecycle, transition).start_abort);
    }
    assert!(!lifecycle.can_be_forgotten());
    assert!(lifecycle.allow_abort().start_abort && lifecycle.can_be_forgotten());
}

#[test]
fn an_error_on_standby_is_diagnosed_only_once_the_link_is_used() {
    let mut lifecycle = Lifecycle::on_standby();
    let effects = lifecycle.set_error(first("unused"));
    assert_eq!(effects, Effects { void_results: true, ..Effects::default() });
    assert!(lifecycle.has_ended() && !lifecycle.is_handling_failure());
    assert!(lifecycle.leave_standby().wake_monitor && lifecycle.needs_diagnosis());
}

#[test]
fn a_root_cause_on_standby_is_neither_logged_nor_dumped() {
    let mut lifecycle = Lifecycle::on_standby();
    let _ = lifecycle.set_error(first("unused"));
    assert_eq!(lifecycle.set_root_cause(&error("cause")), Effects::default());
    assert_eq!(phase_name(&lifecycle), "Dumped");
    assert_eq!(lifecycle.leave_standby(), Effects::default());
}

#[test]
fn an_error_after_standby_is_diagnosed() {
    let mut lifecycle = Lifecycle::on_standby();
    assert_eq!(lifecycle.leave_standby(), Effects::default());
    assert!(lifecycle.set_error(first("used")).wake_monitor);
    assert_eq!(phase_name(&lifecycle), "Failed");
}

#[test]
fn cancelling_on_standby_is_a_clean_end_that_aborts_the_backend() {
    let mut lifecycle = Lifecycle::on_standby();
    assert_eq!(lifecycle.cancel_if_on_standby(None), Effects::default());
    assert!(lifecycle.is_destroyed() && lifecycle.failure().is_none());
    assert!(lifecycle.connected().start_abort);

    let mut lifecycle = Lifecycle::on_standby();
    let _ = lifecycle.connected();
    assert!(lifecycle.cancel_if_on_standby(None).start_abort && lifecycle.is_destroyed());
}

#[test]
fn a_failure_during_destroy_keeps_the_reason_for_leaving() {
    let mut lifecycle = after(&["connected"]);
    lifecycle.begin_destroy(Some(error("another group failed")));
    let _ = lifecycle.set_error(first("late"));
    lifecycle.finish_destroy();
    assert!(!lifecycle.is_destroyed() && lifecycle.has_made_last_call());
    assert_eq!(lifecycle.left_after(), Some(&error("another group failed")));
}

#[test]
fn a_released_group_is_forgotten_only_when_its_failure_is_explained() {
    assert!(!after(&["connected"]).can_be_forgotten());
    assert!(after(&["connected", "release"]).can_be_forgotten());
    assert!(!after(&["connected", "set_error", "release"]).can_be_forgotten());
    assert!(!after(&["connected", "set_error", "release", "set_root_cause"]).can_be_forgotten());
    assert!(after(&["set_error", "release", "set_root_cause", "finish_dumps"]).can_be_forgotten());
}
