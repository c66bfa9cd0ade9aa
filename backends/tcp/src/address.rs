//! Which addresses a rank listens on, and which of a peer's addresses it dials.

use std::net::{IpAddr, Ipv4Addr};

use if_addrs::IfAddr;
use rankwise_backend::{Error, ErrorKind, Result};

/// The hint that picks the network, by an interface's name or by an address.
pub const INTERFACE_HINT: &str = "interface";

/// One address of this machine.
#[derive(Clone, Debug)]
struct Interface {
    name: String,
    address: IpAddr,
    prefix_len: u32,
    is_up: bool,
}

/// This rank's place in the network.
#[derive(Debug)]
pub struct Network {
    interfaces: Vec<Interface>,
    /// The one address to listen on. With none, the rank listens on all, and each peer chooses.
    pub chosen: Option<IpAddr>,
}

impl Network {
    /// `local_address` is the address that reaches the store.
    pub fn discover(hint: Option<&str>, local_address: Option<IpAddr>) -> Result<Self> {
        let found = if_addrs::get_if_addrs()
            .map_err(|cause| Error::system("list the network interfaces", cause))?;
        let interfaces = found.into_iter().map(|interface| Interface {
            address: interface.ip(),
            prefix_len: match &interface.addr {
                IfAddr::V4(address) => address.prefixlen.into(),
                IfAddr::V6(address) => address.prefixlen.into(),
            },
            is_up: interface.is_oper_up(),
            name: interface.name,
        });
        Self::new(interfaces.collect(), hint, local_address)
    }

    fn new(
        mut interfaces: Vec<Interface>,
        hint: Option<&str>,
        local_address: Option<IpAddr>,
    ) -> Result<Self> {
        interfaces.retain(|interface| !needs_scope(interface.address));
        interfaces.sort_by_key(|interface| (!interface.is_up, interface.address.is_ipv6()));
        let chosen = match hint {
            Some(hint) => Some(address_for_hint(&interfaces, hint)?),
            // A rank on the store's machine may reach the store by loopback, which other machines cannot.
            None => local_address
                .map(|address| address.to_canonical())
                .filter(|&address| !address.is_loopback() && !needs_scope(address)),
        };
        Ok(Self { interfaces, chosen })
    }

    /// The addresses that peers may dial. There is at least one.
    pub fn published(&self) -> Vec<IpAddr> {
        if let Some(chosen) = self.chosen {
            return vec![chosen];
        }
        let all = self.interfaces.iter().map(|interface| interface.address);
        let external = all.filter(|address| !address.is_loopback());
        [Ipv4Addr::LOCALHOST.into()].into_iter().chain(external).collect()
    }

    /// Picks among the addresses that a peer has [`published`](Self::published).
    pub fn choose(&self, published: &[IpAddr]) -> Option<IpAddr> {
        // An address that this machine has too, such as that of a container bridge, would lead back here.
        // If the peer has no other, it is on this machine.
        let foreign = published.iter().copied().filter(|&address| !self.has(address));
        // Of equally close addresses `max_by_key` takes the last, and the peer lists its best one first.
        foreign.rev().max_by_key(|&address| self.closeness(address)).or(published.first().copied())
    }

    /// The address of this machine that packets to `peer` probably come from.
    pub fn source_for(&self, peer: IpAddr) -> IpAddr {
        let own = self.interfaces.iter().map(|interface| interface.address);
        let nearest = own.max_by_key(|&address| common_prefix_len(address, peer));
        self.chosen.or(nearest).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    fn has(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.interfaces.iter().any(|own| own.address == address)
    }

    fn closeness(&self, peer: IpAddr) -> Option<Closeness> {
        let is_usable = |own: &&Interface| {
            own.address.is_ipv4() == peer.is_ipv4()
                && !own.address.is_loopback()
                && self.chosen.is_none_or(|chosen| chosen == own.address)
        };
        let closeness = |own: &Interface| {
            let common_bits = common_prefix_len(own.address, peer);
            let is_in_subnet = common_bits >= own.prefix_len;
            Closeness { is_in_subnet, is_ipv4: peer.is_ipv4(), common_bits }
        };
        self.interfaces.iter().filter(is_usable).map(closeness).max()
    }
}

/// How likely it is that an address can be reached. An earlier field counts for more.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Closeness {
    is_in_subnet: bool,
    is_ipv4: bool,
    common_bits: u32,
}

fn address_for_hint(interfaces: &[Interface], hint: &str) -> Result<IpAddr> {
    let address = hint.parse::<IpAddr>().ok();
    let matches = |own: &&Interface| own.name == hint || Some(own.address) == address;
    if let Some(interface) = interfaces.iter().find(matches) {
        return Ok(interface.address);
    }
    let choices: Vec<_> =
        interfaces.iter().map(|own| format!("{} ({})", own.name, own.address)).collect();
    let message = format!(
        "the hint {INTERFACE_HINT}={hint} names no interface or address of this machine; choose from {}",
        choices.join(", ")
    );
    Err(Error::new(ErrorKind::InvalidConfig, message))
}

/// Whether `address` means nothing to another machine without the number of an interface.
fn needs_scope(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

fn common_prefix_len(one: IpAddr, other: IpAddr) -> u32 {
    match (one, other) {
        (IpAddr::V4(one), IpAddr::V4(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        (IpAddr::V6(one), IpAddr::V6(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(addresses: &[&str], hint: Option<&str>, local: Option<&str>) -> Result<Network> {
        let all = ["127.0.0.1", "fe80::1", "172.17.0.1"].iter().chain(addresses).enumerate();
        let interfaces = all.map(|(index, address)| Interface {
            name: format!("eth{index}"),
            address: address.parse().unwrap(),
            prefix_len: if address.contains(':') { 64 } else { 24 },
            is_up: true,
        });
        Network::new(interfaces.collect(), hint, local.map(|local| local.parse().unwrap()))
    }

    fn dialed(from: &Network, to: &Network) -> String {
        from.choose(&to.published()).unwrap().to_string()
    }

    #[test]
    fn a_rank_that_reaches_the_store_by_loopback_is_dialed_on_the_peers_network() {
        let addresses = ["192.168.0.1", "10.0.0.1", "fd00::1"];
        let host = machine(&addresses, None, Some("127.0.1.1")).unwrap();
        for (local, expected) in [("10.0.0.2", "10.0.0.1"), ("fd00::2", "fd00::1")] {
            let peer = machine(&["192.168.0.2", local], None, Some(local)).unwrap();
            assert_eq!(dialed(&peer, &host), expected);
            assert_eq!(dialed(&host, &peer), local);
        }
        assert_eq!(dialed(&host, &host), "127.0.0.1");
    }

    #[test]
    fn with_a_file_store_an_address_that_both_machines_have_is_passed_over() {
        let one = machine(&["10.0.0.1"], None, None).unwrap();
        let other = machine(&["10.9.0.1"], None, None).unwrap();
        assert_eq!(dialed(&one, &other), "10.9.0.1");
    }

    #[test]
    fn the_hint_takes_a_name_or_an_address_and_lists_the_choices() {
        let with_hint = |hint| machine(&["10.0.0.1", "fd00::1"], Some(hint), Some("10.0.0.1"));
        for hint in ["eth4", "fd00::1"] {
            assert_eq!(
                with_hint(hint).unwrap().published(),
                ["fd00::1".parse::<IpAddr>().unwrap()]
            );
        }
        let error = with_hint("ib0").unwrap_err();
        assert!(error.message().contains("eth3 (10.0.0.1)"), "{error}");
    }
}
