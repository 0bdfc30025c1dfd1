//! One gRPC request and its answer, on an `h2` stream.

use std::io::Cursor;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::FutureExt;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Response};
use prost::Message;
use tonic::Status;

use super::budget::{BODY_TIMEOUT, Claim, OverBudget};
use crate::engine::Undecided;
use crate::model::Request;
use crate::proto;
use crate::proto::wire::has_at_most;
use crate::telemetry::totals::MALFORMED_CALLS;

/// Room for 60 descriptors that each repeat a header of Envoy's largest default size.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// Room for the most descriptors, with 15 entries in each.
pub const MAX_PARTS: usize = 16_384;
/// A flag and a length.
const PREFIX: usize = 5;
/// A stream's state and its task.
const OPEN_CALL_BYTES: usize = 3 << 10;

/// It is never shared, so `Bytes` would count references for nothing.
pub type Outgoing = Cursor<Vec<u8>>;
pub type Responder = SendResponse<Outgoing>;

// To copy these costs less than to build them.
static HEAD: LazyLock<HeaderMap> = LazyLock::new(|| one_header("content-type", "application/grpc"));
static TRAILERS: LazyLock<HeaderMap> = LazyLock::new(|| one_header("grpc-status", "0"));

fn one_header(name: &'static str, value: &'static str) -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(1);
    headers.insert(name, HeaderValue::from_static(value));
    headers
}

pub enum Unread {
    Refused(Undecided),
    Failed(Status),
    /// The caller has given up.
    Reset,
}

impl From<OverBudget> for Unread {
    fn from(_: OverBudget) -> Self {
        Self::Refused(Undecided::Overloaded)
    }
}

impl Unread {
    pub fn invalid(reason: impl ToString) -> Self {
        Self::Failed(Status::invalid_argument(reason.to_string()))
    }
}

/// Reads the one message of a unary call. `kind` is the full name of `M`.
pub async fn read<M: Message + Default>(
    mut body: RecvStream,
    kind: &str,
    claim: &mut Claim<'_>,
) -> Result<M, Unread> {
    let first = next_chunk(&mut body).now_or_never().transpose()?.flatten();
    let mut bytes = match first {
        Some(whole) if body.is_end_stream() => whole,
        first => {
            let gathering = tokio::time::timeout(BODY_TIMEOUT, gather(first, body, claim));
            Box::pin(gathering).await.map_err(|_| OverBudget)??
        }
    };
    match (bytes.try_get_u8(), bytes.try_get_u32()) {
        (Ok(0), Ok(length)) if length as usize == bytes.len() => {}
        (Ok(1), _) => {
            return Err(Unread::Failed(Status::unimplemented(
                "compressed messages are not supported",
            )));
        }
        _ => return Err(Unread::invalid("the call must hold exactly one message")),
    }
    if bytes.len() > 2 * MAX_PARTS && !has_at_most(MAX_PARTS, &bytes, &proto::message(kind)) {
        return Err(Unread::Refused(Undecided::TooLarge));
    }
    M::decode(bytes).map_err(Unread::invalid)
}

async fn next_chunk(body: &mut RecvStream) -> Result<Option<Bytes>, Unread> {
    let chunk = body.data().await.transpose().map_err(|_| Unread::Reset)?;
    if let Some(chunk) = &chunk {
        let _ = body.flow_control().release_capacity(chunk.len());
    }
    Ok(chunk)
}

/// For a body that has not arrived whole. It stops early at anything past the stated length.
async fn gather(
    first: Option<Bytes>,
    mut body: RecvStream,
    claim: &mut Claim<'_>,
) -> Result<Bytes, Unread> {
    claim.grow(OPEN_CALL_BYTES)?;
    let mut bytes = first.map_or_else(Vec::new, |chunk| chunk.to_vec());
    while bytes.len() < PREFIX {
        match next_chunk(&mut body).await? {
            Some(chunk) => bytes.put(chunk),
            None => return Ok(bytes.into()),
        }
    }
    let length = (&bytes[1..]).get_u32() as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(Unread::Refused(Undecided::TooLarge));
    }
    claim.grow(length.max(bytes.len()))?;
    bytes.reserve_exact((PREFIX + length).saturating_sub(bytes.len()));
    while bytes.len() <= PREFIX + length
        && let Some(chunk) = next_chunk(&mut body).await?
    {
        bytes.put(chunk);
    }
    Ok(bytes.into())
}

