//! Finds out whether a process has merely inherited its variables from a rank that has started it.
//!
//! The variables cannot tell that, since a wrapper script passes them on in just the same way. So a
//! process that joins a job binds a Unix socket with a name made of its rank and its process id, and
//! looks for such a socket of each of its ancestors.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::ancestry::ancestor_ids;
use super::hash::stable_hash;
use super::launch_info::LaunchInfo;

/// Marks this process as that rank until it exits. Returns the id of an ancestor with the same mark.
pub(super) fn claim_rank(info: &LaunchInfo) -> Option<u32> {
    // Binding fails if the process has joined before, and then has its mark already.
    if let Ok(mark) = UnixDatagram::bind_addr(&mark_of(info, std::process::id())?) {
        std::mem::forget(mark);
    }
    find(info)
}

/// The id of an ancestor that has claimed this rank.
pub(super) fn find(info: &LaunchInfo) -> Option<u32> {
    let probe = UnixDatagram::unbound().ok()?;
    let has_mark =
        |&id: &u32| mark_of(info, id).is_some_and(|mark| probe.connect_addr(&mark).is_ok());
    ancestor_ids().into_iter().find(has_mark)
}

/// A job of one rank needs no mark.
fn mark_of(info: &LaunchInfo, process: u32) -> Option<SocketAddr> {
    let rank = format!("{} of {} at {:?}", info.rank, info.size, info.store.as_ref()?);
    SocketAddr::from_abstract_name(format!("rankwise-{:016x}-{process}", stable_hash(&rank))).ok()
}
