use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use super::Limit;

/// A counter's identity. The hash is cryptographic, so a client can neither aim at another's
/// counter nor be read back out of Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CounterKey(pub [u8; 16]);

impl CounterKey {
    /// Enough to tell keys apart where nobody gains by a clash.
    pub fn short(self) -> u64 {
        u128::from_le_bytes(self.0) as u64
    }

    pub fn to_text(self) -> [u8; 22] {
        let mut text = [0; 22];
        BASE64_URL_SAFE_NO_PAD
            .encode_slice(self.0, &mut text)
            .expect("16 bytes make 22 characters");
        text
    }
}

impl fmt::Display for CounterKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.to_text().escape_ascii().fmt(f)
    }
}

/// A domain and descriptor on their way to becoming keys. The encoding is a stored format.
#[derive(Clone)]
pub struct DescriptorDigest(Sha256);

impl DescriptorDigest {
    pub fn new(domain: &[u8]) -> Self {
        let mut digest = Self(Sha256::new());
        digest.push_text(domain);
        digest
    }

    pub fn push(&mut self, key: &[u8], value: &[u8]) {
        self.push_text(key);
        self.push_text(value);
    }

    /// For a limit with `count_by`, whose entries follow.
    pub fn of_name(domain: &[u8], name: &str) -> Self {
        let mut digest = Self::new(domain);
        // No entry's key has this length.
        digest.0.update(u32::MAX.to_le_bytes());
        digest.push_text(name.as_bytes());
        digest
    }

    /// Each length comes first, so `(a, b_c)` and `(a_b, c)` differ.
    fn push_text(&mut self, text: &[u8]) {
        self.0.update((text.len() as u32).to_le_bytes());
        self.0.update(text);
    }

    /// The amount is left out, so that editing it keeps the usage. `ordinal` tells apart limits of one
    /// rule that have the same algorithm and window.
    pub fn key(&self, limit: &Limit, ordinal: u8) -> CounterKey {
        let mut hash = self.0.clone();
        hash.update([limit.algorithm.code(), limit.window.months(), ordinal]);
        hash.update(limit.window.millis().to_le_bytes());
        CounterKey(*hash.finalize().first_chunk().expect("SHA-256 has 32 bytes"))
    }
}

/// Stands for a long text that is no secret: the first 12 hex digits of its SHA-256.
pub fn short_hash(text: &[u8]) -> String {
    hex::encode(&Sha256::digest(text)[..6])
}
