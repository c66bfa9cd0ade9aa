//! The newcomers that wait for a job, and the replies that they get.
//!
//! The list is one key, so that `grow` needs one request to find it empty.

use std::time::Duration;

use rankwise_backend::{DeviceId, Result};
use rankwise_store::Store;
use serde::{Deserialize, Serialize};

use super::attempt::Plan;
use crate::rendezvous::Setup;
use crate::store::{self, NewcomerKeys, WireError};
use crate::util::hash;
use crate::util::process::Process;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Announcement {
    /// A random number that stands for one call of `join`.
    pub id: u64,
    pub process: Process,
    /// The job rank that it would like.
    pub wanted_rank: usize,
    pub setup: Setup,
}

/// The plan that a newcomer is part of, or the reason why it cannot be admitted.
pub(super) type Reply = Result<Plan, WireError>;

#[derive(Default, Serialize, Deserialize)]
struct StoredList {
    announcements: Vec<Announcement>,
    /// It changes whenever the list is taken. Otherwise two leaders could not tell whose write has emptied it.
    nonce: u64,
}

pub(super) struct WaitingList<'a> {
    store: &'a dyn Store,
    pub keys: NewcomerKeys<'a>,
}

impl<'a> WaitingList<'a> {
    /// The list of the job whose builder was given `name`, and a device of that kind.
    pub fn new(store: &'a dyn Store, name: &'a str, device: &'a DeviceId) -> Self {
        Self { store, keys: NewcomerKeys { name, device_kind: device.kind() } }
    }

    pub fn is_empty(&self) -> Result<bool> {
        let list: Option<StoredList> = store::read(self.store, &self.keys.list())?;
        Ok(list.is_none_or(|list| list.announcements.is_empty()))
    }

    /// Adds `announcement`, unless it is there already.
    pub fn add(&self, announcement: &Announcement) -> Result<()> {
        self.update(|list| {
            if list.announcements.iter().all(|other| other.id != announcement.id) {
                list.announcements.push(announcement.clone());
            }
        })
    }

    pub fn remove(&self, id: u64) -> Result<()> {
        self.update(|list| list.announcements.retain(|announcement| announcement.id != id))
    }

    /// Empties the list, and returns what it held, oldest first.
    pub fn take_all(&self) -> Result<Vec<Announcement>> {
        self.update(|list| {
            list.nonce = hash::nonce();
            std::mem::take(&mut list.announcements)
        })
    }

    fn update<R>(&self, change: impl Fn(&mut StoredList) -> R) -> Result<R> {
        store::update(self.store, &self.keys.list(), change)
    }

    pub fn reply(&self, id: u64, reply: &Reply) -> Result<()> {
        store::write(self.store, &self.keys.reply(id), reply)
    }

    pub fn wait_for_reply(&self, id: u64, timeout: Duration) -> Result<Option<Reply>> {
        store::wait(self.store, &self.keys.reply(id), timeout)
    }

    pub fn delete_reply(&self, id: u64) -> Result<()> {
        self.store.delete(&self.keys.reply(id)).map(drop)
    }
}
