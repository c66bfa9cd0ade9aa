//! Ranks that disagree, leave, panic or never call.

use std::sync::{Arc, Barrier, RwLock};
use std::time::Duration;

use rankwise::ErrorKind::{Aborted, Mismatch, PeerLost, System, Timeout};
use rankwise::ReduceOp::{Max, Sum};
use rankwise::{Device, Error, MemoryStore, OperationState, ProcessGroup, Result, Shm, Store};
use rankwise_tests::{InterceptedStore, assert_error, threads, within_deadline};

type Group = ProcessGroup<Shm>;
type Call = fn(&Group) -> Result<()>;

#[test]
fn every_rank_of_a_mismatch_gets_an_error_and_no_data() {
    let odd_calls: [Call; 6] = [
        |group| group.all_reduce(&mut [1_i32; 4], Sum),
        |group| group.all_reduce(&mut [1.0_f32; 4], Max),
        |group| group.all_reduce(&mut vec![1.0_f32; 1 << 20], Sum),
        |group| group.all_reduce(&mut [0.0_f32; 0], Sum),
        |group| group.gather_uneven(&[1.0_f32; 4], &mut [0.0_f32; 0], &[], 0),
        Group::barrier,
    ];
    for odd_call in odd_calls {
        threads(Shm::default(), 3, move |group| {
            let mut data = [1.0_f32; 4];
            let result =
                if group.rank() == 1 { odd_call(&group) } else { group.all_reduce(&mut data, Sum) };
            let error = assert_error(result, Mismatch, "disagree");
            assert_eq!(error.ranks(), [1]);
            assert_eq!(data, [1.0; 4]);
            assert_eq!(group.barrier(), Err(error));
        });
    }
}

#[test]
fn roots_counts_and_transfers_must_match_too() {
    let calls: [Call; 4] = [
        |group| group.broadcast(&mut [0], group.rank()),
        |group| group.all_gather_uneven(&[0], &mut [0; 3], [&[1, 2], &[2, 1]][group.rank()]),
        |group| {
            group.all_to_all_uneven(&[0; 2], &[1, 1], &mut [0; 3], [&[1, 2], &[2, 1]][group.rank()])
        },
        |group| {
            if group.rank() == 0 { group.send(&[0_u32], 1) } else { group.recv(&mut [0_i32], 0) }
        },
    ];
    for call in calls {
        threads(Shm::default(), 2, move |group| {
            assert_error(call(&group), Mismatch, "disagree");
        });
    }
}

