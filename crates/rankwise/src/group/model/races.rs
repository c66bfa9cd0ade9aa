//! The races. `Rank::finish` and the backend hold the assertions that all of them share.

use rankwise_backend::{Error, ErrorKind};

use super::backend::Peers;
use super::harness::{Rank, check, spawn_with, start_watchdog};

#[test]
fn a_launch_either_comes_before_a_destroy_or_is_refused() {
    check(|| {
        let (rank, group) = Rank::connected(Peers::Respond);
        let launches = [(); 2].map(|()| spawn_with(&group, |group| group.barrier()));
        let destroys = [(); 2].map(|()| spawn_with(&group, |group| group.destroy()));
        drop(group);

        let mut launched = 0;
        for launch in launches {
            match launch.join().unwrap() {
                Ok(()) => launched += 1,
                Err(error) => assert_eq!(error.kind(), ErrorKind::Destroyed),
            }
        }
        for destroy in destroys {
            assert_eq!(destroy.join().unwrap(), Ok(()));
        }
        assert_eq!(rank.finish().launches, launched);
    });
}

#[test]
fn an_abort_releases_a_stuck_launch_and_all_callers_get_one_error() {
    check(|| {
        let (rank, group) = Rank::connected(Peers::NeverRespond);
        let launches = [(); 2].map(|()| spawn_with(&group, |group| group.barrier()));
        let aborts =
            ["one", "two"].map(|reason| spawn_with(&group, move |group| group.abort(reason)));
        drop(group);

        for launch in launches {
            let error = launch.join().unwrap().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Aborted);
            assert_eq!(Some(&error), rank.state.lifecycle().root_cause());
        }
        for abort in aborts {
            abort.join().unwrap();
        }
        assert!(rank.finish().launches <= 1, "something was launched after the failure");
    });
}

#[test]
fn the_watchdog_releases_a_stuck_launch_and_the_destroy_behind_it() {
    check(|| {
        let (rank, group) = Rank::connected(Peers::NeverRespond);
        let backend = rank.backend.clone();
        let watchdog =
            start_watchdog(&group, move || backend.wait_until(|calls| calls.launches == 1));
        let launch = spawn_with(&group, |group| group.barrier());
        rank.backend.wait_until(|calls| calls.launches == 1);
        let destroy = spawn_with(&group, |group| group.destroy());
        drop(group);

        let error = launch.join().unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert_eq!(destroy.join().unwrap(), Err(error));
        watchdog.join().unwrap();
        assert_eq!(rank.finish().destroys, 0);
    });
}

#[test]
fn an_abort_while_connecting_is_not_lost() {
    check(|| {
        let (rank, group) = Rank::unconnected(Peers::Respond);
        let connect =
            spawn_with(&group, |group| group.handle.comm.create(None, &|| Ok(())).is_ok());
        group.abort("early");
        drop(group);
        assert!(connect.join().unwrap());
        assert_eq!(rank.finish().aborts, 1);
    });
}

#[test]
fn the_last_drop_frees_the_communicator_and_the_watchdog_never_does() {
    check(|| {
        let (rank, group) = Rank::connected(Peers::Respond);
        let watchdog = start_watchdog(&group, || ());
        drop(group);
        assert_eq!(rank.backend.calls().frees, 1);
        watchdog.join().unwrap();
        rank.finish();
    });
}

#[test]
fn launch_abort_destroy_drop_and_the_watchdog_all_at_once() {
    check(|| {
        let (rank, group) = Rank::connected(Peers::Respond);
        let watchdog = start_watchdog(&group, || ());
        let launch = spawn_with(&group, |group| group.barrier());
        let abort = spawn_with(&group, |group| group.abort("on purpose"));
        let destroy = spawn_with(&group, |group| group.destroy());
        drop(group);

        for result in [launch.join().unwrap(), destroy.join().unwrap()] {
            if let Err(error) = result
                && error.kind() != ErrorKind::Destroyed
            {
                assert_eq!(Some(&error), rank.state.lifecycle().root_cause());
            }
        }
        abort.join().unwrap();
        watchdog.join().unwrap();
        rank.finish();
    });
}

#[test]
fn a_failure_of_the_store_outranks_a_peers_abort_that_comes_before_the_group_is_told() {
    check(|| {
        let (rank, group) = Rank::connected(Peers::Respond);
        let store_failure = Error::new(ErrorKind::Store, "no answer");
        rank.state.job.mark_monitor_stopped(Some(store_failure.clone()));
        let seen_abort = spawn_with(&group, |group| {
            group.handle.comm.fail(&Error::new(ErrorKind::Aborted, "by a peer")).explain()
        });
        rank.state.set_root_cause(&store_failure);
        drop(group);

        assert_eq!(seen_abort.join().unwrap(), store_failure);
        rank.finish();
    });
}
