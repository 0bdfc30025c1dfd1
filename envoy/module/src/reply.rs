//! A refusal, as Envoy must be given it.

use weir::embedded::{Header, Headers, HttpRefusal};

use crate::envoy::{self, Stream};

pub struct Reply {
    pub refusal: HttpRefusal,
    /// Envoy runs no response hook for the module's own reply, so they are all here.
    pub headers: Headers,
}

impl Reply {
    /// For the access log's `%RESPONSE_CODE_DETAILS%`.
    pub const DETAILS: &str = "weir_refused";

    pub fn new(stream: &Stream, refusal: HttpRefusal, mut headers: Headers) -> Self {
        if stream
            .header(envoy::Headers::Request, "content-type")
            .is_some_and(is_grpc)
        {
            // Envoy would send it as OK. These are the codes that it gives to its own filters' refusals.
            let code = match refusal.status {
                401 => "16",
                403 => "7",
                _ => "14",
            };
            headers.push(Header {
                name: "grpc-status".into(),
                value: code.into(),
            });
        }
        Self { refusal, headers }
    }

    pub fn unavailable(stream: &Stream) -> Self {
        let (refusal, headers) = HttpRefusal::unavailable();
        Self::new(stream, refusal, headers)
    }
}

/// As Envoy tells.
fn is_grpc(content_type: &[u8]) -> bool {
    content_type == b"application/grpc" || content_type.starts_with(b"application/grpc+")
}
