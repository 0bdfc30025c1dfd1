use std::fmt;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Window;

/// One question: may this pass? Its text is bytes, because an end client chooses them.
#[derive(Clone, Debug)]
pub struct Request {
    pub domain: Bytes,
    pub descriptors: Vec<Descriptor>,
    /// The whole call's `hits_addend`, as it was sent. The descriptors have taken it into account.
    pub hits_addend: u32,
    pub received: Instant,
    /// How long after `received` the caller gives up.
    pub timeout: Option<Duration>,
    /// The longest that it wants Weir to wait for Redis, where its own timeout is far longer.
    pub store_timeout: Option<Duration>,
    /// It is surely no report of a cost after the response, and no such report will follow it.
    pub is_marked: bool,
    pub origin: Option<Box<Origin>>,
}

/// What ties a call to its request in logs and traces. A header that is absent is empty.
#[derive(Clone, Debug)]
pub struct Origin {
    pub request_id: String,
    pub traceparent: String,
    pub tracestate: String,
}

impl Origin {
    /// A client may have chosen these, so a long one counts as absent.
    pub fn read<'a>(header: impl Fn(&str) -> Option<&'a [u8]>) -> Box<Self> {
        let text = |name| {
            String::from_utf8_lossy(
                header(name)
                    .filter(|value| value.len() <= 512)
                    .unwrap_or_default(),
            )
            .into_owned()
        };
        Box::new(Self {
            request_id: text("x-request-id"),
            traceparent: text("traceparent"),
            tracestate: text("tracestate"),
        })
    }
}

impl Request {
    /// The gRPC header, and its value, that sets `is_marked`.
    pub const MARK: (&str, &str) = ("weir-leases", "1");
    pub const MAX_DESCRIPTORS: usize = 1024;

    pub fn new(domain: impl Into<Bytes>, descriptors: Vec<Descriptor>) -> Self {
        Self {
            domain: domain.into(),
            descriptors,
            hits_addend: 0,
            received: Instant::now(),
            timeout: None,
            store_timeout: None,
            is_marked: false,
            origin: None,
        }
    }

    pub fn id(&self) -> Option<&str> {
        self.origin
            .as_ref()
            .map(|origin| origin.request_id.as_str())
            .filter(|id| !id.is_empty())
    }

    /// The part of the timeout that Weir may use. The rest is for the two trips and a busy machine.
    pub fn budget(&self) -> Option<Duration> {
        self.timeout
            .map(|timeout| timeout - (timeout * 2 / 5).min(Duration::from_millis(25)))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Descriptor {
    pub entries: Vec<Entry>,
    pub hits: Hits,
    /// An amount and window that replace whatever the rules say.
    pub limit: Option<(u32, Window)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub key: Bytes,
    pub value: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Hits {
    /// One, or what the limit reserves.
    #[default]
    Unstated,
    /// The whole call's, and not the descriptor's own.
    Inherited(u64),
    /// `Spend(0)` only checks.
    Spend(u64),
    Refund(u64),
}

/// Reads `key=value,key=value`. A backslash makes the next character an ordinary one.
impl std::str::FromStr for Descriptor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = vec![(String::new(), None::<String>)];
        let mut characters = text.chars();
        while let Some(character) = characters.next() {
            let (key, value) = parts.last_mut().expect("starts with one part");
            match character {
                ',' => parts.push(Default::default()),
                '=' if value.is_none() => *value = Some(String::new()),
                '\\' => value.as_mut().unwrap_or(key).extend(characters.next()),
                _ => value.as_mut().unwrap_or(key).push(character),
            }
        }
        let entries = parts.into_iter().map(|(key, value)| match value {
            Some(value) => Ok(Entry {
                key: key.trim().to_owned().into(),
                value: value.into(),
            }),
            None => Err(format!(
                "{key:?} has no value: write key=value,key=value, and a comma in a value as \\,"
            )),
        });
        Ok(Self {
            entries: entries.collect::<Result<_, _>>()?,
            ..Self::default()
        })
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = |bytes| String::from_utf8_lossy(bytes).escape_debug().to_string();
        let entries = self
            .entries
            .iter()
            .map(|entry| format!("{}={}", text(&entry.key), text(&entry.value)));
        f.write_str(&entries.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_is_read_from_text() {
        let descriptor: Descriptor = r"path=/a\,b?x=1, user=".parse().unwrap();
        let entries: Vec<_> = descriptor
            .entries
            .iter()
            .map(|entry| (&entry.key[..], &entry.value[..]))
            .collect();
        assert_eq!(entries, [(&b"path"[..], &b"/a,b?x=1"[..]), (b"user", b"")]);
        assert!(
            "user"
                .parse::<Descriptor>()
                .unwrap_err()
                .contains("has no value")
        );
    }
}
