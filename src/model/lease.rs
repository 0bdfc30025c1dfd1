use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut};

use super::secret::Signature;
use super::{CounterKey, Descriptor, Entry, Millis, Secret, Window};

/// The slots that one call holds in concurrency limits. Its token names the counters, so any
/// replica can release it, whatever has become of the rules.
#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub id: u64,
    pub counters: Vec<(CounterKey, Window)>,
    /// A store cannot tell a counter's kind or window, so a made-up lease could damage any.
    pub signature: Option<Signature>,
}

const PREFIX: &str = "weir1.";
const NUMBER_BYTES: usize = 6;
const COUNTER_BYTES: usize = 16 + NUMBER_BYTES;
/// A signature has the shape of one more counter, with this window, so every release reads the token.
const SIGNATURE_MARK: Millis = 1;
const REPLICAS: u64 = 1 << 12;
/// Over an hour.
const TIMES: u64 = 1 << 22;
const SERIALS: u64 = 1 << 14;

impl Lease {
    /// The name of the token in dynamic metadata, and the key of the descriptor that returns it.
    pub const NAME: &str = "lease";

    /// 48 bits, which Lua's numbers hold exactly: the low bits of the replica's id, of the time,
    /// and of a number that tells apart the leases of one millisecond.
    pub fn new_id(replica: u64, now: Millis, serial: u64) -> u64 {
        ((replica % REPLICAS) * TIMES + now % TIMES) * SERIALS + serial % SERIALS
    }

    pub fn is_from(id: u64, replica: u64) -> bool {
        id / SERIALS / TIMES == replica % REPLICAS
    }

    /// The time since it was granted. `None` if that is past the `longest` that it could be.
    pub fn age(id: u64, longest: Window, now: Millis) -> Option<Millis> {
        let age = now.wrapping_sub(id / SERIALS) % TIMES;
        (age <= longest.millis()).then_some(age)
    }

    pub fn sign(&mut self, secret: &Secret) {
        self.signature = Some(secret.sign(&self.contents()));
    }

    pub fn is_signed_with(&self, secret: &Secret) -> bool {
        let signature = self.signature.as_ref();
        signature.is_some_and(|signature| secret.has_signed(&self.contents(), signature))
    }

    pub fn token(&self) -> String {
        let mut bytes = self.contents();
        if let Some(signature) = &self.signature {
            bytes.put_slice(signature);
            bytes.put_uint(SIGNATURE_MARK, NUMBER_BYTES);
        }
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }

    fn contents(&self) -> Vec<u8> {
        let mut bytes =
            Vec::with_capacity(NUMBER_BYTES + (self.counters.len() + 1) * COUNTER_BYTES);
        bytes.put_uint(self.id, NUMBER_BYTES);
        for (key, window) in &self.counters {
            bytes.put_slice(&key.0);
            bytes.put_uint(window.millis(), NUMBER_BYTES);
        }
        bytes
    }

    /// The one that gives it back.
    pub fn descriptor(&self) -> Descriptor {
        let entry = Entry {
            key: Self::NAME.into(),
            value: self.token().into(),
        };
        Descriptor {
            entries: vec![entry],
            ..Descriptor::default()
        }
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
        let mut counters: Vec<_> = counters.collect::<Option<_>>()?;
        let signature = counters.pop_if(|(_, window)| window.millis() == SIGNATURE_MARK);
        Some(Self {
            id: id.get_uint(NUMBER_BYTES),
            counters,
            signature: signature.map(|(bytes, _)| bytes.0),
        })
    }
}
