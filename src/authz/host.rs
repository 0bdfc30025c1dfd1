use bytes::Bytes;

/// In lower case, with no port and no final dot.
pub(super) fn normal_host(host: &[u8]) -> Bytes {
    let port = host
        .iter()
        .rposition(|byte| *byte == b':')
        .filter(|_| !host.ends_with(b"]"));
    let name = &host[..port.unwrap_or(host.len())];
    name.strip_suffix(b".")
        .unwrap_or(name)
        .to_ascii_lowercase()
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_has_one_spelling() {
        for (host, normal) in [
            ("API.example.com.:443", "api.example.com"),
            ("[::1]", "[::1]"),
            ("[::1]:80", "[::1]"),
        ] {
            assert_eq!(normal_host(host.as_bytes()), normal);
        }
    }
}
