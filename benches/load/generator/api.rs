//! The APIs that can be called: what a request holds, and what an answer means.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use prost::{Message, encode_length_delimiter, length_delimiter_len};
use serde_json::{Value, json};

use super::{DOMAIN, Outcome};

/// A gRPC message follows one byte that says "compressed" and four that give its length.
const GRPC_PREFIX_LENGTH: usize = 5;

#[derive(Clone, Copy, Default)]
pub enum Api {
    #[default]
    RateLimit,
    /// The same, and then a second call that settles the lease. The two count as one.
    Settled,
    Authz,
    /// Weir's `POST /json`.
    Json,
    /// A user's own request, to a proxy.
    Page,
}

impl Api {
    /// The others are HTTP/1.1.
    pub fn is_grpc(self) -> bool {
        matches!(self, Self::RateLimit | Self::Settled | Self::Authz)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::RateLimit | Self::Settled => {
                "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
            }
            Self::Authz => "/envoy.service.auth.v3.Authorization/Check",
            Self::Json => "/json",
            Self::Page => "/",
        }
    }

    pub fn request(self, domain: &str, descriptors: usize, user: &str) -> Vec<u8> {
        let path = self.path();
        match self {
            Self::RateLimit | Self::Settled => {
                grpc_message(&rate_limit_request(domain, descriptors, user))
            }
            Self::Authz => grpc_message(&check_request(user)),
            Self::Json => {
                let body = json_request(domain, descriptors, user);
                let headers = format!(
                    "content-type: application/json\r\ncontent-length: {}",
                    body.len()
                );
                format!("POST {path} HTTP/1.1\r\nhost: bench\r\n{headers}\r\n\r\n{body}").into()
            }
            Self::Page => {
                format!("GET {path} HTTP/1.1\r\nhost: bench\r\nx-weir-account: {user}\r\n\r\n")
                    .into()
            }
        }
    }

    /// The call that must follow this answer, if any.
    pub fn follow_up(self, reply: &[u8]) -> Option<Vec<u8>> {
        static TOKEN_START: LazyLock<Finder> = LazyLock::new(|| Finder::new("weir2."));
        static KEY: LazyLock<Vec<u8>> = LazyLock::new(|| field(1, "lease"));
        static ENDING: LazyLock<Vec<u8>> =
            LazyLock::new(|| [pair(1, "cost", "4"), pair(1, "status", "200")].concat());
        if !matches!(self, Self::Settled) {
            return None;
        }
        // Nothing else in the answer has that text, and the token is its last field.
        let token = &reply[TOKEN_START.find(reply)?..];
        // In one buffer, since the generator's time is taken from the service's.
        let mut call = Vec::with_capacity(token.len() + 128);
        call.extend([0; GRPC_PREFIX_LENGTH]);
        put_head(&mut call, 1, DOMAIN.len());
        call.extend(DOMAIN.as_bytes());
        let entry = KEY.len() + field_length(token.len());
        put_head(&mut call, 2, field_length(entry) + ENDING.len());
        put_head(&mut call, 1, entry);
        call.extend(&*KEY);
        put_head(&mut call, 2, token.len());
        call.extend(token);
        call.extend(&*ENDING);
        let prefix = grpc_prefix(&call[GRPC_PREFIX_LENGTH..]);
        call[..GRPC_PREFIX_LENGTH].copy_from_slice(&prefix);
        Some(call)
    }

    /// Anything but one whole answer with a plain yes or no is an error.
    pub fn outcome(self, reply: &[u8]) -> Outcome {
        let outcome = match self {
            Self::RateLimit | Self::Settled => whole_message(reply).and_then(rate_limit_outcome),
            Self::Authz => whole_message(reply).and_then(check_outcome),
            Self::Json | Self::Page => http_outcome(reply),
        };
        outcome.unwrap_or(Outcome::Error)
    }
}

fn grpc_message(message: &[u8]) -> Vec<u8> {
    [&grpc_prefix(message), message].concat()
}

fn whole_message(reply: &[u8]) -> Option<&[u8]> {
    let (prefix, message) = reply.split_at_checked(GRPC_PREFIX_LENGTH)?;
    (prefix == grpc_prefix(message)).then_some(message)
}

fn grpc_prefix(message: &[u8]) -> [u8; GRPC_PREFIX_LENGTH] {
    let [a, b, c, d] = (message.len() as u32).to_be_bytes();
    [0, a, b, c, d]
}

/// The entries of a call's descriptor at `index`: per user, per user and path, global, and from
/// then on per user and another path.
pub fn descriptor(index: usize, user: &str) -> Vec<(&'static str, String)> {
    match index {
        0 => vec![("user", user.into())],
        2 => vec![("generic_key", "global".into())],
        _ => vec![("user", user.into()), ("path", format!("/api/{index}"))],
    }
}

fn rate_limit_request(domain: &str, descriptors: usize, user: &str) -> Vec<u8> {
    let mut request = field(1, domain);
    for index in 0..descriptors {
        let entries = descriptor(index, user);
        let entries = entries.iter().flat_map(|(key, value)| pair(1, key, value));
        request.extend(field(2, entries.collect::<Vec<_>>()));
    }
    request
}

