//! The secret that replicas share. It keys fingerprints, and signs leases.

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

/// Each use has its own first byte, so that no fingerprint can serve as a signature.
const FINGERPRINT: u8 = 0;
const SIGNATURE: u8 = 1;
const ID: u8 = 2;

pub type Signature = [u8; 16];

#[derive(Clone)]
pub struct Secret {
    key: [u8; 32],
    keyed: Hmac<Sha256>,
}

impl Secret {
    pub fn new(key: [u8; 32]) -> Self {
        let keyed = Hmac::new_from_slice(&key).expect("HMAC takes a key of any length");
        Self { key, keyed }
    }

    pub fn from_text(text: &str) -> Self {
        Self::new(Sha256::digest(text).0)
    }

    pub fn key(&self) -> &[u8; 32] {
        &self.key
    }

    /// Stands for a value in logs and pages. Without the secret, trying values finds nothing.
    pub fn fingerprint(&self, value: &[u8]) -> String {
        hex::encode(&self.mac(FINGERPRINT, value).finalize().into_bytes()[..6])
    }

    /// Tells one secret from another.
    pub fn id(&self) -> String {
        hex::encode(&self.mac(ID, b"").finalize().into_bytes()[..4])
    }

    pub(super) fn sign(&self, message: &[u8]) -> Signature {
        let tag = self.mac(SIGNATURE, message).finalize().into_bytes();
        *tag.first_chunk().expect("SHA-256 has 32 bytes")
    }

    pub(super) fn has_signed(&self, message: &[u8], signature: &Signature) -> bool {
        self.mac(SIGNATURE, message)
            .verify_truncated_left(signature)
            .is_ok()
    }

    fn mac(&self, purpose: u8, message: &[u8]) -> Hmac<Sha256> {
        self.keyed
            .clone()
            .chain_update([purpose])
            .chain_update(message)
    }
}
