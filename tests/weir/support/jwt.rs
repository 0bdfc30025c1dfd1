use base64::prelude::*;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

pub const KEY: &[u8; 32] = &[7; 32];

/// For jwt_authn, with `KEY` in it.
pub fn key_set() -> String {
    json!({"keys": [{"kty": "oct", "k": BASE64_URL_SAFE_NO_PAD.encode(KEY)}]}).to_string()
}

/// The value of an `Authorization` header.
pub fn token(claims: Value, key: &[u8; 32]) -> String {
    let part = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let signed = format!("{}.{}", part(json!({"alg": "HS256"})), part(claims));
    let mac = Hmac::<Sha256>::new_from_slice(key)
        .unwrap()
        .chain_update(&signed);
    let signature = BASE64_URL_SAFE_NO_PAD.encode(mac.finalize().into_bytes());
    format!("Bearer {signed}.{signature}")
}