pub fn reply(respond: Responder, message: &impl Message) -> Result<(), h2::Error> {
    send_message(&mut send_head(respond)?, message)
}

/// Returns false, and sends nothing, if the caller has left its earlier answers unread.
pub fn reply_at_once(respond: Responder, message: &impl Message) -> bool {
    let Ok(mut stream) = send_head(respond) else {
        return true;
    };
    stream.reserve_capacity(1);
    let is_reading = stream.capacity() > 0;
    if is_reading {
        let _ = send_message(&mut stream, message);
    }
    is_reading
}

fn send_head(mut respond: Responder) -> Result<SendStream<Outgoing>, h2::Error> {
    let mut head = Response::new(());
    *head.headers_mut() = HEAD.clone();
    respond.send_response(head, false)
}

fn send_message(
    stream: &mut SendStream<Outgoing>,
    message: &impl Message,
) -> Result<(), h2::Error> {
    /// To measure the message first would cost more than the odd reallocation.
    const USUAL_BYTES: usize = 512;
    let mut framed = Vec::with_capacity(USUAL_BYTES);
    framed.put_bytes(0, PREFIX);
    message.encode(&mut framed).expect("a Vec grows");
    let length = (framed.len() - PREFIX) as u32;
    framed[1..PREFIX].copy_from_slice(&length.to_be_bytes());
    stream.send_data(Cursor::new(framed), false)?;
    stream.send_trailers(TRAILERS.clone())
}

pub fn fail(mut respond: Responder, status: Status) {
    MALFORMED_CALLS.increment();
    let _ = respond.send_response(status.into_http(), true);
}

/// What a call's metadata says.
#[derive(Default)]
pub struct Metadata {
    pub timeout: Option<Duration>,
    pub store_timeout: Option<Duration>,
    /// The config that sent it settles costs by lease, and never reports one by itself.
    pub is_marked: bool,
}

impl Metadata {
    /// One pass costs less than hashing three names. A value that cannot be read is ignored,
    /// since an error could let the request through.
    pub fn read(headers: &HeaderMap) -> Self {
        let mut metadata = Self::default();
        for (name, value) in headers {
            match name.as_str() {
                "grpc-timeout" => metadata.timeout = grpc_timeout(value),
                "weir-store-timeout" => metadata.store_timeout = store_timeout(value),
                name if name == Request::MARK.0 => metadata.is_marked = value == Request::MARK.1,
                _ => {}
            }
        }
        metadata
    }
}

fn store_timeout(value: &HeaderValue) -> Option<Duration> {
    let timeout = humantime::parse_duration(value.to_str().ok()?);
    timeout.ok().filter(|timeout| !timeout.is_zero())
}

fn grpc_timeout(value: &HeaderValue) -> Option<Duration> {
    let text = value.to_str().ok()?;
    let (digits, unit) = text.split_at(text.len().checked_sub(1)?);
    let nanos_in_unit: u64 = match unit {
        "H" => 3_600_000_000_000,
        "M" => 60_000_000_000,
        "S" => 1_000_000_000,
        "m" => 1_000_000,
        "u" => 1000,
        "n" => 1,
        _ => return None,
    };
    // Up to 1.37, Envoy sends 0 for `timeout: 0s`, by which it means none.
    let count = digits.parse().ok().filter(|count| *count > 0)?;
    Some(Duration::from_nanos(nanos_in_unit.saturating_mul(count)))
}
