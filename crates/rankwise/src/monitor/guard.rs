//! Starts a job's monitor, and keeps it running for as long as the rank has groups.

use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_backend::Result;

use super::exit::dump_if_exit_fails;
use super::run_loop;
use super::silence::Silence;
use super::stop::{StoreWatchdog, stop};
use crate::job::JobState;
use crate::state::GroupRegistry;
use crate::util::poller::WATCHDOG;
use crate::util::thread;

/// Every group and link of a job shares this until it is destroyed or dropped. Dropping it makes the
/// rank leave the job, and waits a bounded time for the monitor to tell the other ranks.
pub(crate) struct MonitorGuard {
    job: Arc<JobState>,
}

impl MonitorGuard {
    pub fn start(registry: &Arc<GroupRegistry>) -> Result<Self> {
        let job = Arc::clone(&registry.job);
        if job.settings.dump_dir.is_some() {
            dump_if_exit_fails();
        }
        if job.info.pytorch.is_some() {
            // PyTorch's ranks run no monitor, so there is nobody to talk to.
            stop(registry, None);
            return Ok(Self { job });
        }
        let store_silence = Arc::new(Mutex::new(Silence::new(&job.settings)));
        WATCHDOG.add(Box::new(StoreWatchdog::new(registry, &store_silence)))?;
        let own_registry = Arc::clone(registry);
        thread::spawn("monitor", move || run_loop::run(&own_registry, store_silence))?;
        registry.publish();
        Ok(Self { job })
    }
}

impl Drop for MonitorGuard {
    fn drop(&mut self) {
        self.job.start_leaving();
        self.job.wait_until_left();
    }
}
