//! The dump format. Version 1 is frozen, so a renamed field keeps its stored name.

use std::fmt;

use rankwise_backend::{Dump, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::{Channel, ChannelDump, Position};
use crate::store::WireError;
use crate::util::error::invalid_argument;

pub(crate) const DUMP_VERSION: u32 = 1;

/// One rank's view of a group, from [`ProcessGroup::dump`](crate::ProcessGroup::dump) or a file.
///
/// Read a stored one with [`from_json`](Self::from_json): `Deserialize` knows only this release's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GroupDump {
    /// The version of this format.
    pub version: u32,
    /// The same for all groups with one root, and different in another run.
    pub job: u64,
    /// The name of the built group that this one is, or derives from.
    pub root: String,
    /// When it was taken, in nanoseconds since 1970.
    pub time_ns: u64,
    /// The group's name.
    pub group: String,
    /// This rank in the group.
    pub rank: usize,
    /// Each member's rank in the job.
    pub members: Vec<usize>,
    /// The device, such as `host` or `cuda:0`.
    pub device: String,
    /// The backend's name, version and library.
    pub backend: String,
    /// The group's first failure.
    pub failure: Option<String>,
    /// The latest operations, oldest first.
    pub operations: Vec<OperationDump>,
    /// The backend's own dump, if it has one.
    pub backend_state: Option<Dump>,
    /// The diagnosed cause of the failure, which all ranks share.
    #[serde(rename = "verdict")]
    pub(crate) root_cause: Option<WireError>,
    /// Whether this rank has destroyed or dropped the group, and will make no more calls in it.
    pub(crate) is_closed: bool,
    /// The failure of another group that probably made this rank close this one.
    pub(crate) left_after: Option<WireError>,
    /// Whether its failure is a timeout, or may yet turn out to be.
    pub(crate) is_stalled: bool,
    pub(crate) own_failure: Option<OwnFailure>,
    /// The call log, sorted by channel.
    pub(crate) channels: Vec<ChannelDump>,
    /// The first release wrote none, and its reader skips this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) setup_wait: Option<SetupWaitDump>,
}

/// A call that waits for other ranks outside any operation, as `subgroup` does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SetupWaitDump {
    pub call: String,
    /// The ranks of the job that it is known to wait for.
    pub missing: Vec<usize>,
}

/// The error that this rank met itself, before it was diagnosed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct OwnFailure {
    pub error: WireError,
    /// Whether the error is known to be the root cause, and not an effect of another rank's fault.
    pub is_cause: bool,
    pub unix_ns: u64,
}

/// One operation in a [`GroupDump`]. It displays as the call and its source line.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OperationDump {
    /// Its number among this rank's operations, from 1.
    pub sequence: u64,
    /// Its number among the group's collectives, from 1, which is the same on all ranks. Coalesced calls
    /// take one more number for each call.
    pub collective: Option<u64>,
    /// What it was, such as `all_reduce(sum) f32[1024]`.
    pub call: String,
    /// The size of the elements that `call` shows; none for a batch or for coalesced calls.
    pub bytes: Option<usize>,
    /// The caller's source file.
    pub file: String,
    /// The caller's line.
    pub line: u32,
    /// The label of the handle that it was called on.
    pub label: Option<String>,
    /// How far it got.
    pub state: OperationState,
    /// When it was launched, in nanoseconds since 1970.
    pub started_ns: u64,
    /// When the backend returned from it, which on a device is when it was queued. It equals
    /// `started_ns` for a small call that did not have to wait long.
    pub returned_ns: Option<u64>,
    /// A single transfer's channel, and its number there.
    pub(crate) transfer: Option<Position>,
}

/// How far an operation got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OperationState {
    /// The call is inside the backend.
    Running,
    /// It is in a device's stream, and has not been seen to finish.
    Queued,
    /// It succeeded.
    Completed,
    /// The group failed before it was seen to succeed.
    Failed,
}

impl GroupDump {
    /// This rank in the job.
    pub fn job_rank(&self) -> usize {
        self.members.get(self.rank).copied().unwrap_or(self.rank)
    }

    pub(crate) fn channel(&self, channel: Channel) -> Option<&ChannelDump> {
        let index = self.channels.binary_search_by_key(&channel, |dump| dump.channel).ok()?;
        Some(&self.channels[index])
    }

    /// The dump as one line of JSON.
    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Reads what [`to_json`](Self::to_json) wrote, in this or any earlier release.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_str(json).map_err(damaged)?;
        if version > DUMP_VERSION {
            let message = format!(
                "it is a dump of version {version}, and this release reads version {DUMP_VERSION}; \
                 use a newer one"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let dump: Self = serde_json::from_str(json).map_err(damaged)?;
        if dump.rank >= dump.members.len() {
            return Err(damaged("its rank is not among its members"));
        }
        Ok(dump)
    }
}

fn damaged(cause: impl fmt::Display) -> Error {
    invalid_argument(format!("it is not a whole dump: {cause}"))
}

impl OperationDump {
    /// Its channel and its number there, unless it is a batch or a destroy.
    pub(crate) fn position(&self) -> Option<Position> {
        match self.collective {
            Some(number) => Some(Position { channel: Channel::Collectives, number }),
            None => self.transfer,
        }
    }
}

impl fmt::Display for OperationDump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.call)?;
        if let Some(label) = &self.label {
            write!(f, " {label:?}")?;
        }
        write!(f, " at {}:{}", self.file, self.line)
    }
}
