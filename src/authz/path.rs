//! One spelling for each path and host, so that another spelling is no way round a limit.

use bytes::Bytes;

pub(super) fn normal_path(target: &[u8]) -> Bytes {
    let end = target
        .iter()
        .position(|byte| matches!(byte, b'?' | b'#'))
        .unwrap_or(target.len());
    let decoded = std::borrow::Cow::from(percent_encoding::percent_decode(&target[..end]));
    let mut path = Vec::with_capacity(end + 1);
    let mut is_folder = true;
    // Many frameworks take a backslash for a slash.
    for segment in decoded.split(|byte| matches!(byte, b'/' | b'\\')) {
        is_folder = matches!(segment, b"" | b"." | b"..");
        if segment == b".." {
            path.truncate(path.iter().rposition(|byte| *byte == b'/').unwrap_or(0));
        } else if !is_folder {
            path.push(b'/');
            path.extend_from_slice(segment);
        }
    }
    path.extend(is_folder.then_some(b'/'));
    path.into()
}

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
    fn each_path_has_one_spelling() {
        for path in [
            "/login",
            "/login?a=/b",
            "//login",
            "/x/../login",
            "/%6cogin",
            "/../login",
            "/x\\..\\login",
            "/./login#x",
            "/x/%2e%2e%2Flogin",
        ] {
            assert_eq!(normal_path(path.as_bytes()), "/login", "{path}");
        }
        for (path, normal) in [
            ("", "/"),
            ("/?a", "/"),
            ("/a//b/", "/a/b/"),
            ("/a/b/..", "/a/"),
            ("/a%3Fb", "/a?b"),
            ("/%zz", "/%zz"),
        ] {
            assert_eq!(normal_path(path.as_bytes()), normal, "{path}");
        }
    }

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
