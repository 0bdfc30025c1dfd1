use std::net::{IpAddr, SocketAddr};

use ipnet::{IpNet, Ipv6Net};

use super::HttpRequest;

/// The TCP peer or, behind trusted proxies, the rightmost address that they do not vouch for.
pub(super) fn client(request: &HttpRequest, trusted: &[IpNet]) -> String {
    let Some(mut client) = parse(request.peer) else {
        return String::new();
    };
    let lines = request
        .headers
        .iter()
        .rev()
        .filter(|(name, _)| *name == b"x-forwarded-for");
    let mut hops = lines
        .flat_map(|(_, value)| value.rsplit(|byte| *byte == b','))
        .map(parse);
    while trusted.iter().any(|network| network.contains(&client))
        && let Some(Some(hop)) = hops.next()
    {
        client = hop;
    }
    match client {
        IpAddr::V4(address) => address.to_string(),
        // One subscriber has a whole /64 to choose from.
        IpAddr::V6(address) => Ipv6Net::new_assert(address, 64).trunc().to_string(),
    }
}

/// Some load balancers add the port.
fn parse(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    Some(
        text.parse()
            .or_else(|_| text.parse().map(|address: SocketAddr| address.ip()))
            .ok()?
            .to_canonical(),
    )
}
