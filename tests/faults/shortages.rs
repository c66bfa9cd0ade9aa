//! A rank that runs out of descriptors says so, and blames no other rank.

use std::fs::File;
use std::net::Shutdown;
use std::sync::Arc;

use rankwise::ErrorKind::System;
use rankwise::{Device, Env, FileStore, ProcessGroup};
use rankwise_tests::{DEADLINE, assert_error, store_connections};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

const CAUSE: &str = "Too many open files";

/// The standard streams take the numbers below this limit.
const NO_DESCRIPTORS: u64 = 3;

/// Runs `body` while this process can open only descriptors with a number below `limit`.
fn with_descriptor_limit<T>(limit: u64, body: impl FnOnce() -> T) -> T {
    let usual = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..usual }).unwrap();
    let result = body();
    setrlimit(Resource::Nofile, usual).unwrap();
    result
}

/// Runs `body` with room for `spare` more descriptors. No other thread may have one open for a moment.
fn with_spare_descriptors<T>(spare: usize, body: impl FnOnce() -> T) -> T {
    with_descriptor_limit(64, || {
        let mut files = Vec::new();
        while let Ok(file) = File::open("/dev/null") {
            files.push(file);
        }
        files.truncate(files.len() - spare);
        body()
    })
}

#[test]
fn the_first_connection_to_the_store_fails_at_once() {
    shm(2).run(|| {
        let env = Env::read().unwrap();
        let result = with_descriptor_limit(NO_DESCRIPTORS, || env.store(2 * DEADLINE).map(drop));
        assert_error(result, System, CAUSE);
    });
}

#[test]
fn a_failed_reconnection_does_not_blame_the_stores_host() {
    shm(2).with_the_store_in_rank_zero().run(|| {
        let group = world();
        if rank() == 1 {
            let connections = store_connections();
            let result = with_descriptor_limit(NO_DESCRIPTORS, || {
                for connection in connections {
                    let _ = connection.shutdown(Shutdown::Both);
                }
                group.barrier()
            });
            assert_blames(result, System, &[1], &[CAUSE, "`ulimit -n`"]);
        }
        file_barrier("checked");
    });
}

fn build_on_shm_with_spare_descriptors(spare: usize) {
    shm(2).run(|| {
        // This store opens nothing later, so it is `shm` that meets the shortage.
        let store = Arc::new(FileStore::open(job_file("store")).unwrap());
        let build = || ProcessGroup::builder(Device::host()).rank(rank(), 2, store).build();
        let result = if rank() == 1 { with_spare_descriptors(spare, build) } else { build() };
        assert_error(result, System, &format!("cannot pass the shared segment: {CAUSE}"));
        file_barrier("checked");
    });
}

#[test]
fn shm_says_that_it_has_no_descriptor_for_its_socket() {
    build_on_shm_with_spare_descriptors(0);
}

#[test]
fn shm_says_that_it_has_no_descriptor_for_its_segment() {
    build_on_shm_with_spare_descriptors(1);
}
