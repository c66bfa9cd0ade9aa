//! [`TcpComm`], from its creation to its drop.

use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;

use rankwise_backend::{Deadline, Dump, Error, ErrorKind, Init, Result, Transfer};
use rankwise_util::Stopwatch;
use rankwise_util::secret::{Secret, new_challenge};

use crate::address::{INTERFACE_HINT, Network};
use crate::connector::Connector;
use crate::directory::{Contact, Directory};
use crate::handshake::Credentials;
use crate::peers::{Peer, Peers};
use crate::timeouts::{LINGER_POLL_INTERVAL, MAX_SLEEP, Timeouts};
use crate::transfers::Batch;
use crate::wire::CloseReason;
use crate::{probe, socket};

/// One rank's communicator: its listener, and its connections to the peers that it has needed.
#[derive(Debug)]
pub struct TcpComm {
    peers: Arc<Peers>,
    directory: Directory,
    connector: Connector,
    timeouts: Timeouts,
    listens_on: SocketAddr,
    /// A forked child shares the sockets but lacks the thread, so its drop must touch neither.
    process_id: u32,
}

impl TcpComm {
    /// Listens and publishes the address. It waits for no other member.
    pub(crate) fn new(init: &Init<'_>, secret: Secret) -> Result<Self> {
        init.validate()?;
        let network = Network::discover(init.hint(INTERFACE_HINT), init.local_address)?;
        let cannot_listen = |cause| {
            let address = network.chosen.map_or("this machine".into(), |ip| ip.to_string());
            Error::system(format_args!("listen on {address}"), cause)
        };
        let listener = socket::listen(network.chosen).map_err(cannot_listen)?;
        let listens_on = listener.local_addr().map_err(cannot_listen)?;
        let token = new_challenge().map_err(|cause| Error::system("get random bytes", cause))?;
        let directory = Directory::publish(init, network, Contact { address: listens_on, token })?;

        let cannot_start = |cause| Error::system("start the thread that makes connections", cause);
        let timeouts = Timeouts::new(init.heartbeat_timeout);
        let peers = Arc::new(Peers::new(init.rank, init.size()).map_err(cannot_start)?);
        let credentials = Credentials { token, secret };
        let connector = Connector::start(Arc::clone(&peers), listener, credentials, timeouts)
            .map_err(cannot_start)?;
        let process_id = std::process::id();
        Ok(Self { peers, directory, connector, timeouts, listens_on, process_id })
    }

    /// # Safety
    /// As for [`Batch::new`], until this returns.
    pub(crate) unsafe fn run(&self, transfers: &[Transfer], deadline: &Deadline<'_>) -> Result<()> {
        let result = transfers
            .iter()
            .try_for_each(|transfer| self.begin_connecting(transfer.peer, deadline))
            // SAFETY: the caller vouches for the buffers, and the batch ends with this statement.
            .and_then(|()| unsafe { Batch::new(&self.peers, transfers) }.run(deadline));
        result.map_err(|mut error| {
            if error.kind() == ErrorKind::Unreachable {
                error = self.add_unreachable_ranks(&error);
            }
            // The peers are not told yet. The group first records the error, and then calls `abort`.
            self.peers.own_failure.get_or_init(|| error.clone());
            error
        })
    }

    fn begin_connecting(&self, peer: usize, deadline: &Deadline<'_>) -> Result<()> {
        let contact = &self.peers.all[peer].contact;
        while contact.get().is_none() {
            self.peers.check_not_failed()?;
            deadline.check().map_err(|error| match error.kind() {
                ErrorKind::Timeout => error.with_ranks([peer]),
                _ => error,
            })?;
            if let Some(found) = self.directory.look_up(peer, MAX_SLEEP)? {
                contact.get_or_init(|| found);
                self.connector.connect(peer);
            }
        }
        Ok(())
    }

    /// Adds this rank's address to `error`, and the other members that it cannot reach.
    #[cold]
    fn add_unreachable_ranks(&self, error: &Error) -> Error {
        let mut ranks = error.ranks().to_vec();
        let contact = ranks.first().and_then(|&peer| self.peers.all.get(peer)?.contact.get());
        let Some(contact) = contact else { return error.clone() };
        let message = format!(
            "{} {}; check the network and its firewalls, or pick another network with the hint \
             `{INTERFACE_HINT}`",
            self.directory.network.source_for(contact.address.ip()),
            error.message()
        );
        ranks.extend(probe::unreachable(&self.peers, &self.directory, &ranks, self.timeouts.probe));
        Error::new(ErrorKind::Unreachable, message).with_ranks(ranks)
    }

    pub(crate) fn abort(&self) {
        self.peers.abort();
    }

    pub(crate) fn health(&self) -> Result<()> {
        self.peers.check_no_peer_aborted()
    }

    /// Leaves, and waits until the peers' machines have what this rank has sent.
    pub(crate) fn destroy(&self) {
        self.leave();
        let is_owed_data = |peer: &Peer| {
            peer.end.get().is_none()
                && peer.data.get().is_some_and(|data| !socket::is_delivered(&data.stream))
        };
        // Only a frozen peer takes longer than a moment. The kernel goes on sending to it afterwards.
        let mut waited = Stopwatch::for_timeout(self.timeouts.silence);
        while self.peers.all.iter().any(is_owed_data)
            && self.peers.check_not_failed().is_ok()
            && waited.read() < self.timeouts.silence
        {
            std::thread::sleep(LINGER_POLL_INTERVAL);
        }
    }

    fn leave(&self) {
        self.peers.announce_close(CloseReason::Left);
        for data in self.peers.all.iter().filter_map(|peer| peer.data.get()) {
            // This fails only if the connection has ended already.
            let _ = data.stream.shutdown(Shutdown::Write);
        }
    }

    pub(crate) fn dump(&self) -> Dump {
        let mut dump = Dump::from([("listens_on".into(), self.listens_on.to_string())]);
        for (rank, peer) in self.peers.all.iter().enumerate() {
            let Some(Contact { address, .. }) = peer.contact.get() else { continue };
            let state = match (peer.end.get(), peer.data.get()) {
                (Some(end), _) => end.describe(rank),
                (None, Some(_)) => "connected".into(),
                (None, None) => "connecting".into(),
            };
            dump.insert(format!("peer_{rank}"), format!("{address}: {state}"));
        }
        dump
    }
}

impl Drop for TcpComm {
    fn drop(&mut self) {
        if std::process::id() == self.process_id {
            self.leave();
            self.connector.stop();
        }
    }
}

#[cfg(test)]
mod tests;
