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
    let store = info.store.as_ref()?;
    let rank_of_job = stable_hash(&format!("{} of {} at {store:?}", info.rank, info.size));
    let address =
        |id: u32| SocketAddr::from_abstract_name(format!("rankwise-{rank_of_job:016x}-{id}"));
    // This fails if the process has joined before, and then has its mark already.
    if let Ok(mark) = address(std::process::id()).and_then(|own| UnixDatagram::bind_addr(&own)) {
        std::mem::forget(mark);
    }
    let probe = UnixDatagram::unbound().ok()?;
    let has_mark = |&id: &u32| address(id).and_then(|mark| probe.connect_addr(&mark)).is_ok();
    ancestor_ids().into_iter().find(has_mark)
}
