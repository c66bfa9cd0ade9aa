//! The arguments of the calls that make a communicator: `create`, `split` and `shrink`.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::{Deadline, DeviceRuntime, Error, ErrorKind, Result};

/// The hint that a backend lists if it can join the group of a PyTorch job.
///
/// When [`Init::hints`] has this key, the other members may be PyTorch processes. Those take no part
/// in rankwise's rendezvous, so they may not have arrived yet. [`Init::store`] then holds the keys of
/// PyTorch's own backend, where rank 0 puts NCCL's unique id under the key `0`.
pub const PYTORCH_HINT: &str = "pytorch";

/// A key-value store that the members of one new communicator share, for exchanging addresses.
#[doc(alias = "Store")]
pub trait KeyValue: Sync {
    /// Publishes `value` to the other members.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits until a member has set `key`, or [`Init::deadline`] says to give up.
    fn wait(&self, key: &str) -> Result<Vec<u8>>;

    /// A handle to the same keys that the communicator may keep, so that it can connect lazily.
    ///
    /// It is unsupported in a program whose rankwise is older than this method.
    fn retain(&self) -> Result<Arc<dyn RetainedStore>> {
        Err(cannot_retain())
    }
}

pub(crate) fn cannot_retain() -> Error {
    let message = "this program's store cannot be kept after create; it needs a newer rankwise";
    Error::new(ErrorKind::Unsupported, message)
}

/// A communicator's keys after `create` has returned; from [`KeyValue::retain`].
///
/// The keys last until all members have left the group. Any thread may call any method.
pub trait RetainedStore: fmt::Debug + Send + Sync {
    /// Publishes `value` to the other members.
    fn set(&self, key: &str, value: &[u8]) -> Result<()>;

    /// Waits until a member has set `key`, or returns `None` after `timeout`, which may be zero. Within
    /// a launch, keep the timeout short, and check the launch's deadline between tries.
    fn wait(&self, key: &str, timeout: Duration) -> Result<Option<Vec<u8>>>;
}

/// Describes a communicator to be made. All its members have reached the rendezvous.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Init<'a> {
    /// The group's name, for logs.
    pub name: &'a str,
    /// This member's rank in the new communicator.
    pub rank: usize,
    /// Each member's global rank, which is its rank in the whole job, in rank order.
    pub members: &'a [usize],
    /// The device that buffers will be on; `None` on the host.
    pub device: Option<&'a Arc<dyn DeviceRuntime>>,
    /// The user's tuning hints; their keys are among [`BackendInfo::hints`](crate::BackendInfo).
    pub hints: &'a [(String, String)],
    /// Keys that only this communicator's members see.
    pub store: &'a dyn KeyValue,
    /// Says when to stop waiting for peers.
    pub deadline: &'a Deadline<'a>,
    /// This machine's address on the network that reaches the job's store, and so probably the other
    /// members. It is `None` if the store is a file or is in memory. On the store's own machine it can be
    /// a loopback address, since many systems resolve their own name to one.
    pub local_address: Option<IpAddr>,
    /// Whether this is one direction of a link: it has two members, and only carries transfers from
    /// rank 0 to rank 1. A rank may have many of these, so they should be small.
    pub is_link: bool,
    /// How long a rank may be silent before the job counts it as lost. Heartbeats go through the store, so
    /// report a cut in your own network sooner than this, as [`ErrorKind::Unreachable`]. It is `None` in a
    /// program whose rankwise is older than this field.
    pub heartbeat_timeout: Option<Duration>,
}

impl<'a> Init<'a> {
    /// A host communicator with no hints; assign to the fields for anything else.
    pub fn new(
        name: &'a str,
        rank: usize,
        members: &'a [usize],
        store: &'a dyn KeyValue,
        deadline: &'a Deadline<'a>,
    ) -> Self {
        Self {
            name,
            rank,
            members,
            device: None,
            hints: &[],
            store,
            deadline,
            local_address: None,
            is_link: false,
            heartbeat_timeout: None,
        }
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The value of the hint `key`, or the last one if there are several.
    pub fn hint(&self, key: &str) -> Option<&'a str> {
        self.hints.iter().rfind(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// Fails unless the rank is below the size. A group always passes a valid rank, but safe code can
    /// construct any `Init`, so call this before unsafe code relies on the rank.
    pub fn validate(&self) -> Result<()> {
        if self.rank < self.size() {
            return Ok(());
        }
        let message =
            format!("rank {} is not among a communicator's {} members", self.rank, self.size());
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }
}

impl fmt::Debug for Init<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Init")
            .field("name", &self.name)
            .field("rank", &self.rank)
            .field("members", &self.members)
            .finish_non_exhaustive()
    }
}

/// One rank's arguments to a split or a shrink. The group has already exchanged colours and keys, so
/// each rank knows the members of its child.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Split<'a> {
    /// The communicator that this rank joins, if any.
    pub child: Option<Child<'a>>,
    /// Says when to stop waiting for peers.
    pub deadline: &'a Deadline<'a>,
}

impl<'a> Split<'a> {
    /// Describes a split.
    pub fn new(child: Option<Child<'a>>, deadline: &'a Deadline<'a>) -> Self {
        Self { child, deadline }
    }
}

/// A communicator that is made from some members of another.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Child<'a> {
    /// The new communicator, described as for `create`.
    pub init: Init<'a>,
    /// Each member's rank in the parent, in rank order; never empty.
    pub parent_ranks: &'a [usize],
}

impl<'a> Child<'a> {
    /// Describes a child.
    pub fn new(init: Init<'a>, parent_ranks: &'a [usize]) -> Self {
        Self { init, parent_ranks }
    }

    /// A colour for `ncclCommSplit` or `MPI_Comm_split`. It is below the parent's size, the same on
    /// all members of this child, and different for every other child.
    pub fn color(&self) -> usize {
        self.parent_ranks.first().copied().unwrap_or(0)
    }
}
