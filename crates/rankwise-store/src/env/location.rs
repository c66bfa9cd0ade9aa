//! Where a job's store is, and which process hosts it.

use std::net::IpAddr;

use rankwise_backend::Result;

use crate::error::config_error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum StoreLocation {
    /// The store is at an address that all ranks know beforehand.
    Address { host: String, port: u16, hosted_by: HostedBy },
    /// The job has one machine, and rank 0 hosts the store on a free port. The other ranks use the
    /// job's name to discover that port.
    Local { job: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum HostedBy {
    /// Rank 0 starts the store. `key_prefix` is set if another job might pick the same port.
    RankZero { key_prefix: Option<String> },
    /// `rankwise run` has started a new store for this job.
    Launcher,
    /// torchrun's agent has started the store, and keeps its keys when it restarts the ranks.
    TorchrunAgent,
}

impl StoreLocation {
    /// Checks that `host` has no port attached, and removes the brackets of an IPv6 address.
    pub fn address(host: &str, port: u16, hosted_by: HostedBy) -> Result<Self> {
        // A bare IPv6 address has several colons, so a single one must come before a port.
        let has_port = host.matches(':').count() == 1 || host.contains("]:");
        if has_port {
            let hint = "give only a name or an address there, and the port in MASTER_PORT";
            return Err(config_error(format!("MASTER_ADDR={host:?} is not a machine; {hint}")));
        }
        Ok(Self::Address { host: host.trim_matches(['[', ']']).into(), port, hosted_by })
    }

    /// If rank 0 hosts the store where other machines cannot reach it, a sentence that says so.
    pub fn loopback_advice(&self) -> Option<String> {
        let Self::Address { host, hosted_by: HostedBy::RankZero { .. }, .. } = self else {
            return None;
        };
        is_loopback(host).then(|| {
            format!(
                "with MASTER_ADDR={host}, rank 0 listens on loopback only; for ranks on other machines \
                 or in other containers, set it to the name of rank 0's machine, on rank 0 too"
            )
        })
    }

    pub fn is_hosted_by_rank_zero(&self) -> bool {
        matches!(
            self,
            Self::Local { .. } | Self::Address { hosted_by: HostedBy::RankZero { .. }, .. }
        )
    }
}

/// The name is not resolved for this. A machine's own name often resolves to loopback on that machine,
/// even though other machines reach it by the same name.
pub(super) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
