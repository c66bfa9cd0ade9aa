//! After a cut, finds out which other members this rank cannot reach.
//!
//! One broken connection does not say which end is cut off. A rank that reaches nobody probably is, and the
//! group's diagnosis can tell that from the lists of all ranks.

use std::time::{Duration, Instant};

use mio::net::TcpStream;
use rustix::event::{PollFd, PollFlags};

use crate::directory::Directory;
use crate::peers::{End, Peers};
use crate::socket;
use crate::timeouts::MAX_SLEEP;

/// In a larger group, the members that are tried are spread evenly over the ranks.
const MAX_PROBES: usize = 32;

struct Probe {
    peer: usize,
    stream: TcpStream,
}

/// Returns members other than `known` whose machines do not answer within `timeout`. Reading their
/// addresses may take as long again. A member that could not be tried is not listed.
pub fn unreachable(
    peers: &Peers,
    directory: &Directory,
    known: &[usize],
    timeout: Duration,
) -> Vec<usize> {
    // A cut that has healed since has still ended these connections.
    let is_cut = |&peer: &usize| matches!(peers.all[peer].end.get(), Some(End::Cut(_)));
    let (mut unreachable, others): (Vec<_>, Vec<_>) = (0..peers.all.len())
        .filter(|peer| *peer != peers.rank && !known.contains(peer))
        .partition(is_cut);
    let mut probes = Vec::new();
    let start = Instant::now();
    for &peer in others.iter().step_by(others.len().div_ceil(MAX_PROBES).max(1)) {
        let mut contact = peers.all[peer].contact.get().copied();
        if contact.is_none() && start.elapsed() < timeout {
            contact = directory.look_up(peer, Duration::ZERO).ok().flatten();
        }
        match contact.map(|contact| TcpStream::connect(contact.address)) {
            Some(Ok(stream)) => probes.push(Probe { peer, stream }),
            Some(Err(error)) if socket::is_cut(&error) => unreachable.push(peer),
            _ => {}
        }
    }

    let start = Instant::now();
    loop {
        // The time is read first, so that a rank which was descheduled looks once more.
        let is_over = start.elapsed() >= timeout;
        probes.retain(|probe| match socket::is_connected(&probe.stream) {
            Ok(is_connected) => !is_connected,
            Err(error) => {
                // A refusal is an answer too.
                unreachable.extend(socket::is_cut(&error).then_some(probe.peer));
                false
            }
        });
        if is_over || probes.is_empty() {
            unreachable.extend(probes.iter().map(|probe| probe.peer));
            return unreachable;
        }
        let mut descriptors: Vec<_> =
            probes.iter().map(|probe| PollFd::new(&probe.stream, PollFlags::OUT)).collect();
        if peers
            .check_not_failed()
            .and_then(|()| socket::poll(&mut descriptors, MAX_SLEEP))
            .is_err()
        {
            return unreachable;
        }
    }
}
