//! The name of every key. Each is `rankwise/GROUP/...`, where GROUP is a group's unique name.
//!
//! The last rank to leave a group deletes its keys; see `monitor/departure.rs`.

use std::fmt::Display;

fn key(group: &str, suffix: impl Display) -> String {
    format!("rankwise/{group}/{suffix}")
}

/// Counts the rendezvous that have used `name`, so that each gets a unique name. It must outlive the
/// groups of that name, so it is deleted with their parent.
pub(crate) fn rendezvous_round_key(name: &str) -> String {
    key(name, "round")
}

/// The keys of the group with this name. Ranks are ranks of that group.
#[derive(Clone, Copy)]
pub(crate) struct GroupKeys<'a>(pub &'a str);

impl GroupKeys<'_> {
    /// The `RankRecord` of the process that has claimed `rank`.
    pub fn rank_record(self, rank: usize) -> String {
        key(self.0, format_args!("rank/{rank}"))
    }

    /// The backend and settings of the first rank to arrive, with which the others compare theirs.
    pub fn setup(self) -> String {
        key(self.0, "setup")
    }

    /// Whether ranks that have named no backend take `tcp`. If it is missing, they do not.
    pub fn needs_tcp(self) -> String {
        key(self.0, "needs-tcp")
    }

    /// Counts the ranks that have arrived at the rendezvous.
    pub fn arrived_count(self) -> String {
        key(self.0, "arrived")
    }

    /// Counts the ranks that have timed out at the rendezvous.
    pub fn timed_out_count(self) -> String {
        key(self.0, "timed-out")
    }

    /// Whether the rendezvous succeeded. It is written once.
    pub fn rendezvous_result(self) -> String {
        key(self.0, "result")
    }

    /// The reason why the communicator will never connect. It is written once.
    pub fn connect_error(self) -> String {
        key(self.0, "connect-error")
    }

    /// It exists once either end of a link's direction wants it connected.
    pub fn connect_request(self) -> String {
        key(self.0, "connect-request")
    }

    /// A key that the backend uses while it connects, such as the one for NCCL's unique id.
    pub fn backend(self, name: &str) -> String {
        key(self.0, format_args!("backend/{name}"))
    }

    /// The `PublishedHeads` of `rank`, for the desync check.
    pub fn published_heads(self, rank: usize) -> String {
        key(self.0, format_args!("heads/{rank}"))
    }

    /// The `DepartureRecord` of `rank`, once it has left the group.
    pub fn departure_record(self, rank: usize) -> String {
        key(self.0, format_args!("departure/{rank}"))
    }

    /// One of the lists of further keys that `rank` has written, which are numbered from 0.
    pub fn key_list(self, rank: usize, number: u64) -> String {
        key(self.0, format_args!("keys/{rank}/{number}"))
    }

    /// Counts the ranks that have left the group.
    pub fn left_count(self) -> String {
        key(self.0, "left")
    }

    /// The keys that every group has, apart from [`left_count`](Self::left_count).
    pub fn all(self, size: usize) -> Vec<String> {
        let mut keys = vec![
            self.setup(),
            self.needs_tcp(),
            self.arrived_count(),
            self.timed_out_count(),
            self.rendezvous_result(),
            self.connect_error(),
        ];
        for rank in 0..size {
            keys.extend([
                self.rank_record(rank),
                self.published_heads(rank),
                self.departure_record(rank),
            ]);
        }
        keys
    }
}

/// The keys of the job whose first group has this name. Ranks are ranks of the job.
#[derive(Clone, Copy)]
pub(crate) struct JobKeys<'a>(pub &'a str);

impl JobKeys<'_> {
    /// A number that `rank` keeps raising, or a mark that it has left the job.
    pub fn heartbeat(self, rank: usize) -> String {
        key(self.0, format_args!("heartbeat/{rank}"))
    }

    /// Entry `number` of the job's event log. It is written once.
    pub fn event(self, number: u64) -> String {
        key(self.0, format_args!("event/{number}"))
    }

    /// The answer of `rank` to the request in entry `number`.
    pub fn answer(self, number: u64, rank: usize) -> String {
        key(self.0, format_args!("event/{number}/{rank}"))
    }
}

/// The keys of the attempt to shrink into the group with this name. Ranks are those of the old group.
#[derive(Clone, Copy)]
pub(crate) struct ShrinkKeys<'a>(pub &'a str);

impl ShrinkKeys<'_> {
    /// The `CheckIn` of `rank`, once it has called `shrink`.
    pub fn check_in(self, rank: usize) -> String {
        key(self.0, format_args!("check-in/{rank}"))
    }

    /// The members of the new group. It is written once.
    pub fn survivors(self) -> String {
        key(self.0, "survivors")
    }
}

/// The keys through which the members of the new group with this name agree that it has connected.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionKeys<'a>(pub &'a str);

impl ConnectionKeys<'_> {
    /// It exists once `rank` has connected.
    pub fn connected(self, rank: usize) -> String {
        key(self.0, format_args!("connected/{rank}"))
    }

    /// Counts the ranks that have connected.
    pub fn count(self) -> String {
        key(self.0, "connected")
    }

    /// Whether all have connected. It is written once.
    pub fn result(self) -> String {
        key(self.0, "connect-result")
    }

    /// The keys that `rank` may write.
    pub fn written_by(self, rank: usize) -> [String; 3] {
        [self.connected(rank), self.count(), self.result()]
    }
}

/// The keys through which newcomers find the job whose builders were given this name and kind of device.
#[derive(Clone, Copy)]
pub(crate) struct NewcomerKeys<'a> {
    pub name: &'a str,
    pub device_kind: &'a str,
}

impl NewcomerKeys<'_> {
    /// The announcements of the newcomers that wait. It is never deleted.
    pub fn list(self) -> String {
        key(self.name, format_args!("newcomers/{}", self.device_kind))
    }

    /// What the members tell the newcomer with this id.
    pub fn reply(self, id: u64) -> String {
        key(self.name, format_args!("newcomer/{id:x}"))
    }

    /// Counts the attempts to grow, so that each gets a unique name. It is never deleted.
    pub fn attempt_count(self) -> String {
        key(self.name, "grow-attempts")
    }
}
