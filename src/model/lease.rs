use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut};

use super::{CounterKey, Descriptor, Window};

/// The slots that one call holds in concurrency limits. Its token names the counters, so any
/// replica can release it, whatever has become of the rules.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub id: u64,
    pub counters: Vec<(CounterKey, Window)>,
}

const PREFIX: &str = "weir1.";
const NUMBER_BYTES: usize = 6;
const COUNTER_BYTES: usize = 16 + NUMBER_BYTES;

impl Lease {
    /// The name of the token in dynamic metadata, and the key of the descriptor that returns it.
    pub const NAME: &str = "lease";

    /// 48 bits, which Lua's numbers hold exactly. The first 16 stand for the replica.
    pub fn new_id(replica: u64) -> u64 {
        u64::from(replica as u16) << 32 | u64::from(rand::random::<u32>())
    }

    pub fn is_from(id: u64, replica: u64) -> bool {
        (id >> 32) as u16 == replica as u16
    }

    pub fn token(&self) -> String {
        let mut bytes = Vec::with_capacity(NUMBER_BYTES + self.counters.len() * COUNTER_BYTES);
        bytes.put_uint(self.id, NUMBER_BYTES);
        for (key, window) in &self.counters {
            bytes.put_slice(&key.0);
            bytes.put_uint(window.millis(), NUMBER_BYTES);
        }
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }

    /// The lease that a descriptor gives back, if it is `lease=<token>`.
    pub fn returned_by(descriptor: &Descriptor) -> Option<Self> {
        let [entry] = &descriptor.entries[..] else {
            return None;
        };
        if entry.key != Self::NAME {
            return None;
        }
        let bytes = BASE64_URL_SAFE_NO_PAD
            .decode(entry.value.strip_prefix(PREFIX.as_bytes())?)
            .ok()?;
        let (mut id, counters) = bytes.split_at_checked(NUMBER_BYTES)?;
        let counters = counters.chunks(COUNTER_BYTES).map(|counter| {
            let (key, mut window) = counter.split_first_chunk()?;
            Some((
                CounterKey(*key),
                Window::from_millis(window.try_get_uint(NUMBER_BYTES).ok()?)?,
            ))
        });
        Some(Self {
            id: id.get_uint(NUMBER_BYTES),
            counters: counters.collect::<Option<_>>()?,
        })
    }
}