#[test]
fn a_timeout_names_the_call_and_the_missing_rank_by_its_global_rank() {
    let timed_out = Arc::new(Barrier::new(3));
    threads(Shm::default(), 3, move |group| {
        // Rank 2 is rank 0 of the pair. It keeps the pair open, and never calls.
        let pair = (group.rank() > 0).then(|| group.subgroup(&[2, 1]).unwrap());
        let mut result = None;
        if group.rank() == 1 {
            let with_short_timeout =
                pair.as_ref().unwrap().with_timeout(Duration::from_millis(50)).with_label("sync");
            result = Some(with_short_timeout.all_reduce(&mut [0_u8; 3], Sum));
        }
        timed_out.wait();
        if let Some(result) = result {
            let call = "all_reduce(sum) u8[3] \"sync\" at tests/host/failures.rs:";
            let error = assert_error(result, Timeout, call);
            assert_eq!(error.ranks(), [2]);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn a_handle_can_wait_longer_than_its_group() {
    threads(Shm::default(), 2, |group| {
        if group.rank() == 1 {
            std::thread::sleep(Duration::from_millis(800));
        }
        group.with_timeout(Duration::from_millis(1)).with_timeout(None).barrier().unwrap();
        group.with_timeout(Duration::MAX).barrier().unwrap();
    });
}

#[test]
fn a_rank_that_leaves_is_named_but_only_by_those_that_need_it() {
    threads(Shm::default(), 3, |group| match group.rank() {
        0 => drop(group),
        1 => {
            group.send(&[7], 2).unwrap();
            group.recv(&mut [0], 2).unwrap();
            let error = assert_error(group.recv(&mut [0], 0), PeerLost, "left");
            assert_eq!(error.ranks(), [0]);
        }
        _ => {
            std::thread::sleep(Duration::from_millis(100));
            group.recv(&mut [0], 1).unwrap();
            group.send(&[7], 1).unwrap();
        }
    });
}

#[test]
fn an_abort_reaches_the_other_ranks_and_the_dump() {
    threads(Shm::default(), 3, |group| {
        if group.rank() == 2 {
            group.abort("on purpose");
        }
        let error = assert_error(group.barrier(), Aborted, "aborted");
        let dump = group.dump();
        assert_eq!(error.ranks(), [2]);
        assert_eq!(dump.failure, Some(error.to_string()));
        assert!(dump.operations.iter().all(|call| call.state == OperationState::Failed));
    });
}

#[test]
fn a_dump_is_bounded_and_keeps_a_label_as_text() {
    let label = "\"}\n\\ é";
    let group = ProcessGroup::builder(Device::host()).build().unwrap().with_label(label);
    for _ in 0..1000 {
        group.barrier().unwrap();
    }
    let dump: serde_json::Value = serde_json::from_str(&group.dump().to_json()).unwrap();
    let operations = dump["operations"].as_array().unwrap();
    assert_eq!(operations.len(), 256);
    assert_eq!(operations[255]["sequence"], 1000);
    assert_eq!(operations[0]["label"], label);
    assert_eq!(dump["version"], 1);
}

#[test]
fn local_passes_on_the_first_error_or_panic() {
    let run = |fault: fn() -> Result<()>| {
        let body = move |group: ProcessGroup| {
            if group.rank() == 1 {
                return fault();
            }
            let error = assert_error(group.subgroup(&[0, 1, 2]), Aborted, "rank 1 failed: ");
            assert_eq!(error.ranks(), [1]);
            Err(error)
        };
        within_deadline(move || {
            std::panic::catch_unwind(|| rankwise::local(3, |_| Ok(Device::host()), body))
        })
    };
    assert_error(run(|| Err(Error::system("open the data", "gone"))).unwrap(), System, "gone");
    assert_eq!(run(|| panic!("on purpose")).unwrap_err().downcast_ref(), Some(&"on purpose"));
}

#[test]
fn local_reports_a_failure_unless_the_body_has_seen_it() {
    let run = |is_waited_for: bool| {
        within_deadline(move || {
            rankwise::local(
                2,
                |_| Ok(Device::host()),
                |group| {
                    let work = group.start().broadcast([0], group.rank())?;
                    if is_waited_for {
                        assert_error(work.wait(), Mismatch, "disagree");
                    }
                    Ok(())
                },
            )
        })
    };
    assert_error(run(false), Mismatch, "disagree");
    assert_eq!(run(true), Ok(vec![(); 2]));
}

#[test]
fn local_does_not_wait_for_a_rank_that_cannot_join() {
    let device = |rank| {
        if rank == 0 {
            Ok(Device::host())
        } else {
            Device::for_backend(&rankwise_sim_accelerator::Sim, 0)
        }
    };
    let result = within_deadline(move || rankwise::local(2, device, |_| Ok(())));
    assert_error(result, rankwise::ErrorKind::InvalidConfig, "no default backend");
}

#[test]
fn a_link_that_the_peer_never_makes_matters_only_once_it_is_used() {
    let timed_out = Arc::new(Barrier::new(3));
    threads(Shm::default(), 3, move |group| {
        if group.rank() == 0 {
            group.link(1).unwrap();
            let link = group.with_timeout(Duration::from_millis(50)).link(2).unwrap();
            let error = assert_error(link.recv(&mut [0]), Timeout, "never joined");
            assert_eq!(error.ranks(), [2]);
        }
        // If rank 2 were waiting in a collective for a late rank 1, the timeout would blame that one.
        timed_out.wait();
        group.barrier().unwrap();
        let destroyed = group.destroy().map_err(|error| error.ranks().to_vec());
        assert_eq!(destroyed, if group.rank() == 0 { Err(vec![2]) } else { Ok(()) });
    });
}

#[test]
fn a_rank_that_leaves_before_its_link_has_connected_is_named() {
    // Its link gets stuck before the rendezvous, or in the backend's set-up.
    for key_suffix in ["/round", "/backend/socket"] {
        within_deadline(move || {
            let store = Arc::new(MemoryStore::new());
            let gate = Arc::new(RwLock::new(()));
            let join = |rank, store: Arc<dyn Store>| {
                let builder = ProcessGroup::builder(Device::host()).rank(rank, 2, store);
                builder.timeout(Duration::from_secs(60)).build().unwrap()
            };
            // The link's request blocks, as if its thread were never scheduled.
            let stores_gate = Arc::clone(&gate);
            let blocking_store = InterceptedStore::with_hook(store.clone(), move |key| {
                if key.contains("/link ") && key.ends_with(key_suffix) {
                    drop(stores_gate.read());
                }
            });
            let _closed_gate = gate.write();
            let leaving_rank = std::thread::spawn(move || {
                let group = join(1, blocking_store);
                group.link(0).unwrap();
                group.barrier().unwrap();
            });
            let group = join(0, store);
            let link = group.link(1).unwrap();
            group.barrier().unwrap();
            leaving_rank.join().unwrap();
            let sent = link.send(&[1]).and_then(|()| link.synchronize());
            let error = assert_error(sent, PeerLost, "left");
            assert_eq!(error.ranks(), [1]);
        });
    }
}
