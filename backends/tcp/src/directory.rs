//! Publishes this rank's address in the store, and reads a peer's when it is first needed.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::{Error, ErrorKind, Init, Result, RetainedStore};
use rankwise_util::secret::Challenge;

use crate::address::Network;
use crate::wire::PublishedAddress;

/// How to reach one peer's listener.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub address: SocketAddr,
    pub token: Challenge,
}

#[derive(Debug)]
pub struct Directory {
    pub network: Network,
    store: Arc<dyn RetainedStore>,
}

fn key(rank: usize) -> String {
    format!("tcp/{rank}")
}

impl Directory {
    pub fn publish(init: &Init<'_>, network: Network, own: Contact) -> Result<Self> {
        let store = init.store.retain()?;
        let published = PublishedAddress {
            token: own.token,
            port: own.address.port(),
            addresses: network.published(),
        };
        init.store.set(&key(init.rank), &published.encode())?;
        Ok(Self { network, store })
    }

    /// Returns `None` if `peer` has not published its address within `timeout`.
    pub fn look_up(&self, peer: usize, timeout: Duration) -> Result<Option<Contact>> {
        let Some(bytes) = self.store.wait(&key(peer), timeout)? else { return Ok(None) };
        if let Some(published) = PublishedAddress::decode(&bytes)
            && let Some(address) = self.network.choose(&published.addresses)
        {
            let address = SocketAddr::new(address, published.port);
            return Ok(Some(Contact { address, token: published.token }));
        }
        let message =
            "cannot read a peer's address in the store; run one release of rankwise on all ranks";
        Err(Error::new(ErrorKind::Mismatch, message).with_ranks([peer]))
    }
}
