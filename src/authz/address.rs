use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::HttpRequest;

/// The TCP peer or, behind trusted proxies, the rightmost address that they do not vouch for.
pub(super) fn client(request: &HttpRequest, trusted: &[IpNet]) -> Option<IpAddr> {
    let mut client = parse(request.peer)?;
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
    Some(client)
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
