//! What a running case uses: its groups, its device, and a barrier that bypasses the backend.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rankwise::{AnyBackend, Builder, DType, Device, DeviceBuffer, Element, ProcessGroup, Store};

use crate::failure::{CaseResult, ensure};
use crate::timeouts::{GROUP_TIMEOUT_MARGIN, STORE_BARRIER_POLL_INTERVAL};
use crate::workload::{Form, Operation, Workload};

/// The part of a rank's state that is the same for all cases.
#[derive(Debug)]
pub struct RankInfo {
    pub backend: AnyBackend,
    pub device: Device,
    pub store: Arc<dyn Store>,
    pub rank: usize,
    pub size: usize,
    pub tolerance: f64,
    pub hints: Vec<(String, String)>,
}

impl RankInfo {
    /// Enters the store barrier called `name`, without waiting. Returns the key to wait for, which the
    /// last rank to enter sets.
    pub fn enter_barrier(&self, name: &str) -> rankwise::Result<String> {
        let release_key = format!("{name}/all");
        let arrived = self.store.add(name, 1)?;
        if arrived == self.size as i64 {
            self.store.set(&release_key, b"1")?;
        }
        Ok(release_key)
    }
}

/// One rank's state for one case. The case's thread and the runner share it.
#[derive(Debug)]
pub struct Context {
    pub info: Arc<RankInfo>,
    /// A name that is unique to this run of the case. It prefixes the case's keys and groups.
    pub name: String,
    /// How long the case may take.
    pub timeout: Duration,
    /// Creating a group can take seconds, so cases hand this one on for as long as they pass.
    shared_group: Mutex<Option<ProcessGroup>>,
    /// The groups that end with this case, in the order of their creation.
    own_groups: Mutex<Vec<ProcessGroup>>,
    next_name_id: AtomicUsize,
    is_cancelled: AtomicBool,
}

impl Context {
    pub fn new(
        info: Arc<RankInfo>,
        name: String,
        timeout: Duration,
        shared_group: Option<ProcessGroup>,
    ) -> Self {
        Self {
            info,
            name,
            timeout,
            shared_group: Mutex::new(shared_group),
            own_groups: Mutex::new(Vec::new()),
            next_name_id: AtomicUsize::new(0),
            is_cancelled: AtomicBool::new(false),
        }
    }

    /// All ranks ask for names in the same order, so they get the same ones.
    fn unique_name(&self) -> String {
        format!("{}/{}", self.name, self.next_name_id.fetch_add(1, Ordering::Relaxed))
    }

    fn builder(&self, name: String, store: Arc<dyn Store>) -> Builder {
        let RankInfo { device, rank, size, hints, .. } = &*self.info;
        let mut builder = ProcessGroup::builder(device.clone()).rank(*rank, *size, store);
        for (key, value) in hints {
            builder = builder.hint(key, value);
        }
        builder.name(name).timeout(self.timeout.saturating_add(GROUP_TIMEOUT_MARGIN))
    }

    fn build_group(&self, name: String) -> CaseResult<ProcessGroup> {
        let builder = self.builder(name, Arc::clone(&self.info.store));
        Ok(builder.build_with(self.info.backend.clone())?)
    }

    /// A group of all ranks, which earlier cases may have used and later ones will.
    pub fn group(&self) -> CaseResult<ProcessGroup> {
        if let Some(group) = &*self.shared_group.lock() {
            return Ok(group.clone());
        }
        // The lock is not held here, because building can hang and `cancel` needs the lock.
        let group = self.build_group(format!("{} onwards", self.name))?;
        *self.shared_group.lock() = Some(group.clone());
        Ok(group)
    }

    /// Takes the group that [`group`](Self::group) returned, for the next case.
    pub fn take_shared_group(&self) -> Option<ProcessGroup> {
        self.shared_group.lock().take()
    }

    /// A new group of all ranks, which the case may abort or destroy.
    pub fn fresh_group(&self) -> CaseResult<ProcessGroup> {
        let group = self.build_group(self.unique_name())?;
        self.track(group.clone());
        Ok(group)
    }

    /// Like [`fresh_group`](Self::fresh_group), for a case that wraps the backend or the store to test
    /// how a launch fails. Strict mode is off, since with it a call would fail before its launch.
    pub fn fresh_group_on(
        &self,
        backend: AnyBackend,
        store: Arc<dyn Store>,
    ) -> CaseResult<ProcessGroup> {
        let group = self.builder(self.unique_name(), store).strict(false).build_with(backend)?;
        self.track(group.clone());
        Ok(group)
    }

    /// Arranges for `group` to be destroyed if the case passes, and aborted if it fails.
    pub fn track(&self, group: ProcessGroup) {
        self.own_groups.lock().push(group);
    }

    /// Destroys those of the case's own groups that are still usable, newest first on every rank.
    pub fn destroy_own_groups(&self) -> CaseResult {
        let groups = self.own_groups.lock().clone();
        for group in groups.iter().rev() {
            if group.check().is_ok() {
                group.destroy()?;
            }
        }
        Ok(())
    }

    /// Unblocks the case's thread after a failure. This can hang if the backend's `abort` is broken.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        let mut groups = self.own_groups.lock().clone();
        if let Some(shared) = &*self.shared_group.lock() {
            groups.push(shared.clone());
        }
        for group in &groups {
            group.abort("the case failed");
        }
    }

    /// A barrier that goes through the store, and so works whatever state the backend is in.
    pub fn store_barrier(&self) -> CaseResult {
        let release_key = self.info.enter_barrier(&self.unique_name())?;
        while self.info.store.wait(&release_key, STORE_BARRIER_POLL_INTERVAL)?.is_none() {
            self.check_not_cancelled()?;
        }
        Ok(())
    }

    /// Fails once the case has been decided without this thread.
    pub fn check_not_cancelled(&self) -> CaseResult {
        ensure!(!self.is_cancelled.load(Ordering::Relaxed), "another rank failed");
        Ok(())
    }

    /// Like [`Workload::new`], with the suite's tolerance.
    pub fn workload(
        &self,
        operation: Operation,
        form: Form,
        dtype: DType,
        count: usize,
    ) -> Workload {
        Workload { tolerance: self.info.tolerance, ..Workload::new(operation, form, dtype, count) }
    }

    /// Copies `values` into a new buffer on this rank's device.
    pub fn upload<T: Element>(&self, values: &[T]) -> CaseResult<DeviceBuffer> {
        Ok(DeviceBuffer::from_slice(&self.info.device, values)?)
    }
}
