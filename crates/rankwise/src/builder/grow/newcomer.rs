//! A newcomer's side: `join`.

use std::sync::Arc;

use rankwise_backend::{CommBackend, Deadline, Error, ErrorKind, Result};
use rankwise_store::Store;

use super::attempt::{Participant, Plan};
use super::waiting_list::{Announcement, WaitingList};
use crate::builder::backend_choice::placement;
use crate::builder::generation::Generation;
use crate::config::Settings;
use crate::config::timeouts::NEWCOMER_POLL_PERIOD;
use crate::engine::{BackendRequest, Interrupt};
use crate::job::StoreIdentity;
use crate::memory::Device;
use crate::record::SetupWaitGuard;
use crate::rendezvous::Setup;
use crate::util::hash;
use crate::util::process::Process;

/// A process that wants to join a running job.
pub(in crate::builder) struct Newcomer<'a> {
    /// The name that the job's builders were given.
    pub name: &'a str,
    pub wanted_rank: usize,
    pub store: Arc<dyn Store>,
    pub store_identity: StoreIdentity,
    pub device: &'a Device,
    pub request: &'a BackendRequest,
    pub settings: &'a Settings,
    pub interrupt: Interrupt<'a>,
}

impl Newcomer<'_> {
    /// Waits until a group admits this process.
    pub fn join(&self) -> Result<Generation> {
        let backend = self.request.backend.info();
        let announcement = Announcement {
            id: hash::nonce(),
            process: Process::current(),
            wanted_rank: self.wanted_rank,
            setup: Setup::new(
                self.wanted_rank,
                1,
                &backend,
                self.settings.heartbeat_timeout,
                placement(self.request),
            ),
        };
        let device = self.device.id();
        let list = WaitingList::new(&*self.store, self.name, &device);
        self.wait_and_attempt(&list, &announcement)
            .map_err(|error| error.context(format_args!("cannot join group {:?}", self.name)))
    }

    fn wait_and_attempt(
        &self,
        list: &WaitingList<'_>,
        announcement: &Announcement,
    ) -> Result<Generation> {
        let timeout = Some(self.settings.timeout);
        let deadline = Deadline::new(timeout);
        let waiting = SetupWaitGuard::default();
        let call_text = format!("the join of group {:?}, whose members must call grow,", self.name);
        waiting.wait.begin(self.wanted_rank, call_text, timeout);
        let participant = Participant {
            store: &self.store,
            watched_store: &*self.store,
            store_identity: self.store_identity,
            device: self.device,
            request: self.request,
            settings: self.settings,
            timeout,
            wait: &waiting.wait,
            interrupt: self.interrupt,
        };
        loop {
            let plan = self.wait_for_plan(list, announcement, &deadline);
            let removed = list.remove(announcement.id).and(list.delete_reply(announcement.id));
            let plan = plan?;
            removed?;
            let Some(rank) = plan.rank_of(announcement.id) else {
                return Err(Error::new(
                    ErrorKind::Store,
                    "the store holds a reply for another process",
                ));
            };
            match participant.attempt(&plan, rank) {
                Err(error) if is_worth_retrying(&error, &plan, rank) => {
                    tracing::info!("waiting for another attempt after this: {error}");
                }
                result => return result,
            }
        }
    }

    fn wait_for_plan(
        &self,
        list: &WaitingList<'_>,
        announcement: &Announcement,
        deadline: &Deadline<'_>,
    ) -> Result<Plan> {
        loop {
            (self.interrupt)()?;
            deadline.check().map_err(|timeout| self.explain_timeout(&timeout))?;
            // A leader may have taken the list, and died before it could reply.
            list.add(announcement)?;
            let period = NEWCOMER_POLL_PERIOD.min(self.settings.timeout);
            if let Some(reply) = list.wait_for_reply(announcement.id, period)? {
                return reply.map_err(|refusal| refusal.to_error());
            }
        }
    }

    fn explain_timeout(&self, timeout: &Error) -> Error {
        let message = format!(
            "{} waiting to be admitted; the job must use this store, that name and {} memory, and its \
             members must call grow",
            timeout.message(),
            self.device.id().kind()
        );
        Error::new(ErrorKind::Timeout, message)
    }
}

/// Whether another attempt may succeed for `rank`: a rank was gone or late, or other newcomers were at fault.
fn is_worth_retrying(error: &Error, plan: &Plan, rank: usize) -> bool {
    if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted | ErrorKind::Timeout) {
        return true;
    }
    let at_fault = plan.newcomers_at_fault(error);
    !at_fault.is_empty() && !at_fault.contains(&plan.ranks[rank])
}
