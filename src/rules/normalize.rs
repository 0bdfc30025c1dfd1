//! One spelling for each value, so that another spelling is no way round a limit.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use ipnet::{IpNet, Ipv6Net};
use percent_encoding::percent_decode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::networks::network_in;
use crate::model::Entry;

/// One subscriber has a network of this size to choose an address from.
pub const SUBSCRIBER_PREFIX: u8 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename = "form", rename_all = "snake_case")]
pub enum Form {
    #[default]
    None,
    Path,
    Case,
    Address,
}

impl Form {
    pub fn apply(self, value: &[u8]) -> Vec<u8> {
        match self {
            Self::None => value.to_vec(),
            Self::Path => normal_path(value),
            Self::Case => match str::from_utf8(value) {
                Ok(text) => lower_case(text.trim().into()),
                Err(_) => lower_case(value.trim_ascii().to_vec()),
            },
            Self::Address => normal_address(value).map_or_else(|| value.to_vec(), Vec::from),
        }
    }

    /// Nothing is cut from it, since that would make it match more.
    pub(super) fn apply_to_glob(self, glob: &str) -> Vec<u8> {
        if self != Self::Path {
            return self.apply(glob.as_bytes());
        }
        let decoded: Vec<u8> = percent_decode(glob.as_bytes()).collect();
        let mut normal = lower_case(resolve(segments(&decoded)));
        // The star may stand for the first slash too.
        if glob.starts_with('*') {
            normal.remove(0);
        }
        normal
    }

    pub(super) fn ignores_case(self) -> bool {
        matches!(self, Self::Path | Self::Case)
    }
}

/// A domain's forms, by descriptor key.
#[derive(Debug, Default)]
pub struct Forms {
    pub(super) by_key: HashMap<Box<[u8]>, Form>,
    /// The key whose form is ext_authz's default, and is not written in the rules.
    pub(super) implied: Option<Arc<str>>,
}

impl Forms {
    pub fn of(&self, key: &[u8]) -> Form {
        self.by_key.get(key).copied().unwrap_or_default()
    }

    /// `None` if none of the entries has a form.
    pub(super) fn apply(&self, entries: &[Entry]) -> Option<Box<[Entry]>> {
        let mut normal = None::<Box<[Entry]>>;
        for (index, Entry { key, value }) in entries.iter().enumerate() {
            let form = self.of(key);
            if form != Form::None {
                let entries = normal.get_or_insert_with(|| entries.into());
                entries[index].value = Bytes::from(form.apply(value));
            }
        }
        normal
    }
}

/// As every server reads it: with no query, decoded, and with slashes and dots resolved.
pub fn resolved_path(target: &[u8]) -> Vec<u8> {
    let decoded: Vec<u8> = percent_decode(without_query(target)).collect();
    resolve(segments(&decoded))
}

fn normal_path(target: &[u8]) -> Vec<u8> {
    // A servlet container drops the parameters before it decodes, whatever they hold.
    let mut decoded = Vec::with_capacity(target.len() + 1);
    for segment in segments(without_query(target)) {
        decoded.extend(percent_decode(without_parameters(segment)));
        decoded.push(b'/');
    }
    // An escaped `;` starts parameters for some servers, but makes a dot segment for none.
    let bare = |segment| match without_parameters(segment) {
        b"." | b".." => segment,
        name => name,
    };
    let mut path = resolve(segments(&decoded).map(bare));
    if path.len() > 1 {
        path.pop();
    }
    lower_case(path)
}

fn without_query(target: &[u8]) -> &[u8] {
    &target[..memchr::memchr2(b'?', b'#', target).unwrap_or(target.len())]
}

fn without_parameters(segment: &[u8]) -> &[u8] {
    &segment[..memchr::memchr(b';', segment).unwrap_or(segment.len())]
}

/// Many frameworks take a backslash for a slash.
fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| matches!(byte, b'/' | b'\\'))
}

fn resolve<'a>(segments: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut path = Vec::with_capacity(64);
    let mut is_folder = true;
    for segment in segments {
        is_folder = matches!(segment, b"" | b"." | b"..");
        if segment == b".." {
            path.truncate(memchr::memrchr(b'/', &path).unwrap_or(0));
        } else if !is_folder {
            path.push(b'/');
            path.extend_from_slice(segment);
        }
    }
    if is_folder {
        path.push(b'/');
    }
    path
}

/// Bytes that are not UTF-8 stay as they are.
pub(super) fn lower_case(mut text: Vec<u8>) -> Vec<u8> {
    if text.is_ascii() {
        text.make_ascii_lowercase();
        return text;
    }
    let mut lower = Vec::with_capacity(text.len());
    for chunk in text.utf8_chunks() {
        // Which sigma is right depends on what follows, and a glob's text does not show that.
        lower.extend(chunk.valid().to_lowercase().replace('ς', "σ").bytes());
        lower.extend(chunk.invalid());
    }
    lower
}

fn normal_address(value: &[u8]) -> Option<String> {
    Some(match network_in(value)? {
        IpNet::V4(network) if network.prefix_len() == 32 => network.addr().to_string(),
        IpNet::V4(network) => network.to_string(),
        IpNet::V6(network) => {
            let length = network.prefix_len().min(SUBSCRIBER_PREFIX);
            Ipv6Net::new_assert(network.addr(), length)
                .trunc()
                .to_string()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_forms(apply: impl Fn(&[u8]) -> Vec<u8>, cases: &[(&str, &str)]) {
        for (value, normal) in cases {
            assert_eq!(apply(value.as_bytes()), normal.as_bytes(), "{value}");
        }
    }

    #[test]
    fn each_path_has_one_spelling() {
        let read_alike = [
            "/login?a=/b",
            "//login",
            "/x/../login",
            "/%6cogin",
            "/../login",
            "/x\\..\\login",
            "/./login#x",
            "/x/%2e%2e%2Flogin",
        ];
        let cases = read_alike.map(|path| (path, "/login"));
        assert_forms(resolved_path, &cases);
        assert_forms(normal_path, &cases);
        assert_forms(
            resolved_path,
            &[
                ("", "/"),
                ("/A//b;c/", "/A/b;c/"),
                ("/a/b/..", "/a/"),
                ("/a%3Fb", "/a?b"),
                ("/%zz", "/%zz"),
            ],
        );
        let spellings = [
            "/login/",
            "/LOGIN",
            "/login;a",
            "/login%3Ba",
            "/x/..;/login/.",
            "/login;%2F..%2Fx",
        ];
        assert_forms(normal_path, &spellings.map(|path| (path, "/login")));
        assert_forms(
            normal_path,
            &[
                ("", "/"),
                ("/a/..", "/"),
                ("/%C3%89", "/é"),
                ("/%256c", "/%6c"),
                ("/a/..%3B/b", "/a/..;/b"),
            ],
        );
    }

    #[test]
    fn so_has_each_name_and_address() {
        assert_forms(
            |value| Form::Case.apply(value),
            &[(" Ann\t", "ann"), ("ÉVA\u{a0}", "éva")],
        );
        assert_eq!(Form::Case.apply(b" A\xFF"), b"a\xFF");
        assert_forms(
            |value| Form::Address.apply(value),
            &[
                ("::ffff:203.0.113.9", "203.0.113.9"),
                ("203.0.113.0/24", "203.0.113.0/24"),
                ("2001:DB8:0:1:2::3", "2001:db8:0:1::/64"),
                ("2001:db8::/48", "2001:db8::/48"),
                ("unknown", "unknown"),
            ],
        );
    }
}
