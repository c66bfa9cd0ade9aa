//! Connects a rank to its job's store, and first starts the store if that rank hosts it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use rankwise_backend::Result;
use rankwise_util::secret::SECRET_VARIABLE;

use super::launch_info::LaunchInfo;
use super::location::{HostedBy, StoreLocation};
use super::{attempt, hosting, parent_rank, port_discovery};
use crate::error::config_error;
use crate::memory::MemoryStore;
use crate::prefix::PrefixStore;
use crate::store::Store;
use crate::tcp::{Credentials, TcpStore};

/// The job's store. Keys get a prefix if the server may also hold another job's or attempt's keys.
pub(super) fn job_store(info: &LaunchInfo, timeout: Duration) -> Result<Arc<dyn Store>> {
    let Some(location) = &info.store else { return Ok(Arc::new(MemoryStore::new())) };
    let mut credentials = Credentials::from_env();
    credentials.accepts_open_server =
        matches!(location, StoreLocation::Address { hosted_by: HostedBy::TorchrunAgent, .. });
    let store: Arc<dyn Store> = Arc::new(connect(location, info, &credentials, timeout)?);
    let StoreLocation::Address { hosted_by, .. } = location else { return Ok(store) };
    let prefix = match hosted_by {
        HostedBy::TorchrunAgent => attempt::current_name(Arc::clone(&store), info, timeout)?,
        HostedBy::RankZero { key_prefix: Some(prefix) } => prefix.clone(),
        HostedBy::RankZero { key_prefix: None } | HostedBy::Launcher => return Ok(store),
    };
    Ok(Arc::new(PrefixStore { store, prefix }))
}

/// The job's store without a prefix, so that the keys of PyTorch's ranks are visible.
pub(super) fn pytorch_store(info: &LaunchInfo, timeout: Duration) -> Result<Arc<dyn Store>> {
    let Some(location) = &info.store else { return Ok(Arc::new(MemoryStore::new())) };
    let credentials = Credentials { accepts_open_server: true, ..Credentials::from_env() };
    let is_ours = info.hosts_store()
        || matches!(location, StoreLocation::Address { hosted_by: HostedBy::Launcher, .. });
    if is_ours && credentials.secret.is_some() {
        return Err(config_error(format!(
            "PyTorch's ranks cannot prove {SECRET_VARIABLE} to rankwise's store; unset it, or let \
             torchrun or a Python rank host the store"
        )));
    }
    let store = connect(location, info, &credentials, timeout)?;
    store.register_as_pytorch_worker()?;
    Ok(Arc::new(store))
}

fn connect(
    location: &StoreLocation,
    info: &LaunchInfo,
    credentials: &Credentials,
    timeout: Duration,
) -> Result<TcpStore> {
    match location {
        StoreLocation::Local { job } => {
            let port = port_discovery::store_port(job, info, timeout)?;
            TcpStore::connect_as(credentials, (Ipv4Addr::LOCALHOST, port), timeout)
        }
        StoreLocation::Address { host, port, .. } => {
            let mut context = format!("MASTER_ADDR={host} MASTER_PORT={port}");
            // A child of rank 0 uses the store that its parent hosts.
            if info.hosts_store() && parent_rank::find(info).is_none() {
                hosting::ensure_server(host, *port).map_err(|error| error.context(&context))?;
                context += ", which must lead to this machine, where rank 0 hosts the store";
            }
            TcpStore::connect_as(credentials, (host.as_str(), *port), timeout)
                .map_err(|error| error.context(context))
        }
    }
}
