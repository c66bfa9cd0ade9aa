//! What crosses the plugin boundary: errors, panics, logs, hints, and calls past a stuck one.

use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use rankwise::ErrorKind::{self, Aborted, Backend, Mismatch, Timeout};
use rankwise::{AnyBackend, Device, MemoryStore, ProcessGroup, Result, Shm};
use rankwise_backend::Plugin;
use rankwise_tests::{Ranks, assert_error, plugin, threads};

fn faulty(bug: &str) -> Result<Plugin> {
    Plugin::load(plugin("faulty").as_ref(), Some(bug.as_ref()))
}

#[test]
fn an_error_keeps_its_kind_text_ranks_and_code() {
    threads(faulty("fails").unwrap(), 2, |group| {
        let reversed = group.subgroup(&[1, 0]).unwrap();
        let error = assert_error(reversed.barrier(), ErrorKind::Device, "as\0asked");
        assert_eq!(error.ranks(), [0]);
        assert_eq!(error.vendor_code(), Some(-77));
    });
}

#[test]
fn a_panic_is_an_error_even_if_the_abort_panics_too() {
    assert_error(faulty("open-panics"), Backend, "panicked: as asked");
    threads(faulty("panics").unwrap(), 1, |group| {
        assert_error(group.barrier(), Backend, "panicked: as asked");
    });
}

#[test]
fn a_deadline_reaches_the_plugin() {
    let finished = Arc::new(Barrier::new(2));
    threads(faulty("").unwrap(), 2, move |group| {
        let with_short_timeout = group.with_timeout(Duration::from_millis(50));
        let result = (group.rank() == 0).then(|| with_short_timeout.barrier());
        finished.wait();
        if let Some(result) = result {
            let error = assert_error(result, Timeout, "50ms");
            assert_eq!(error.ranks(), [1]);
        }
    });
}

#[test]
fn dump_and_abort_get_through_while_launch_is_stuck() {
    let finished = Arc::new(Barrier::new(2));
    threads(faulty("ignores-deadline").unwrap(), 2, move |group| {
        if group.rank() == 0 {
            let stuck = group.start().barrier().unwrap();
            while group.dump().operations.is_empty() {
                std::thread::yield_now();
            }
            assert_eq!(
                group.dump().backend_state.unwrap()["origin"],
                "created \"world\" of [0, 1]"
            );
            group.abort("on purpose");
            assert_error(stuck.wait(), Aborted, "aborted");
        }
        finished.wait();
    });
}

#[test]
fn the_plugins_own_split_is_used() {
    threads(faulty("").unwrap(), 3, |group| {
        let child =
            group.split((group.rank() != 1).then_some(0), group.size() - group.rank()).unwrap();
        let origin = child.map(|child| child.dump().backend_state.unwrap()["origin"].clone());
        assert_eq!(origin.as_deref(), (group.rank() != 1).then_some("split to [2, 0]"));
    });
}

#[test]
fn the_plugins_own_shrink_is_used_while_the_parent_is_healthy() {
    threads(faulty("").unwrap(), 3, |group| {
        if group.rank() != 1 {
            let rest = group.shrink().unwrap();
            assert_eq!(rest.dump().backend_state.unwrap()["origin"], "shrunk to [0, 2]");
        }
    });
}

#[test]
fn hints_reach_the_plugin_and_its_logs_reach_the_subscriber() {
    struct Capture;
    static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    impl std::io::Write for Capture {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            LOG.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    // The test needs a process of its own, because it installs a global subscriber.
    Ranks::processes(&[1]).run(|| {
        let builder = ProcessGroup::builder(Device::host()).hint("colour", "red");
        builder.clone().name("unheard").build_with(faulty("").unwrap()).unwrap();
        tracing_subscriber::fmt().with_writer(|| Capture).init();
        builder.build_with(faulty("").unwrap()).unwrap();
        let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
        let expected = r#"INFO rankwise::plugin: created "world" of [0] hints=[("colour", "red")] source="rankwise_faulty""#;
        assert!(log.contains(expected) && !log.contains("unheard"), "{log}");
    });
}

#[test]
fn ranks_with_different_backends_say_who_loaded_what() {
    let store = Arc::new(MemoryStore::new());
    let ranks = [(0, AnyBackend::new(Shm::default())), (1, AnyBackend::new(faulty("").unwrap()))]
        .map(|(rank, backend)| {
            let builder = ProcessGroup::builder(Device::host()).rank(rank, 2, store.clone());
            std::thread::spawn(|| builder.build_with(backend))
        });
    for rank in ranks {
        let error = assert_error(rank.join().unwrap(), Mismatch, "rank 0 has 2 ranks on shm");
        let expected = format!("rank 1 has 2 ranks on faulty 1 from {}", plugin("faulty"));
        assert!(error.message().contains(&expected), "{error}");
    }
}
