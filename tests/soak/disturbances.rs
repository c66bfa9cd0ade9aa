//! What happens to healthy jobs: forks, stops, blocked output and broken connections.

use std::io::Write;
use std::net::Shutdown;
use std::sync::Mutex;
use std::time::Duration;

use rankwise::{ErrorKind, ProcessGroup, ReduceOp, Result};
use rankwise_tests::{assert_error, fork, stop_job_for, store_connections};
use tracing_subscriber::filter::LevelFilter;

use crate::plan::Disturbance;

pub fn before_joining(disturbance: Disturbance) {
    if let Disturbance::BrokenConnections(delay) = disturbance {
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_micros(delay));
            break_connections();
        });
    }
}

/// A stop or blocked output lasts for `duration`.
pub fn before_step(
    disturbance: Disturbance,
    world: &ProcessGroup,
    duration: Duration,
) -> Result<()> {
    match disturbance {
        Disturbance::None | Disturbance::BrokenConnections(_) => {}
        Disturbance::Fork => {
            let take_part = || {
                let result = world.all_reduce(&mut [100], ReduceOp::Sum);
                assert_error(result, ErrorKind::InvalidArgument, "forked from");
            };
            fork(take_part).assert_succeeds();
        }
        Disturbance::Stop => stop_job_for(world.size(), duration),
        Disturbance::BlockedOutput => {
            log_to_a_full_pipe();
            // The monitor logs this failure's root cause.
            world.subgroup(&[world.rank()])?.abort("on purpose");
            std::thread::sleep(duration);
        }
    }
    Ok(())
}

fn log_to_a_full_pipe() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&reader).unwrap();
    writer.write_all(&vec![0; capacity]).unwrap();
    std::mem::forget(reader);
    tracing_subscriber::fmt()
        .with_max_level(LevelFilter::WARN)
        .with_writer(Mutex::new(writer))
        .init();
}

/// Shuts down all of this process's connections to the store.
fn break_connections() {
    // They are all listed first, so that the connections which replace them are not broken too.
    for connection in store_connections() {
        let _ = connection.shutdown(Shutdown::Both);
    }
}
