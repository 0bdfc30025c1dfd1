//! Networks, searched at once however many there are.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net};

/// An address, or a network as Envoy's `masked_remote_address` sends one. IPv4-mapped counts as IPv4.
pub fn parse_network(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let network = text
        .parse::<IpAddr>()
        .map(IpNet::from)
        .or_else(|_| text.parse::<IpNet>());
    let network = network
        .map_err(|_| format!("{text:?} is not a network such as 10.0.0.0/8 or 2001:db8::/32"))?;
    let mapped = match (network.addr().to_canonical(), network) {
        (IpAddr::V4(address), IpNet::V6(_)) => network
            .prefix_len()
            .checked_sub(96)
            .map(|length| (address, length)),
        _ => None,
    };
    Ok(mapped
        .map_or(network, |(address, length)| {
            Ipv4Net::new_assert(address, length).into()
        })
        .trunc())
}

/// Networks, each leading to a node, by the length of their prefix.
#[derive(Debug, Default)]
pub(super) struct NetworkSet(BTreeMap<u8, HashMap<IpNet, usize>>);

impl NetworkSet {
    pub fn insert(&mut self, network: IpNet, node: usize) {
        self.0
            .entry(network.prefix_len())
            .or_default()
            .entry(network)
            .or_insert(node);
    }

    /// The node of the longest prefix that holds the value.
    pub fn find(&self, value: &[u8]) -> Option<usize> {
        if self.0.is_empty() {
            return None;
        }
        let inner = network_in(value)?;
        let mut lengths = self.0.range(..=inner.prefix_len()).rev();
        lengths.find_map(|(&length, networks)| {
            networks
                .get(&IpNet::new_assert(inner.addr(), length).trunc())
                .copied()
        })
    }
}

pub(super) fn network_in(value: &[u8]) -> Option<IpNet> {
    const LONGEST_NETWORK: usize = 49;
    parse_network(
        str::from_utf8(value)
            .ok()
            .filter(|text| text.len() <= LONGEST_NETWORK)?,
    )
    .ok()
}