fn json_request(domain: &str, descriptors: usize, user: &str) -> String {
    let entries = |index| -> Value {
        descriptor(index, user)
            .iter()
            .map(|(key, value)| json!({"key": key, "value": value}))
            .collect()
    };
    let descriptors: Value = (0..descriptors)
        .map(|index| json!({"entries": entries(index)}))
        .collect();
    json!({"domain": domain, "descriptors": descriptors}).to_string()
}

/// A browser's request as Envoy describes it.
fn check_request(api_key: &str) -> Vec<u8> {
    const HOST: &str = "api.example.com";
    const PATH: &str = "/api/search?q=weir&page=2";
    const USER_AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 \
                              (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36";
    let headers = [
        (":authority", HOST),
        (":method", "GET"),
        (":path", PATH),
        (":scheme", "https"),
        ("accept", "application/json, text/plain, */*"),
        ("accept-encoding", "gzip, deflate, br, zstd"),
        ("accept-language", "en-GB,en;q=0.9"),
        ("cookie", "theme=dark; visit=7c9e6679742540de944be07fc1f90a"),
        ("origin", "https://app.example.com"),
        ("referer", "https://app.example.com/search"),
        ("sec-fetch-dest", "empty"),
        ("sec-fetch-mode", "cors"),
        ("sec-fetch-site", "same-site"),
        ("user-agent", USER_AGENT),
        ("x-api-key", api_key),
        ("x-forwarded-for", "203.0.113.9"),
        ("x-forwarded-proto", "https"),
        ("x-request-id", "f47ac10b-58cc-4372-a567-0e02b2c3d479"),
    ];
    let http = [
        field(1, "10842731985524410937"),
        field(2, "GET"),
        headers.map(|(name, value)| pair(3, name, value)).concat(),
        field(4, PATH),
        field(5, HOST),
        field(6, "https"),
        field(10, "HTTP/2"),
    ];
    let attributes = [
        field(1, peer("203.0.113.9", 51_724)),
        field(2, peer("198.51.100.1", 443)),
        field(4, field(2, http.concat())),
    ];
    field(1, attributes.concat())
}

fn peer(address: &str, port: u32) -> Vec<u8> {
    let mut socket_address = field(2, address);
    socket_address.push(3 << 3);
    put_varint(&mut socket_address, port as usize);
    field(1, field(1, socket_address))
}

/// A protobuf field that holds a string or a message.
fn field(tag: u32, content: impl Into<Vec<u8>>) -> Vec<u8> {
    let (content, mut encoded) = (content.into(), Vec::new());
    put_head(&mut encoded, tag, content.len());
    encoded.extend(content);
    encoded
}

fn put_head(message: &mut Vec<u8>, tag: u32, length: usize) {
    put_varint(message, (tag as usize) << 3 | 2);
    put_varint(message, length);
}

fn put_varint(message: &mut Vec<u8>, number: usize) {
    encode_length_delimiter(number, message).expect("a Vec grows");
}

/// With a tag below 16.
fn field_length(content: usize) -> usize {
    1 + length_delimiter_len(content) + content
}

fn pair(tag: u32, key: &str, value: &str) -> Vec<u8> {
    field(tag, [field(1, key), field(2, value)].concat())
}

// Only the fields that carry the verdict are declared, so decoding skips the rest at no cost.

/// `RateLimitResponse`, `google.rpc.Status` and `HttpStatus` all begin with their code.
#[derive(Message)]
struct Coded {
    #[prost(int32, tag = 1)]
    code: i32,
}

#[derive(Message)]
struct CheckResponse {
    #[prost(message, optional, tag = 1)]
    status: Option<Coded>,
    #[prost(message, optional, tag = 2)]
    denied_response: Option<DeniedHttpResponse>,
}

#[derive(Message)]
struct DeniedHttpResponse {
    #[prost(message, optional, tag = 1)]
    status: Option<Coded>,
}

fn rate_limit_outcome(message: &[u8]) -> Option<Outcome> {
    const OK: i32 = 1;
    const OVER_LIMIT: i32 = 2;
    match Coded::decode(message).ok()?.code {
        OK => Some(Outcome::Allowed),
        OVER_LIMIT => Some(Outcome::Denied),
        _ => None,
    }
}

fn http_outcome(response: &[u8]) -> Option<Outcome> {
    match response.strip_prefix(b"HTTP/1.1 ")?.first_chunk()? {
        b"200" => Some(Outcome::Allowed),
        b"429" => Some(Outcome::Denied),
        _ => None,
    }
}

fn check_outcome(message: &[u8]) -> Option<Outcome> {
    let response = CheckResponse::decode(message).ok()?;
    if response.status?.code == 0 {
        return Some(Outcome::Allowed);
    }
    // A 401 would mean that no limit was consulted.
    (response.denied_response?.status?.code == 429).then_some(Outcome::Denied)
}
